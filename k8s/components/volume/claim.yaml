# A stand-in, so that a namePrefix reaches the pods' references. Kustomize leaves this out of
# what it applies and deletes: the claim itself comes from ../../volumes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: orchestra
  annotations:
    config.kubernetes.io/local-config: "true"
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
