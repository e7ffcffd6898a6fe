//! Loads on a listener, beside other relays.

mod connection;
pub mod floor;
pub mod plain;
mod programs;
mod testbed;
pub mod tls;
mod work;

pub use work::Work;
