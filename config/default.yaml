# What sourcepin does when it is given no file. It suits a master of any distribution as it is.
version: 1

# etcd's own flags give the address, the peer ports and the certificates. `auto` finds them where
# this node's distribution keeps them, or else in the running etcd.
etcd:
  settings: auto

# A routing rule gives etcd's peer dials the address in its certificate.
outbound:

# Connections from the network to etcd's peer and client ports are recorded.
inbound:

# /livez, /readyz, /metrics, /status and /records on 127.0.0.1:2391.
admin:
