apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: policyserve-evaluation
spec:
  podSelector: &job-pods
    matchLabels: { app.kubernetes.io/part-of: policyserve-evaluation }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: *job-pods }]
    - ports: [{ port: 8265 }]
      from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: ray-system }
          podSelector:
            matchLabels: { app.kubernetes.io/component: kuberay-operator }
