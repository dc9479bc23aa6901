# One volume at /mnt/orchestra in every Ray pod. Runs go to its runs/ directory.
# Apply one of ../../volumes first.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: RayJob}
    patch: |-
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/env/-
        value: {name: ORCHESTRA_STORAGE, value: /mnt/orchestra/runs}
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/volumes/-
        value: {name: shared, persistentVolumeClaim: {claimName: orchestra}}
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/volumeMounts/-
        value: {name: shared, mountPath: /mnt/orchestra}
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/volumes/-
        value: {name: shared, persistentVolumeClaim: {claimName: orchestra}}
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
        value: {name: shared, mountPath: /mnt/orchestra}
