# Needs an adapter, such as prometheus-adapter, that offers each pod's sum of this gauge as a custom metric.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: kobento
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: kobento }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: { name: kobento_requests_waiting }
        target: { type: AverageValue, averageValue: "4" }
  behavior:
    scaleDown: { stabilizationWindowSeconds: 600 }
