# shellcheck shell=bash
# What the lab itself runs.
debian bookworm 'etcd-server etcd-client' etcd-3.4=usr/bin/etcd etcdctl-3.4=usr/bin/etcdctl
debian trixie 'etcd-server etcd-client' etcd-3.5=usr/bin/etcd etcdctl-3.5=usr/bin/etcdctl
debian bookworm haproxy haproxy=usr/sbin/haproxy
system iproute2 ip=usr/bin/ip ss=usr/bin/ss
system keepalived keepalived=usr/sbin/keepalived
system nftables nft=usr/sbin/nft
system openssl openssl=usr/bin/openssl
