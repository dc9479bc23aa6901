# A RayJob with no storage. Apply one of ../overlays, or a copy of one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rayjob.yaml
  - network-policy.yaml
configMapGenerator:
  - name: orchestra-recipe
    files: [recipe.yaml]
configurations:
  - references.yaml
