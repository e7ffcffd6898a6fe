//! `install` and `uninstall` on nodes with real systemd and kubelet. Run `make test-dist` first.

mod node;

mod boot;
mod first_release;
mod listener;
mod pod;
mod protection;
mod service;
