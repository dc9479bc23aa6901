# The volume for the runs. It is in no overlay, so that deleting an overlay leaves the runs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - claim.yaml
