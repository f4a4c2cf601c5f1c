# As ../../base/serve.yaml, with the policy on GPUs. For jobs, copy `_jobs` from there.
http_options: { host: 0.0.0.0, port: 8000, request_timeout_s: 600 }

applications:
  - name: _gateway
    route_prefix: /
    import_path: policyserve.serving:gateway
    deployments:
      - name: Gateway
        num_replicas: 2
        max_replicas_per_node: 1
        ray_actor_options: { num_cpus: 0.1, label_selector: { pool: serving } }

  - name: cartpole
    route_prefix: /v1/policies/cartpole
    import_path: policyserve.serving:policy
    args: { source: demo, device: cuda }
    deployments:
      # Two replicas take half of a GPU, and an update takes the other half. To outlive a pod, pay
      # for two and a spare: add `max_replicas_per_node: 1`, and raise the group's maxReplicas.
      - name: Policy
        autoscaling_config:
          min_replicas: 2
          initial_replicas: 2 # a new cluster takes all the traffic at this size
          max_replicas: 2
          target_ongoing_requests: 64
        ray_actor_options: { num_cpus: 0.5, num_gpus: 0.25, label_selector: { pool: gpu } }
