apiVersion: apps/v1
kind: Deployment
metadata:
  name: kobento
spec:
  selector:
    matchLabels: { app: kobento }
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: kobento
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { cpu: "4", memory: 16Gi, nvidia.com/gpu: "1" }
