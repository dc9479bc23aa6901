apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: orchestra-autoscaler
spec:
  podSelector:
    matchLabels: {app: orchestra, ray.io/node-type: head}
  policyTypes: [Egress]
  egress:
    # The API server, whose address differs from cluster to cluster.
    - ports:
        - {protocol: TCP, port: 443}
        - {protocol: TCP, port: 6443}
