apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: orchestra
spec:
  podSelector:
    matchLabels: {app: orchestra}
  policyTypes: [Ingress, Egress]
  ingress:
    # Ray, Gloo and NCCL all choose ports at random.
    - from:
        - podSelector:
            matchLabels: {app: orchestra}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {protocol: TCP, port: 8265}
  egress:
    - to:
        - podSelector:
            matchLabels: {app: orchestra}
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
