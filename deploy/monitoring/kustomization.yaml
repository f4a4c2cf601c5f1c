# Apply it beside the base or an overlay. It needs the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: policyserve

resources:
  - pod-monitor.yaml
  - alerts.yaml

labels:
  - pairs: { release: prometheus } # whatever your Prometheus selects monitors and rules by

configMapGenerator:
  - name: policyserve-dashboard
    files: [policyserve.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: { grafana_dashboard: "1" } # Grafana's sidecar loads these
