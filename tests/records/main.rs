//! The records of etcd's own connections, the view of the peers, and `audit`.

#![allow(clippy::disallowed_methods)]

mod audit;
mod capture;
mod cluster;
mod connections;
mod cost;
mod dropped;
mod support;
