- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: 1}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/minReplicas, value: 1}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas, value: 1}
- op: replace
  path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/resources/limits
  value: {cpu: "1", memory: 4Gi, ephemeral-storage: 2Gi}
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources/limits
  value: {cpu: "2", memory: 4Gi, ephemeral-storage: 2Gi}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/volumes/0/emptyDir/sizeLimit, value: 1Gi}
# A ReadWriteOnce volume can be shared only within one node.
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/affinity
  value:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {app: orchestra, ray.io/node-type: head}
