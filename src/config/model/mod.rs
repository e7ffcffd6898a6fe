//! The resolved config. Nothing here reads a file.

mod check_name;
mod config;
mod etcd;
mod listener;

pub(crate) use check_name::CheckName;
pub(crate) use config::{
    Config, Inbound, Mode, Origin, Outbound, RecordSink, Timeouts, UnreadableFile,
};
pub(crate) use etcd::{Etcd, SanCheck};
pub(crate) use listener::{Callers, Kind, Listener, Termination};
