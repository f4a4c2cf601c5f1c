# A RayCluster has no scale subresource, so only a whole-number minAvailable works for its pods.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: policyserve-serving
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # a pod with no replica is never ready
  selector:
    matchLabels: { app.kubernetes.io/part-of: policyserve, ray.io/group: serving }
---
# Losing the head restarts the whole cluster, so a node drain waits until you have moved it.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: policyserve-head
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/part-of: policyserve, ray.io/node-type: head }
