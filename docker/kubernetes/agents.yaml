apiVersion: apps/v1
kind: Deployment
metadata:
  name: isosweep-agents
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # there may be no spare GPU for a new pod
  selector:
    matchLabels: {app: isosweep-agent}
  template:
    metadata:
      labels: {app: isosweep-agent}
    spec:
      terminationGracePeriodSeconds: 330  # an agent takes up to 300 s to checkpoint its trials and hand them back
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: agent
          image: isosweep
          args: [agent, --cpus, "4"]
          env:
            - {name: SWEEP_URL, value: "https://isosweep-controller:7711"}
            - {name: SWEEP_CA, value: /etc/isosweep/controller.pem}
            - name: SWEEP_TOKEN
              valueFrom:
                secretKeyRef: {name: isosweep, key: agent-token}
            - name: WANDB_API_KEY
              valueFrom:
                secretKeyRef: {name: isosweep, key: wandb-api-key, optional: true}
          startupProbe:
            exec:
              command: [sweep, health]
            timeoutSeconds: 15
            failureThreshold: 30
          livenessProbe:
            exec:
              command: [sweep, health]
            periodSeconds: 60
            timeoutSeconds: 30
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}  # loader workers pass batches through it
            - {name: certificate, mountPath: /etc/isosweep, readOnly: true}
      volumes:
        - name: certificate  # pods wait for it; docs/containers.md has the command that copies it from the controller
          configMap: {name: isosweep-certificate}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
