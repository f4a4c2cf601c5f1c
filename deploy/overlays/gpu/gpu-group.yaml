# A copy of the serving group, with a GPU. KubeRay takes num-gpus from the limit.
- op: copy
  from: /spec/rayClusterConfig/workerGroupSpecs/0
  path: /spec/rayClusterConfig/workerGroupSpecs/2
- { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/2/groupName, value: gpu }
- { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/2/labels/pool, value: gpu }
- { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/2/replicas, value: 1 }
- { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/2/minReplicas, value: 1 }
- { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/2/maxReplicas, value: 2 }
- { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/2/rayStartParams/num-cpus, value: "2" }
- op: remove
  path: /spec/rayClusterConfig/workerGroupSpecs/2/template/spec/topologySpreadConstraints
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/2/template/spec/tolerations
  value: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/2/template/spec/containers/0/image
  value: policyserve-cuda
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/2/template/spec/containers/0/resources
  value:
    requests: { cpu: "2", memory: 8Gi }
    limits: { memory: 12Gi, nvidia.com/gpu: "1" }
