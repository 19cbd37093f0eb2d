apiVersion: v1
kind: Service
metadata:
  name: isosweep-controller
spec:
  selector: {app: isosweep-controller}
  ports:
    - {name: https, port: 7711}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: isosweep-controller
spec:
  serviceName: isosweep-controller
  replicas: 1  # a second would be refused by the database
  selector:
    matchLabels: {app: isosweep-controller}
  template:
    metadata:
      labels: {app: isosweep-controller}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: controller
          image: isosweep
          args: [serve, --host, 0.0.0.0, --port, "7711"]
          env:
            - {name: SWEEP_DB, value: "postgresql://sweep@isosweep-database/sweeps"}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: isosweep, key: postgres-password}
            - name: SWEEP_AGENT_TOKEN
              valueFrom:
                secretKeyRef: {name: isosweep, key: agent-token}
            - name: SWEEP_OPERATOR_TOKEN
              valueFrom:
                secretKeyRef: {name: isosweep, key: operator-token}
            - name: WANDB_API_KEY
              valueFrom:
                secretKeyRef: {name: isosweep, key: wandb-api-key, optional: true}
          ports:
            - {name: https, containerPort: 7711}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 5
            failureThreshold: 60
          # Not /healthz, which fails while the database is down. Heartbeats must arrive then, and it mends itself.
          readinessProbe:
            tcpSocket: {port: https}
          livenessProbe:
            exec:
              command: [sweep, health]
            periodSeconds: 30
            timeoutSeconds: 15
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          volumeMounts:
            - {name: state, mountPath: /var/lib/isosweep}
  volumeClaimTemplates:
    - metadata:
        name: state  # checkpoints, logs and the TLS key
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
