//! What sourcepin reads: etcd's settings on each distribution, VIPs, certificates and its config.

mod certificates;
mod distributions;
mod keepalived;
mod kube_vip;
mod messages;
mod node;
mod rewriting;
mod service_manager;
mod units;
mod unknown_rules;
