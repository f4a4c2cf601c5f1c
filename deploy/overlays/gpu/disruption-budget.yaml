# While one GPU pod has all the replicas, a node drain waits. See max_replicas_per_node in serve.yaml.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: policyserve-gpu
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/part-of: policyserve, ray.io/group: gpu }
