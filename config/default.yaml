# What sourcepin does when it is given no file. It suits a kubeadm master as it is.
version: 1

# etcd's own flags tell sourcepin the address, the peer ports and the certificates.
etcd:
  settings: /etc/kubernetes/manifests/etcd.yaml

# A routing rule gives etcd's peer dials the address in its certificate.
outbound:

# Connections from the network to etcd's peer and client ports are recorded.
inbound:

# /livez, /readyz, /metrics, /status and /records on 127.0.0.1:2391.
admin:
