# secret.yaml is left out, so that applying this never empties the real Secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [database.yaml, controller.yaml, agents.yaml]
images:
  - {name: isosweep, newName: isosweep, newTag: latest}  # put your registry's name for it here
