//! The VIPs that keepalived and kube-vip are configured to add.
