# The demo on one small machine, as under kind or minikube: about 4 CPUs and 9 GiB in all.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/volume
images:
  - {name: orchestra, newName: orchestra} # Your registry's name for the image.
configMapGenerator:
  - {name: orchestra-recipe, behavior: replace, files: [recipe.yaml]}
patches:
  - target: {kind: RayJob}
    path: small.yaml
