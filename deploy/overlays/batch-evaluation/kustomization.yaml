# One evaluation on a cluster of its own, which goes when it is done. It needs no RayService.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: policyserve

resources:
  - rayjob.yaml
  - network-policy.yaml

images:
  - name: policyserve
    newName: registry.example.com/policyserve
    newTag: 0.1.0
