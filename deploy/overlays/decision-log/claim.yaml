apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: policyserve-log-rescue
spec:
  # Pods on every node share it. If the default class cannot do that, add a storageClassName.
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 10Gi } # a replica leaves at most its log_queue_bytes at a stop
