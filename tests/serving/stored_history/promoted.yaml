applications:
- name: _gateway
  route_prefix: /
  import_path: policyserve.serving:gateway
  deployments:
  - name: Gateway
    user_config:
      aliases:
        production: {v2: 100}
- name: v1
  route_prefix: /v1/policies/v1
  import_path: policyserve.serving:policy
  args:
    source: demo
- name: v2
  route_prefix: /v1/policies/v2
  import_path: policyserve.serving:policy
  args:
    source: demo
# For `policyserve rollback`: production was "v1"
# For `policyserve rollback`: production was {"v1": 90, "v2": 10}
