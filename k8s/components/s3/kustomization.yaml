# Every Ray pod gets the Secret orchestra-s3 as its environment: AWS_ACCESS_KEY_ID,
# AWS_SECRET_ACCESS_KEY, AWS_REGION and, for a store other than AWS, AWS_ENDPOINT_URL.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - network-policy.yaml
patches:
  - target: {kind: RayJob}
    patch: |-
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/envFrom
        value: [{secretRef: {name: orchestra-s3}}]
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/envFrom
        value: [{secretRef: {name: orchestra-s3}}]
