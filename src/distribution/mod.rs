//! Where each distribution keeps etcd, and how sourcepin is installed there.
