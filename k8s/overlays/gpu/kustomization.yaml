# Two pods of four GPUs, with the input and the runs on a shared volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/gpu
  - ../../components/volume
images:
  - {name: orchestra, newName: orchestra} # Your registry's name for the image.
configMapGenerator:
  - {name: orchestra-recipe, behavior: replace, files: [recipe.yaml]}
