apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kobento
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: kobento }
