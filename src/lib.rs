//! sourcepin keeps etcd's peer traffic on the address in its certificate.
//!
//! This crate is a program. Its interface is the command line, the config file, the records and
//! the admin endpoints; see the README.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod admin;
mod app;
mod audit;
mod cli;
mod config;
mod distribution;
mod doctor;
mod etcd;
mod event_loop;
mod files;
mod from_host;
#[cfg(any(test, feature = "unstable-internals"))]
#[doc(hidden)]
pub mod fuzzing;
mod http;
mod install;
mod node;
mod pki;
mod protection;
mod proxy;
mod relay;
mod route;
mod socket;
mod sockets;
mod telemetry;
mod text;
#[cfg(any(test, feature = "unstable-internals"))]
#[doc(hidden)]
pub mod unstable;
mod vips;
mod wire;
mod yaml;

pub use cli::main;
