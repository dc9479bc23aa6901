apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: orchestra
spec:
  # Add a storageClassName unless the default class can be mounted on many nodes.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
