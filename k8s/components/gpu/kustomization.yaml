# The CUDA image, and four GPUs for each worker pod.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - {name: orchestra, newTag: cuda}
patches:
  - target: {kind: RayJob}
    patch: |-
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources/limits
        value: {nvidia.com/gpu: "4", cpu: "16", memory: 96Gi, ephemeral-storage: 50Gi}
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations/-
        value: {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
