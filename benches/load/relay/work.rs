//! What a relay is set up for.

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Work {
    Messages,
    /// Large streams, which the relays that can `splice` do.
    Bulk,
    /// Each connection's SNI is read and logged.
    Recorded,
    /// Mutual TLS on both sides.
    Terminate,
}
