# A kubelet with no API server, and systemd's cgroup driver, as kubeadm sets it.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: /etc/kubernetes/manifests
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: systemd
authentication:
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
enableServer: false
makeIPTablesUtilChains: false
resolvConf: ""
