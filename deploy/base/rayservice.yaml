# Sized for a cluster of 4 CPUs and 8 GiB. overlays/production has larger sizes.
# Any change here starts a second cluster, which takes the traffic once it is ready.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: policyserve
spec:
  serveConfigV2: serve.yaml # kustomization.yaml puts the file's contents here
  excludeHeadPodFromServeSvc: true
  # KubeRay's Service selects every worker. By naming the port, it reaches only those that have it.
  serveService:
    spec:
      ports: [{ name: serve, port: 8000, targetPort: serve }]
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: { mode: token, secretName: policyserve-ray-token }
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2 # the first that reads label selectors
      idleTimeoutSeconds: 120
      resources: # of a second container in the head's pod
        requests: { cpu: 100m, memory: 256Mi }
        limits: { memory: 512Mi }
      securityContext: &container-security
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      volumeMounts:
        - &scratch { name: scratch, mountPath: /tmp }

    headGroupSpec:
      rayStartParams: { num-cpus: "0" } # no replica fits here
      template:
        metadata:
          labels: &labels { app.kubernetes.io/part-of: policyserve }
          annotations: { cluster-revision: cluster-revision } # see kustomization.yaml
        spec:
          terminationGracePeriodSeconds: &grace 120
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            seccompProfile: { type: RuntimeDefault }
          volumes: &volumes
            - { name: scratch, emptyDir: {} }
            - { name: gcs-key, secret: { secretName: policyserve-gcs-key, optional: true } }
          containers:
            - name: ray
              image: policyserve
              securityContext: *container-security
              volumeMounts: &mounts
                - *scratch
                - { name: gcs-key, mountPath: /etc/gcs, readOnly: true }
              resources:
                requests: { cpu: 500m, memory: 2Gi }
                limits: { memory: 3Gi }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
                - { name: metrics, containerPort: 8080 }
              env: &env
                - name: POLICYSERVE_API_KEYS
                  valueFrom:
                    secretKeyRef: { name: policyserve-api-keys, key: keys }
                - name: POLICYSERVE_ACT_KEYS
                  valueFrom:
                    secretKeyRef: { name: policyserve-api-keys, key: act-keys, optional: true }
                # The fast modes, which every pod must agree on.
                - { name: RAY_SERVE_ENABLE_HA_PROXY, value: "1" }
                - { name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1" }
                - { name: RAY_SERVE_HAPROXY_METRICS_ENABLED, value: "0" }
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                  value: policyserve.serving.apps.proxies:middlewares
                - { name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "536870912" }
                - { name: RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE, value: "1" }
                - { name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS, value: "2000" }
                - { name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S, value: "0.3" }
                - { name: RAY_SERVE_HAPROXY_NBTHREAD, value: "1" }
                # A dead proxy is soon replaced, and a slow one is left to start.
                - { name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S, value: "1" }
                - { name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "120" }
                - { name: RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S, value: "120" }
                # A new head must hear from each replica in 30 s, or it kills them all. That answer
                # is just over Ray's 100 KiB, past which it waits for the node to find the new head.
                - { name: RAY_max_direct_call_object_size, value: "1048576" }
                # On SIGTERM, time to start replicas elsewhere and drain these and store their logs.
                - { name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110" }
                # A policy with a `log` is refused unless overlays/decision-log mounts a volume here.
                - { name: POLICYSERVE_LOG_RESCUE, value: /var/lib/policyserve/log-rescue }
              envFrom: &storage-credentials
                - secretRef: { name: policyserve-storage, optional: true }

    # serve.yaml picks a group by its `pool` label. Pods have no CPU limit, since throttling
    # shows as latency; `num-cpus` is what Ray hands out.
    workerGroupSpecs:
      - groupName: serving
        labels: { pool: serving }
        replicas: 2
        minReplicas: 2
        maxReplicas: 4 # twice the most replicas of a policy, so that an update has room
        rayStartParams: { num-cpus: "1" }
        template:
          metadata: { labels: *labels }
          spec:
            terminationGracePeriodSeconds: *grace
            automountServiceAccountToken: false
            securityContext: *pod-security
            volumes: *volumes
            topologySpreadConstraints:
              - topologyKey: kubernetes.io/hostname
                maxSkew: 1
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels: { app.kubernetes.io/part-of: policyserve, ray.io/group: serving }
                matchLabelKeys: [ray.io/cluster]
            containers:
              - name: ray
                image: policyserve
                securityContext: *container-security
                volumeMounts: *mounts
                resources:
                  requests: { cpu: 500m, memory: 1280Mi }
                  limits: { memory: 2Gi }
                ports:
                  - { name: serve, containerPort: 8000 }
                  - { name: metrics, containerPort: 8080 }
                env: *env
                envFrom: *storage-credentials

      - groupName: rollouts
        labels: { pool: rollouts }
        replicas: 0
        minReplicas: 0
        maxReplicas: 2 # times num-cpus is serve.yaml's max_workers
        rayStartParams: { num-cpus: "1" }
        template:
          metadata: { labels: *labels }
          spec:
            terminationGracePeriodSeconds: *grace
            automountServiceAccountToken: false
            securityContext: *pod-security
            volumes: *volumes
            containers:
              - name: ray
                image: policyserve
                securityContext: *container-security
                volumeMounts: *mounts
                resources:
                  requests: { cpu: "1", memory: 1280Mi }
                  limits: { memory: 2Gi }
                ports: [{ name: metrics, containerPort: 8080 }] # no `serve`, so no API traffic
                env: *env
                envFrom: *storage-credentials
