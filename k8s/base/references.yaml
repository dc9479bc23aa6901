# Where a RayJob or RayCluster names other resources, so that a hash suffix or namePrefix follows.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - path: spec/rayClusterSpec/headGroupSpec/template/spec/volumes/configMap/name
  - kind: PersistentVolumeClaim
    fieldSpecs:
      - path: spec/rayClusterSpec/headGroupSpec/template/spec/volumes/persistentVolumeClaim/claimName
      - path: spec/rayClusterSpec/workerGroupSpecs/template/spec/volumes/persistentVolumeClaim/claimName
      - path: spec/headGroupSpec/template/spec/volumes/persistentVolumeClaim/claimName
      - path: spec/workerGroupSpecs/template/spec/volumes/persistentVolumeClaim/claimName
