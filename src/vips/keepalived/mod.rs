//! keepalived.conf: lines are expanded, then includes are followed, then VIPs are collected.

mod expand;
mod files;
mod instances;
mod pasted;

pub(crate) use files::read;
pub(crate) use pasted::Keepalived;
