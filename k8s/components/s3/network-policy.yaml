apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: orchestra-s3
spec:
  podSelector:
    matchLabels: {app: orchestra}
  policyTypes: [Egress]
  egress:
    # Add the port of AWS_ENDPOINT_URL if it is another.
    - ports:
        - {protocol: TCP, port: 443}
