apiVersion: v1
kind: Service
metadata:
  name: isosweep-database
spec:
  selector: {app: isosweep-database}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: isosweep-database
spec:
  serviceName: isosweep-database
  replicas: 1
  selector:
    matchLabels: {app: isosweep-database}
  template:
    metadata:
      labels: {app: isosweep-database}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: database
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: sweep}
            - {name: POSTGRES_DB, value: sweeps}
            - {name: PGDATA, value: /var/lib/postgresql/data/cluster}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: isosweep, key: postgres-password}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=sweep, --dbname=sweeps]
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
