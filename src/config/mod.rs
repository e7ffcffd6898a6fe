//! The config file as written ([`file`]), and the resolved [`Config`] that the program runs on.

mod addresses;
mod conflicts;
mod error;
mod etcd;
mod file;
mod listener;
mod listener_loader;
mod load;
mod loader;
mod locate;
mod model;
mod ports;
mod reload;
mod rules;
mod scalar;
mod source;
mod termination;
#[cfg(test)]
mod tests;
mod vips;

pub(crate) use error::{ConfigError, Problem};
pub(crate) use file::schema;
pub(crate) use model::*;
