apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, autoscaler.yaml, disruption-budget.yaml]
images:
  - name: kobento # set newName and newTag to the image that you pushed
    newTag: cpu
