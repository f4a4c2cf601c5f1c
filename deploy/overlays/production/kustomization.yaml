# Larger pods and more of them, with this folder's serve.yaml in place of the base's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: policyserve

resources:
  - ../../base

patches:
  - path: sizes.yaml
    target: { kind: RayService }

configMapGenerator:
  - { name: cluster-revision, behavior: merge, files: [sizes.yaml] }
  - name: production-serve-config
    files: [serve.yaml]
    options:
      annotations: { config.kubernetes.io/local-config: "true" }
replacements:
  - source: { kind: ConfigMap, name: production-serve-config, fieldPath: "data.[serve.yaml]" }
    targets:
      - select: { kind: RayService }
        fieldPaths: [spec.serveConfigV2]
