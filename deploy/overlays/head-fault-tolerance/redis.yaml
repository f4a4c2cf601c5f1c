apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: policyserve-redis
spec:
  serviceName: policyserve-redis
  selector:
    matchLabels: { app.kubernetes.io/name: policyserve-redis }
  template:
    metadata:
      labels: { app.kubernetes.io/name: policyserve-redis }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: redis
          image: redis:7.2.7
          args: [redis-server, --appendonly, "yes", --requirepass, $(PASSWORD)]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: { name: policyserve-redis, key: password }
          ports: [{ name: redis, containerPort: 6379 }]
          readinessProbe:
            tcpSocket: { port: redis }
          resources:
            requests: { cpu: 100m, memory: 2Gi }
            limits: { memory: 2Gi }
          volumeMounts: [{ name: data, mountPath: /data }]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 8Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: policyserve-redis
spec:
  selector: { app.kubernetes.io/name: policyserve-redis }
  ports: [{ name: redis, port: 6379 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: policyserve-redis
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: policyserve-redis }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 6379 }]
      from:
        - podSelector:
            matchLabels: { app.kubernetes.io/part-of: policyserve }
