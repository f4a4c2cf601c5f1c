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
    # Anyone can label a pod, so each of these must also be in the namespace of that name.
    - ports: [{ port: 8265 }]
      from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: ray-system }
          podSelector:
            matchLabels: { app.kubernetes.io/component: kuberay-operator }
    - ports: [{ port: 8080 }]
      from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
          podSelector:
            matchLabels: { app.kubernetes.io/name: prometheus }
