# The head keeps its state in Redis, so workers go on serving while it is replaced.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: policyserve

resources:
  - ../../base # or ../production, or ../gpu
  - redis.yaml # or leave it out, and give the address of your own below

patches:
  - target: { kind: RayService }
    patch: |
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        value:
          redisAddress: policyserve-redis:6379
          redisPassword:
            valueFrom:
              secretKeyRef: { name: policyserve-redis, key: password }
  # The head may now be evicted.
  - target: { kind: PodDisruptionBudget, name: policyserve-head }
    patch: |
      - { op: replace, path: /spec/minAvailable, value: 0 }
