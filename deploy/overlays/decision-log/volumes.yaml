# Serve may check a policy's config on any pod, so each has the volume.
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/-
  value: &volume { name: log-rescue, persistentVolumeClaim: { claimName: policyserve-log-rescue } }
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/volumeMounts/-
  value: &mount { name: log-rescue, mountPath: /var/lib/policyserve/log-rescue }
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/securityContext/fsGroup
  value: 10001

- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/-
  value: *volume
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
  value: *mount
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/securityContext/fsGroup
  value: 10001

- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/-
  value: *volume
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/volumeMounts/-
  value: *mount
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/securityContext/fsGroup
  value: 10001
