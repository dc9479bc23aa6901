- {op: replace, path: /spec/backoffLimit, value: 10}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: 0}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/minReplicas, value: 0}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas, value: 8}
- {op: add, path: /spec/rayClusterSpec/enableInTreeAutoscaling, value: true}
- op: add
  path: /spec/rayClusterSpec/autoscalerOptions
  value:
    version: v2
    idleTimeoutSeconds: 300
    resources:
      limits: {cpu: 500m, memory: 1Gi}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]
# The autoscaler, a sidecar of the head, calls the API server.
- op: replace
  path: /spec/rayClusterSpec/headGroupSpec/template/spec/automountServiceAccountToken
  value: true
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/affinity
  value:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: cloud.google.com/gke-spot, operator: In, values: ["true"]}]
          - matchExpressions: [{key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}]
          - matchExpressions: [{key: karpenter.sh/capacity-type, operator: In, values: [spot]}]
          - matchExpressions:
              - {key: kubernetes.azure.com/scalesetpriority, operator: In, values: [spot]}
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations/-
  value: {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations/-
  value: {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
