# One pod for each NUMA node. The kubelet needs cpuManagerPolicy: static, memoryManagerPolicy: Static and
# topologyManagerPolicy: single-numa-node. Make the key first:
#   kubectl create secret generic numaserve-keys --from-file=agents=FILE
apiVersion: v1
kind: ConfigMap
metadata:
  name: numaserve
data:
  numaserve.toml: |
    version = 1
    log_format = "json"
    # Until every proxy has heard that the pod is ending.
    drain_notice_seconds = 10
    drain_seconds = 300
    prompt_cache_folder = "/var/lib/numaserve/prompts"

    [[model]]
    source = "unsloth/Qwen3.6-35B-A3B-GGUF:UD-Q4_K_XL"
    name = "chat"

    [[key]]
    name = "agents"
    secret_file = "/run/secrets/numaserve/agents"
---
apiVersion: v1
kind: Service
metadata:
  name: numaserve
spec:
  selector:
    app: numaserve
  ports:
    - name: http
      port: 8080
      targetPort: http
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: numaserve
spec:
  serviceName: numaserve
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: numaserve
  template:
    metadata:
      labels:
        app: numaserve
        llm-d.ai/engine-type: numaserve
    spec:
      # Above drain_notice_seconds and drain_seconds together.
      terminationGracePeriodSeconds: 330
      automountServiceAccountToken: false
      # A service of this name would otherwise put NUMASERVE_* variables into the pod.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: numaserve
          image: numaserve:0.1.0
          args: [serve, --config, /etc/numaserve/numaserve.toml]
          ports:
            - name: http
              containerPort: 8080
          # Whole CPUs, and no requests apart from the limits: only such a pod gets cores of its own.
          resources:
            limits:
              cpu: "32"
              memory: 48Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # The default seccomp profile allows the calls that bind memory only with this.
              add: [SYS_NICE]
          # An hour, for the first download.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/numaserve, readOnly: true}
            - {name: keys, mountPath: /run/secrets/numaserve, readOnly: true}
            - {name: state, mountPath: /var/lib/numaserve}
            - {name: sockets, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: numaserve}
        - name: keys
          secret: {secretName: numaserve-keys}
        - name: sockets
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 80Gi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: numaserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: numaserve
