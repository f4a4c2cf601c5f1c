# docs/operations.md says what to do about each. Without Kubernetes, `spec` is a rule file as it is.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: policyserve
spec:
  groups:
    - name: policyserve
      rules:
        - alert: PolicyserveDown
          expr: absent(policyserve_policy_update_failed{policy="_gateway"})
          for: 3m
          labels: { severity: critical }
          annotations:
            summary: No gateway is reporting metrics.

        - alert: PolicyNotReady
          expr: max by (namespace, policy) (policyserve_policy_ready) == 0
          for: 5m
          labels: { severity: critical }
          annotations:
            summary: "{{ $labels.policy }} has no replica that can answer."

        - alert: PolicyErrors
          expr: |
            sum by (namespace, policy) (
              rate(policyserve_requests_total{outcome=~"action_failed|internal_error"}[5m])
            )
            / sum by (namespace, policy) (rate(policyserve_requests_total[5m])) > 0.01
          for: 5m
          labels: { severity: critical }
          annotations:
            summary: "{{ $labels.policy }} fails on {{ $value | humanizePercentage }} of requests."

        - alert: PolicyOverloaded
          expr: |
            sum by (namespace, policy) (rate(policyserve_requests_total{outcome="unavailable"}[5m]))
            / sum by (namespace, policy) (rate(policyserve_requests_total[5m])) > 0.01
          for: 5m
          labels: { severity: warning }
          annotations:
            summary: "{{ $labels.policy }} refuses {{ $value | humanizePercentage }} of requests."

        - alert: PolicySlow
          expr: |
            histogram_quantile(
              0.99, sum by (namespace, policy, le) (rate(policyserve_request_seconds_bucket[5m]))
            ) > 0.1
          for: 10m
          labels: { severity: warning }
          annotations:
            summary: "{{ $labels.policy }} has a p99 of {{ $value | humanizeDuration }}."

        - alert: PolicyUpdateFailed
          expr: max by (namespace, policy) (policyserve_policy_update_failed) == 1
          for: 1m
          labels: { severity: warning }
          annotations:
            summary: "The last change to {{ $labels.policy }} did not take effect."

        - alert: PolicyUpdateStuck
          expr: |
            count by (namespace, policy) (
              count by (namespace, policy, version) (policyserve_policy_replicas)
            ) > 1
          for: 20m
          labels: { severity: warning }
          annotations:
            summary: "{{ $value }} versions of {{ $labels.policy }} are answering."

        - alert: EpisodesCutShort
          expr: |
            sum by (namespace, policy) (
              rate(policyserve_requests_total{outcome="state_version_mismatch"}[5m])
            ) > 0
          labels: { severity: warning }
          annotations:
            summary: "{{ $labels.policy }} is refusing states that another version made."

        - alert: ObservationsDrifting
          expr: |
            sum by (namespace, policy) (rate(policyserve_observations_out_of_range_total[15m]))
            / sum by (namespace, policy) (rate(policyserve_observations_total[15m])) > 0.05
          for: 15m
          labels: { severity: warning }
          annotations:
            summary: >-
              {{ $value | humanizePercentage }} of the observations sent to {{ $labels.policy }}
              are outside its training range.

        - alert: DecisionLogDropping
          expr: sum by (namespace, policy) (rate(policyserve_log_dropped_total[10m])) > 0
          labels: { severity: critical }
          annotations:
            summary: "The decision log of {{ $labels.policy }} is dropping rows."

        - alert: DecisionLogWaiting
          expr: |
            sum by (namespace, policy) (policyserve_log_queue_bytes) > 0
            and (
              sum by (namespace, policy) (rate(policyserve_log_written_total[10m])) == 0
              or max by (namespace, policy) (
                policyserve_log_queue_bytes / policyserve_log_queue_limit_bytes
              ) > 0.5
            )
          for: 2m
          labels: { severity: warning }
          annotations:
            summary: "{{ $value | humanize1024 }}B of the log of {{ $labels.policy }} wait in memory."

        - alert: JobsStalled
          expr: |
            sum by (namespace) (policyserve_job_backlog_shards) > 0
            and sum by (namespace) (rate(policyserve_job_steps_total[10m])) == 0
          for: 20m
          labels: { severity: warning }
          annotations:
            summary: "{{ $value }} shards are waiting, and none is finishing."
