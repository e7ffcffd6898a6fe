//! The routing rule that gives peer dials their source.
//!
//! It changes only the source: never the next hop, another port, forwarded traffic, or a
//! destination whose usual source etcd accepts. What it leaves in the kernel outlives the process.

mod answers;
mod apply;
mod intent;
mod judge;
mod keeper;
mod plan;
mod regions;
mod verify;

use std::io;
use std::net::{IpAddr, SocketAddr};

pub(crate) use keeper::keep;

use crate::config::{Config, Mode};
use crate::node::{Choice, Family, Netlink, NoChoice, Pins};
use apply::Applied;
use intent::Survey;

#[derive(Debug, thiserror::Error)]
pub(crate) enum RouteError {
    #[error(transparent)]
    NoChoice(#[from] NoChoice),
    #[error("the config does not have `outbound` in `route` mode, so there is no route to install")]
    NotRouteMode,
    #[error(
        "etcd would reject {pin}, since the peer certificate is for {sans}, so no route is \
         installed: set `source` to one of those, or reissue the certificate"
    )]
    NotCertified { pin: IpAddr, sans: String },
    #[error(
        "changing routes needs NET_ADMIN: run as root, and in a pod add NET_ADMIN to \
         securityContext.capabilities.add; or use `outbound: {{mode: tunnel}}`, which needs none"
    )]
    NoPrivilege,
    #[error("routing tables {} to {} are all in use", plan::TABLES.start, plan::TABLES.end - 1)]
    NoFreeTable,
    #[error("this kernel's routing rules cannot match a port; `route` mode needs Linux 4.17")]
    OldKernel,
    #[error(
        "the kernel dials {to} from {from}, not from {pin}: look in `ip rule` for a rule that \
         comes before sourcepin's, or that depends on the user or the source"
    )]
    WrongSource { to: SocketAddr, from: IpAddr, pin: IpAddr },
    #[error("there is a route to {to}, but not from {pin} ({cause}): look in `ip rule`")]
    NoPath { to: SocketAddr, pin: IpAddr, cause: io::Error },
    #[error("cannot {what}: {cause}")]
    Kernel { what: String, cause: io::Error },
}

/// The addresses that this config pins now, and why. Changes nothing.
pub(crate) async fn choose_source(
    config: &Config,
    netlink: &Netlink,
) -> Result<Choice, RouteError> {
    let addresses = netlink.addresses().await.map_err(during("read the node's addresses"))?;
    let previous = installed_pins(config, netlink).await;
    Ok(intent::choose_with(config, &addresses, previous, &*config.resolver).await.0?)
}

/// Fails if `outbound` is on and etcd's peers would reject one of `pins`.
pub(crate) async fn certify(config: &Config, pins: Pins) -> Result<(), RouteError> {
    for pin in pins.iter().filter(|_| config.outbound.is_some()) {
        intent::certify(config, pin, &*config.resolver).await?;
    }
    Ok(())
}

/// Installs the route once, and describes it. A family that has no address keeps what it has.
pub(crate) async fn pin(config: &Config) -> Result<String, RouteError> {
    config.outbound_in(Mode::Route).ok_or(RouteError::NotRouteMode)?;
    let netlink = Netlink::connect().map_err(during("open a netlink socket"))?;
    let addresses = netlink.addresses().await.map_err(during("read the node's addresses"))?;
    let previous = installed_pins(config, &netlink).await;
    let survey = Survey::take(config, &addresses, previous, &*config.resolver).await;
    let sound = survey.choice.is_ok() && survey.refusal.is_none();
    let applied = apply::all(&netlink, &survey.intents, &addresses, sound).await?;
    survey.choice?;
    let unchanged = applied.iter().all(|family| !family.changed);
    let remark = if unchanged { "; nothing had to change" } else { "" };
    survey.refusal.map_or_else(|| Ok(Applied::describe(&applied) + remark), Err)
}

/// Removes sourcepin's rules and routes, whatever config made them. False if there were none.
pub(crate) async fn unpin() -> Result<bool, RouteError> {
    let netlink = Netlink::connect().map_err(during("open a netlink socket"))?;
    let v4 = apply::remove(&netlink, Family::V4).await;
    Ok(apply::remove(&netlink, Family::V6).await? | v4?)
}

/// What an earlier process pinned, so that a restart makes the same choice.
pub(crate) async fn installed_pins(config: &Config, netlink: &Netlink) -> Pins {
    let mut pins = Pins::default();
    for family in Family::BOTH.into_iter().filter(|_| config.outbound_in(Mode::Route).is_some()) {
        let routes = apply::own_routes(netlink, family).await.unwrap_or_default();
        match routes.iter().find_map(|route| route.source) {
            Some(IpAddr::V4(address)) => pins.v4 = Some(address),
            Some(IpAddr::V6(address)) => pins.v6 = Some(address),
            None => {}
        }
    }
    pins
}

fn during(what: impl Into<String>) -> impl FnOnce(io::Error) -> RouteError {
    move |cause| match cause.raw_os_error() {
        Some(nix::libc::EPERM) => RouteError::NoPrivilege,
        _ => RouteError::Kernel { what: what.into(), cause },
    }
}
