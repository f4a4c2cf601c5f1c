# A Ray Serve config. docs/serving.md describes its keys.
#
#   policyserve serve --config serve_config.yaml    with the fast modes on; applies saved changes
#   serve run serve_config.yaml                     with Ray's own command and its defaults
http_options:
  host: 127.0.0.1 # Ray's default is every interface
  port: 8000
  request_timeout_s: 600

applications:
  - name: _gateway
    route_prefix: /
    import_path: policyserve.serving:gateway
    deployments:
      - name: Gateway
        user_config:
          aliases:
            production: { cartpole: 100 }

  - name: cartpole # the policy's ID
    route_prefix: /v1/policies/cartpole
    import_path: policyserve.serving:policy
    args:
      source: demo # or a checkpoint's path, s3:// or gs://
    deployments:
      - name: Policy
        num_replicas: 1
