# Tells Kustomize that this annotation names a generated ConfigMap, so that it gets the hash.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: RayService
        path: spec/rayClusterConfig/headGroupSpec/template/metadata/annotations/cluster-revision
