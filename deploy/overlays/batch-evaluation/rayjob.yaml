apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: policyserve-evaluation
spec:
  entrypoint: >-
    policyserve evaluate s3://my-bucket/checkpoint --episodes 1000 --workers 16
    --out s3://my-bucket/evaluations/first
  backoffLimit: 2 # a retry resumes from what is in --out
  activeDeadlineSeconds: 21600
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60

  # It prints the job's output. KubeRay's default pod is refused in a restricted namespace.
  submitterPodTemplate:
    metadata: &metadata
      labels: { app.kubernetes.io/part-of: policyserve-evaluation }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &pod-security
        { runAsNonRoot: true, runAsUser: 10001, seccompProfile: { type: RuntimeDefault } }
      volumes: [{ name: scratch, emptyDir: {} }]
      containers:
        - name: ray-job-submitter
          image: policyserve
          volumeMounts: &mounts [{ name: scratch, mountPath: /tmp }]
          securityContext: &container-security
            capabilities: { drop: [ALL] }
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          resources:
            requests: { cpu: 100m, memory: 512Mi }
            limits: { memory: 512Mi }

  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: { mode: token } # KubeRay makes one
    enableInTreeAutoscaling: true
    autoscalerOptions: { version: v2, securityContext: *container-security, volumeMounts: *mounts }
    headGroupSpec:
      rayStartParams: { num-cpus: "0" }
      template:
        metadata: *metadata
        spec:
          terminationGracePeriodSeconds: &grace 40 # Ray drains for 30 s
          securityContext: *pod-security
          volumes: &ray-volumes
            - { name: scratch, emptyDir: {} }
            - { name: gcs-key, secret: { secretName: policyserve-gcs-key, optional: true } }
          containers:
            - name: ray
              image: policyserve
              volumeMounts: &ray-mounts
                - { name: scratch, mountPath: /tmp }
                - { name: gcs-key, mountPath: /etc/gcs, readOnly: true }
              securityContext: *container-security
              envFrom: &storage-credentials
                - secretRef: { name: policyserve-storage, optional: true }
              resources:
                requests: { cpu: "1", memory: 6Gi }
                limits: { memory: 6Gi }
    workerGroupSpecs:
      - groupName: rollouts
        minReplicas: 0
        maxReplicas: 4 # times num-cpus is --workers
        rayStartParams: { num-cpus: "4" }
        template:
          metadata: *metadata
          spec:
            automountServiceAccountToken: false
            securityContext: *pod-security
            terminationGracePeriodSeconds: *grace
            volumes: *ray-volumes
            containers:
              - name: ray
                image: policyserve
                volumeMounts: *ray-mounts
                securityContext: *container-security
                envFrom: *storage-credentials
                resources:
                  requests: { cpu: "4", memory: 8Gi }
                  limits: { memory: 8Gi }
