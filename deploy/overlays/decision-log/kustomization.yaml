# What a policy with a `log` needs: a volume that outlives the pods, for the rows that storage has
# not taken when one stops.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: policyserve

resources:
  - ../../base # or ../production; or ../gpu, and then patch its group too
  - claim.yaml

patches:
  - path: volumes.yaml
    target: { kind: RayService }

configMapGenerator:
  - { name: cluster-revision, behavior: merge, files: [volumes.yaml] }
