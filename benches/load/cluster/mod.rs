//! Loads on real etcd, and on the route that pins its dials.

pub mod apiserver;
pub mod etcd;
mod grpc;
pub mod route;
