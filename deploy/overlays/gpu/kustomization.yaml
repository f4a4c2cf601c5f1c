# Adds a group of GPU pods, and serves this folder's serve.yaml in place of the base's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: policyserve

resources:
  - ../../base # or ../production
  - disruption-budget.yaml

images:
  - name: policyserve-cuda
    newName: registry.example.com/policyserve # built with DEVICE=cuda
    newTag: 0.1.0-cuda

patches:
  - path: gpu-group.yaml
    target: { kind: RayService }

configMapGenerator:
  - { name: cluster-revision, behavior: merge, files: [gpu-group.yaml] }
  - name: gpu-serve-config
    files: [serve.yaml]
    options:
      annotations: { config.kubernetes.io/local-config: "true" }
replacements:
  - source: { kind: ConfigMap, name: gpu-serve-config, fieldPath: "data.[serve.yaml]" }
    targets:
      - select: { kind: RayService }
        fieldPaths: [spec.serveConfigV2]
