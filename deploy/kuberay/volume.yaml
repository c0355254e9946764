apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: afresh-runs
  namespace: afresh
spec:
  accessModes: [ReadWriteOnce] # only the head mounts it
  resources:
    requests:
      storage: 200Gi
