//! This node's addresses and routes, and the choice of the pinned address.

mod address;
pub(crate) mod channel;
mod choose;
mod events;
mod link;
pub(crate) mod netlink;
mod pins;
mod route;
mod rule;
mod set;
mod sockets;

pub(crate) use address::NodeAddress;
pub(crate) use choose::{Evidence, NoChoice, choose};
pub(crate) use events::Events;
pub(crate) use netlink::{Netlink, RouteFilter};
pub(crate) use pins::{Choice, PinState, Pins, RouteState, SourcePolicy};
pub(crate) use route::{Family, Hop, Route, RouteKind};
pub(crate) use rule::{Action, Rule};
pub(crate) use set::{AddrSet, net_text, vips_in};
pub(crate) use sockets::{PortFilter, SocketTable, TcpInfo, TcpSocket, TcpState};
