# A RayCluster that stays, for `ray job submit`. It has the RayJob's pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/gpu
  - ../../components/volume
images:
  - {name: orchestra, newName: orchestra} # Your registry's name for the image.
patches:
  # Each job brings its own recipe.
  - target: {kind: ConfigMap}
    patch: "{$patch: delete, apiVersion: v1, kind: ConfigMap, metadata: {name: orchestra-recipe}}"
  - target: {kind: RayJob}
    options: {allowKindChange: true}
    patch: |-
      - {op: move, from: /spec/rayClusterSpec, path: /cluster}
      - {op: remove, path: /spec}
      - {op: move, from: /cluster, path: /spec}
      - {op: remove, path: /spec/headGroupSpec/template/spec/containers/0/volumeMounts/2}
      - {op: remove, path: /spec/headGroupSpec/template/spec/volumes/2}
      - {op: replace, path: /kind, value: RayCluster}
