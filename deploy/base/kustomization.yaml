apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: policyserve

resources:
  - rayservice.yaml
  - network-policy.yaml
  - disruption-budgets.yaml

images:
  - name: policyserve
    newName: registry.example.com/policyserve # where you pushed the image
    newTag: 0.1.0

# A RayService holds its Serve config as a string. These two steps copy serve.yaml into it.
configMapGenerator:
  - name: serve-config
    files: [serve.yaml]
    options:
      annotations: { config.kubernetes.io/local-config: "true" }
replacements:
  - source: { kind: ConfigMap, name: serve-config, fieldPath: "data.[serve.yaml]" }
    targets:
      - select: { kind: RayService }
        fieldPaths: [spec.serveConfigV2]
