# Each pod reserves all the memory that it may use, so a full node evicts it last.
- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources
  value: { requests: { cpu: "1", memory: 4Gi }, limits: { memory: 4Gi } }
- op: replace
  path: /spec/rayClusterConfig/autoscalerOptions/resources
  value: { requests: { cpu: 500m, memory: 512Mi }, limits: { memory: 512Mi } }

# Serving pods: up to twice the most replicas of a policy, so that an update has room.
- { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 16 }
- { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/rayStartParams/num-cpus, value: "3" }
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value: { requests: { cpu: "3", memory: 6Gi }, limits: { memory: 6Gi } }

# Rollout pods: maxReplicas times num-cpus is serve.yaml's max_workers.
- { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/maxReplicas, value: 4 }
- { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/rayStartParams/num-cpus, value: "4" }
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
  value: { requests: { cpu: "4", memory: 8Gi }, limits: { memory: 8Gi } }
