# The values are empty, and nothing starts with them so. docs/containers.md has a command that makes this with random ones.
apiVersion: v1
kind: Secret
metadata:
  name: isosweep
stringData:
  postgres-password: ""
  agent-token: ""
  operator-token: ""
  wandb-api-key: ""  # optional
