//! A [`Layout`] built from network namespaces. One host stands for all that is on each network.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::thread::sleep;
use std::time::Duration;

use lab::{Host, Lab};
use socket2::{Domain, Socket, Type};

use super::layout::{GATEWAY, Layout, RouteToPin, SECOND_GATEWAY};

/// Packets between namespaces arrive at once, so a dial that takes longer than this has failed.
const CONNECT_TIME: Duration = Duration::from_millis(30);

pub struct World<'a> {
    pub node: Host,
    layout: &'a Layout,
    networks: Vec<Host>,
    /// Connections wait in their queues, since nothing needs to be said on them.
    _listeners: Vec<TcpListener>,
}

pub struct Dial {
    pub socket: Socket,
    /// `None` where the dial failed before it had one.
    pub source: Option<IpAddr>,
    pub is_connected: bool,
}

impl<'a> World<'a> {
    pub fn build(lab: &Lab, name: &str, layout: &'a Layout) -> Self {
        let node = lab.bare_host(name);
        node.sysctl("net.ipv4.conf.all.rp_filter", &layout.rp_filter.to_string());
        node.sysctl("net.ipv6.conf.all.keep_addr_on_down", "1");
        let networks: Vec<Host> = (0..layout.networks.len())
            .map(|at| lab.bare_host(&format!("{name}-net{at}")))
            .collect();
        let _listeners = networks.iter().map(listen).collect();
        let world = Self { node, layout, networks, _listeners };
        (0..layout.networks.len()).for_each(|at| world.build_network(at));
        let nics = layout.nics.iter().enumerate().map(|(at, nic)| {
            format!(
                "link set eth{at} up\naddress add {} dev eth{at} metric {}",
                nic.address, nic.metric
            )
        });
        world.node.ip_batch(nics);
        world.restore_routes();
        world.set_vip(layout.vip.is_held_at_first);
        world
    }

    fn build_network(&self, index: usize) {
        let (layout, host) = (self.layout, &self.networks[index]);
        let network = &layout.networks[index];
        crate::support::forward(host);
        let mut batch = vec!["link add lan up type bridge mcast_snooping 0".to_owned()];
        batch.extend(network.neighbours().map(|own| format!("address add {own} dev lan")));
        batch.extend(network.far_hosts().map(|own| format!("address add {own} dev lo")));
        for (at, _) in layout.nics.iter().enumerate().filter(|(_, nic)| nic.network == index) {
            let node = &self.node.name;
            batch.push(format!("link add p{at} up master lan type veth peer eth{at} netns {node}"));
        }
        let first = &layout.networks[0];
        match network.route_to_pin {
            _ if index == 0 => {}
            RouteToPin::None => {}
            RouteToPin::ThroughTheNode => {
                let node = layout.nics[layout.nic_on(index)].address.addr();
                batch.push(format!("route add {} via {node}", first.subnet));
            }
            RouteToPin::ThroughTheFirstNetwork => {
                let there = &self.networks[0].name;
                batch.push(format!("link add uplink up type veth peer u{index} netns {there}"));
                batch.push(format!("address add {} dev uplink", first.host(100 + index as u8)));
            }
        }
        host.ip_batch(batch);
        if index != 0 && network.route_to_pin == RouteToPin::ThroughTheFirstNetwork {
            self.networks[0].ip(&format!("link set u{index} up master lan"));
        }
    }

    /// Puts back the routes that went with an address or a link, as a network manager does.
    pub fn restore_routes(&self) {
        let layout = self.layout;
        let default_network = layout.nics[layout.default_nic].network;
        self.node.ip_batch(layout.networks.iter().enumerate().map(|(at, network)| {
            let gateway = network.host(GATEWAY).addr();
            if at == default_network {
                format!(
                    "route replace default via {gateway} dev eth{} metric 50",
                    layout.default_nic
                )
            } else {
                let (far, nic) = (network.far_subnet, layout.nic_on(at));
                format!("route replace {far} via {gateway} dev eth{nic}")
            }
        }));
        self.forget_neighbours();
    }

    pub fn set_vip(&self, is_held: bool) {
        let vip = &self.layout.vip;
        let is_there = self.node.ip("address").contains(&format!(" {} ", vip.address));
        if is_held != is_there {
            let verb = if is_held { "add" } else { "del" };
            self.node.ip(&format!("address {verb} {} dev eth{}", vip.address, vip.nic));
        }
    }

    pub fn set_address(&self, nic: usize, is_present: bool) {
        let (verb, own) = (if is_present { "add" } else { "del" }, &self.layout.nics[nic]);
        self.node.ip(&format!("address {verb} {} dev eth{nic} metric {}", own.address, own.metric));
    }

    pub fn set_link(&self, nic: usize, state: &str) {
        self.node.ip(&format!("link set eth{nic} {state}"));
    }

    /// Makes the second gateway the preferred one. An IPv6 route expires as an advertised one does.
    pub fn prefer_second_gateway(&self, seconds: u64) {
        let lifetime =
            if self.layout.is_ipv6 { format!("expires {seconds}") } else { String::new() };
        self.node.ip(&format!(
            "route replace default via {} metric 5 {lifetime}",
            self.second_gateway()
        ));
    }

    /// Whatever is still sent to the second gateway is lost.
    pub fn end_second_gateway(&self) {
        let gateway = self.second_gateway();
        self.node
            .ip(&format!("neighbour replace {gateway} lladdr 02:00:00:00:00:01 nud permanent"));
        if !self.layout.is_ipv6 {
            self.node.ip("route del default metric 5");
        }
    }

    pub fn revive_second_gateway(&self) {
        self.node.ip(&format!("neighbour del {}", self.second_gateway()));
    }

    fn second_gateway(&self) -> String {
        let nic = self.layout.default_nic;
        let network = &self.layout.networks[self.layout.nics[nic].network];
        format!("{} dev eth{nic}", network.host(SECOND_GATEWAY).addr())
    }

    /// Neighbour entries take many seconds to correct themselves after a change.
    pub fn forget_neighbours(&self) {
        for host in self.networks.iter().chain([&self.node]) {
            host.ip("neighbour flush all");
        }
    }

    /// One dial to port 2380 of each of the layout's targets.
    pub fn dial_all(&self) -> Vec<Dial> {
        let targets = self.layout.targets();
        let mut dials: Vec<Dial> =
            self.node.enter(|| targets.iter().map(|target| start_dial(target.address)).collect());
        if dials.iter().any(|dial| dial.source.is_some() && dial.socket.peer_addr().is_err()) {
            sleep(CONNECT_TIME);
        }
        dials.iter_mut().for_each(|dial| dial.is_connected = dial.socket.peer_addr().is_ok());
        dials
    }
}

impl Drop for World<'_> {
    fn drop(&mut self) {
        self.networks.iter().chain([&self.node]).for_each(Host::remove);
    }
}

fn listen(host: &Host) -> TcpListener {
    let listener = Socket::from(host.listen("[::]:2380"));
    listener.listen(4096).unwrap();
    listener.into()
}

fn start_dial(to: IpAddr) -> Dial {
    let to = SocketAddr::new(to, 2380);
    let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None).unwrap();
    let has_begun = socket.connect(&to.into()).err().is_none_or(|error| {
        error.kind() == ErrorKind::WouldBlock
            || error.raw_os_error() == Some(nix::libc::EINPROGRESS)
    });
    let source = socket.local_addr().unwrap().as_socket().map(|local| local.ip());
    Dial {
        socket,
        source: source.filter(|it| has_begun && !it.is_unspecified()),
        is_connected: false,
    }
}
