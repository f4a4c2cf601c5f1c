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

configMapGenerator:
  # A RayService holds its Serve config as a string. `replacements` copies serve.yaml into it.
  - name: serve-config
    files: [serve.yaml]
    options: &not-applied
      annotations: { config.kubernetes.io/local-config: "true" }
  # KubeRay ignores edits of pod counts and tolerations, but not of an annotation. So the head has
  # one with a hash of these files. An overlay that patches the cluster adds its own, as gpu does.
  - name: cluster-revision
    files: [rayservice.yaml]
    options: *not-applied
configurations: [cluster-revision.yaml]
replacements:
  - source: { kind: ConfigMap, name: serve-config, fieldPath: "data.[serve.yaml]" }
    targets:
      - select: { kind: RayService }
        fieldPaths: [spec.serveConfigV2]
