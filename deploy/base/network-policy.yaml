# Whoever reaches Ray's own ports with its token can run code, so only the API is open to all.
# Egress is left open: it depends on your storage and your Kubernetes API's address.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: policyserve
spec:
  podSelector: &ray-pods
    matchLabels: { app.kubernetes.io/part-of: policyserve }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *ray-pods
    - ports: [{ port: 8000 }] # the API, behind its keys
    # Narrow these two namespaceSelectors to where KubeRay and Prometheus run.
    - ports: [{ port: 8265 }]
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: { app.kubernetes.io/component: kuberay-operator }
    - ports: [{ port: 8080 }]
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: { app.kubernetes.io/name: prometheus }
