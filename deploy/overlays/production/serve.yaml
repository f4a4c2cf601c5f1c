# As ../../base/serve.yaml, with a CPU for each replica, and more of them under load.
http_options:
  host: 0.0.0.0
  port: 8000
  request_timeout_s: 600

applications:
  - name: _gateway
    route_prefix: /
    import_path: policyserve.serving:gateway
    deployments:
      - name: Gateway
        num_replicas: 2
        max_replicas_per_node: 1 # or the first pod to start would get both
        ray_actor_options: { num_cpus: 0.1, label_selector: { pool: serving } }
        user_config:
          aliases:
            production: { cartpole: 100 }

  - name: cartpole
    route_prefix: /v1/policies/cartpole
    import_path: policyserve.serving:policy
    args:
      source: demo # your checkpoint or bundle, at s3:// or gs://
    deployments:
      - name: Policy
        autoscaling_config:
          min_replicas: 2
          initial_replicas: 8 # a new cluster takes all the traffic at this size, then shrinks
          max_replicas: 8
          target_ongoing_requests: 16
        max_replicas_per_node: 1
        ray_actor_options: { num_cpus: 1, label_selector: { pool: serving } }

  - name: _jobs
    route_prefix: /v1/jobs
    import_path: policyserve.serving:jobs
    args:
      storage: s3://my-bucket/jobs # yours; or remove this application
      max_workers: 16
    deployments:
      - name: RolloutDriver
        ray_actor_options: { num_cpus: 0.1, label_selector: { pool: serving } }
      - name: RolloutWorker
        ray_actor_options: { num_cpus: 1, label_selector: { pool: rollouts } }
