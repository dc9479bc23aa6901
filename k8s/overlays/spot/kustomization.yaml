# Up to 32 GPUs on spot nodes, with the input and the runs in a bucket.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/gpu
  - ../../components/spot
  - ../../components/s3
images:
  - {name: orchestra, newName: orchestra} # Your registry's name for the image.
configMapGenerator:
  - {name: orchestra-recipe, behavior: replace, files: [recipe.yaml]}
