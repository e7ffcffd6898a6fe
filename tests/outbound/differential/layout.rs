//! A random node and the networks around it. Nothing here touches the kernel.

use std::net::IpAddr;

use fastrand::Rng;
use ipnet::IpNet;

/// The last part of the addresses on each network.
pub const GATEWAY: u8 = 1;
pub const SECOND_GATEWAY: u8 = 2;
const MEMBER: u8 = 3;
const STRANGER: u8 = 4;
const VIP: u8 = 9;
const FIRST_NIC: u8 = 10;

#[derive(Debug)]
pub struct Layout {
    pub is_ipv6: bool,
    /// The first is the pinned address's.
    pub networks: Vec<Network>,
    /// The first has the pinned address.
    pub nics: Vec<Nic>,
    /// The NIC with the default route. The hosts behind other gateways have routes of their own.
    pub default_nic: usize,
    pub rp_filter: u8,
    pub vip: Vip,
    pub certified: Vec<IpAddr>,
    pub is_certificate_readable: bool,
    pub check: Check,
}

#[derive(Debug)]
pub struct Network {
    pub subnet: IpNet,
    /// Hosts behind this network's gateway.
    pub far_subnet: IpNet,
    pub route_to_pin: RouteToPin,
}

/// How a network other than the first reaches the pinned address.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RouteToPin {
    None,
    ThroughTheNode,
    /// Replies then arrive on another NIC than the one that the dial left by.
    ThroughTheFirstNetwork,
}

#[derive(Debug)]
pub struct Nic {
    pub network: usize,
    pub address: IpNet,
    pub metric: u32,
}

#[derive(Debug)]
pub struct Vip {
    pub nic: usize,
    pub address: IpNet,
    pub is_declared: bool,
    pub is_held_at_first: bool,
}

/// Whether members check the source of a dial.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Check {
    On,
    SkippedByFlag,
    PlainHttp,
}

#[derive(Debug, Clone, Copy)]
pub struct Target {
    pub address: IpAddr,
    pub is_member: bool,
}

impl Layout {
    pub fn random(rng: &mut Rng) -> Self {
        let is_ipv6 = rng.bool();
        let (mut networks, mut nics) = (Vec::new(), Vec::new());
        for index in 0..rng.u8(1..=3) {
            if index == 0 || rng.u8(..4) != 0 {
                networks.push(Network::random(rng, is_ipv6, index));
            }
            let network = networks.len() - 1;
            let address = networks[network].host(FIRST_NIC + index);
            nics.push(Nic { network, address, metric: rng.u32(1..4) * 100 + u32::from(index) });
        }
        let vip = Vip::random(rng, &networks, &nics);
        let others = nics[1..].iter().map(|nic| nic.address).chain([vip.address]);
        let certified = [nics[0].address].into_iter().chain(others.filter(|_| rng.bool()));
        let certified = certified.map(|net| net.addr()).collect();
        let checks = [Check::On, Check::On, Check::On, Check::SkippedByFlag, Check::PlainHttp];
        Self {
            is_ipv6,
            default_nic: rng.usize(..nics.len()),
            rp_filter: rng.u8(..3),
            is_certificate_readable: rng.u8(..5) != 0,
            check: rng.choice(checks).unwrap(),
            networks,
            nics,
            vip,
            certified,
        }
    }

    pub fn pin(&self) -> IpAddr {
        self.nics[0].address.addr()
    }

    /// A member and a stranger on each network, and behind each gateway.
    pub fn targets(&self) -> Vec<Target> {
        let subnets = self.networks.iter().flat_map(|it| [it.subnet, it.far_subnet]);
        let pair = |subnet| {
            [MEMBER, STRANGER].map(|last| Target {
                address: host(subnet, last).addr(),
                is_member: last == MEMBER,
            })
        };
        subnets.flat_map(pair).collect()
    }

    pub fn accepts(&self, target: Target, source: IpAddr) -> bool {
        !target.is_member || self.check != Check::On || self.certified.contains(&source)
    }

    /// The first NIC on `network`.
    pub fn nic_on(&self, network: usize) -> usize {
        self.nics.iter().position(|nic| nic.network == network).unwrap()
    }
}

impl Network {
    /// A later network has a subnet of its own, or one inside the first's.
    fn random(rng: &mut Rng, is_ipv6: bool, index: u8) -> Self {
        let subnet = match (is_ipv6, index, rng.u8(..4) == 0) {
            (false, 0, _) => "10.0.0.0/16".to_owned(),
            (false, _, true) => format!("10.0.{index}.0/24"),
            (false, _, false) => format!("10.{index}.0.0/24"),
            (true, 0, _) => "fd00::/48".to_owned(),
            (true, _, true) => format!("fd00:0:0:{index}::/64"),
            (true, _, false) => {
                format!("{}:{index}::/64", rng.choice(["fd00", "2001:db8"]).unwrap())
            }
        };
        let far =
            if is_ipv6 { format!("fd00:99:{index}::/64") } else { format!("172.16.{index}.0/24") };
        let routes =
            [RouteToPin::None, RouteToPin::ThroughTheNode, RouteToPin::ThroughTheFirstNetwork];
        Self {
            subnet: subnet.parse().unwrap(),
            far_subnet: far.parse().unwrap(),
            route_to_pin: rng.choice(routes).unwrap(),
        }
    }

    pub fn host(&self, last: u8) -> IpNet {
        host(self.subnet, last)
    }

    /// The addresses of everything on this network but the node.
    pub fn neighbours(&self) -> [IpNet; 4] {
        [GATEWAY, SECOND_GATEWAY, MEMBER, STRANGER].map(|last| self.host(last))
    }

    pub fn far_hosts(&self) -> [IpAddr; 2] {
        [MEMBER, STRANGER].map(|last| host(self.far_subnet, last).addr())
    }
}

impl Vip {
    fn random(rng: &mut Rng, networks: &[Network], nics: &[Nic]) -> Self {
        let nic = rng.usize(..nics.len());
        let net = networks[nics[nic].network].host(VIP);
        let lengths = [
            net.prefix_len(),
            net.prefix_len() + 2,
            net.max_prefix_len() - 4,
            net.max_prefix_len(),
        ];
        Self {
            nic,
            address: IpNet::new(net.addr(), rng.choice(lengths).unwrap()).unwrap(),
            // Anywhere else, nothing tells an undeclared VIP from the node's own address.
            is_declared: nic != 0 || rng.bool(),
            is_held_at_first: rng.bool(),
        }
    }
}

fn host(subnet: IpNet, last: u8) -> IpNet {
    let address: IpAddr = match subnet.network() {
        IpAddr::V4(network) => (network.to_bits() + u32::from(last)).to_be_bytes().into(),
        IpAddr::V6(network) => (network.to_bits() + u128::from(last)).to_be_bytes().into(),
    };
    IpNet::new(address, subnet.prefix_len()).unwrap()
}
