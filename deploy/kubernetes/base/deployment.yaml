apiVersion: apps/v1
kind: Deployment
metadata:
  name: kobento
spec:
  selector:
    matchLabels: { app: kobento }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app: kobento }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "3000" }
    spec:
      terminationGracePeriodSeconds: 45 # the pause below, the drain, and some slack
      automountServiceAccountToken: false
      enableServiceLinks: false # they would add KOBENTO_* variables
      securityContext: { runAsNonRoot: true, runAsUser: 1034 }
      containers:
        - name: kobento
          image: kobento
          args: [serve, --timeout-graceful-shutdown, "30"]
          ports:
            - { name: http, containerPort: 3000 }
          env:
            - name: KOBENTO_API_KEY
              valueFrom:
                secretKeyRef: { name: kobento, key: api-key }
            - { name: KOBENTO_OPEN_METRICS, value: "true" }
            - { name: XDG_CACHE_HOME, value: /cache }
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { cpu: "2", memory: 4Gi }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 15
            timeoutSeconds: 10
          lifecycle:
            preStop: # time for the Service to stop sending new requests here
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
      volumes:
        - { name: cache, emptyDir: {} }
