# The sourcepin static pod, for `outbound.mode: tunnel`. `sourcepin install` writes this file.
apiVersion: v1
kind: Pod
metadata:
  name: sourcepin
  namespace: kube-system
  labels:
    component: sourcepin
    tier: control-plane
spec:
  hostNetwork: true
  priority: 2000001000
  priorityClassName: system-node-critical
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile:
      type: RuntimeDefault
  containers:
    - name: sourcepin
      image: "localhost/sourcepin:0.1.0"
      imagePullPolicy: Never
      command: [/sourcepin, run, --config, /etc/sourcepin/config.yaml]
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      # No limits: throttling would stall whatever is relayed.
      resources:
        requests:
          cpu: 25m
          memory: 32Mi
      livenessProbe:
        httpGet: {host: "127.0.0.1", port: 2391, path: /livez}
        periodSeconds: 10
        timeoutSeconds: 15
        failureThreshold: 8
      readinessProbe:
        httpGet: {host: "127.0.0.1", port: 2391, path: /readyz}
        periodSeconds: 2
        timeoutSeconds: 15
      terminationMessagePolicy: FallbackToLogsOnError
      # Directories, since a mounted file misses its replacement.
      volumeMounts:
        - {name: config, mountPath: /etc/sourcepin, readOnly: true}
        - {name: host-facts, mountPath: /sourcepin-host, readOnly: true}
        # `sourcepin refresh` keeps copies of etcd's settings and certificates here, and no key.
        - {name: copies, mountPath: /etc/kubernetes, readOnly: true}
  volumes:
    - {name: config, hostPath: {path: /etc/sourcepin, type: Directory}}
    - {name: host-facts, hostPath: {path: /var/lib/sourcepin/host, type: DirectoryOrCreate}}
    - {name: copies, hostPath: {path: /var/lib/sourcepin/copies/etc/kubernetes, type: DirectoryOrCreate}}
