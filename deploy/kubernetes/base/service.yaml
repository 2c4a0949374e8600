apiVersion: v1
kind: Service
metadata:
  name: kobento
spec:
  selector: { app: kobento }
  ports:
    - { name: http, port: 80, targetPort: http }
