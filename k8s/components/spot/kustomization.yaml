# Workers on spot nodes, started on demand: none at first, and eight pods at most.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - network-policy.yaml
patches:
  - target: {kind: RayJob}
    path: autoscaling.yaml
