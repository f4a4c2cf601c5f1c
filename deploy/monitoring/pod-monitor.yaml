# Each pod reports its own replicas. Do not scrape the gateway's /metrics too: all would count twice.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: policyserve
spec:
  selector:
    matchLabels: { app.kubernetes.io/part-of: policyserve }
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      authorization:
        credentials: { name: policyserve-ray-token, key: auth_token }
      metricRelabelings:
        # Without Ray's prefix, the same queries work here and on the gateway's /metrics.
        - sourceLabels: [__name__]
          regex: ray_(policyserve_.+)
          targetLabel: __name__
          replacement: $1
