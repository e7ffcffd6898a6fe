//! A stand-in peer that says which source it saw, and the node that dials it.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use lab::{Ca, CertSpec, Finished, Host, Lab, PATIENCE, Run, Sourcepin, binary};
use lab::{VIP, eventually};

/// The VIP cluster's holder and one of its peers, in one family.
#[derive(Clone, Copy)]
pub struct Side {
    pub pin: &'static str,
    pub vip: &'static str,
    /// The peer's port 2380.
    pub peer: &'static str,
    /// `ip`'s option for the family.
    pub flag: &'static str,
    /// As `ip address` takes them.
    pub pin_net: &'static str,
    pub vip_net: &'static str,
}

pub const V4: Side = Side {
    pin: "192.168.9.150",
    vip: VIP,
    peer: "192.168.9.152:2380",
    flag: "-4",
    pin_net: "192.168.9.150/16",
    vip_net: "192.168.9.153/22",
};
pub const V6: Side = Side {
    pin: "fd00:9::150",
    vip: "fd00:9::153",
    peer: "[fd00:9::152]:2380",
    flag: "-6",
    pin_net: "fd00:9::150/64",
    vip_net: "fd00:9::153/128",
};
pub const SIDES: [Side; 2] = [V4, V6];

/// A dual-stack node that holds both VIPs, and so dials its peer from them.
pub fn holder_and_peer(lab: &Lab) -> (Host, Host) {
    node_and_peer(lab, &[V4.pin_net, V4.vip_net, V6.pin_net, V6.vip_net])
}

pub fn node_and_peer(lab: &Lab, addresses: &[&str]) -> (Host, Host) {
    (lab.host("node", addresses), peer(lab.host("peer", &["192.168.9.152/16", "fd00:9::152/64"])))
}

/// For [`holder_and_peer`].
pub fn dual_config(node: &Host, rest: &str) -> String {
    config(node, &[V4.pin, V6.pin], &format!("vips: [{}, '{}']\n{rest}", V4.vip, V6.vip))
}

/// Makes `host` answer on ports 2379, 2380 and 2480, in both families.
pub fn peer(host: Host) -> Host {
    for port in [2379, 2380, 2480] {
        let listener = host.listen(&format!("[::]:{port}"));
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                thread::spawn(move || {
                    writeln!(stream, "{}", stream.peer_addr()?.ip().to_canonical())?;
                    io::copy(&mut stream, &mut io::sink())
                });
            }
        });
    }
    host
}

/// A router with `eth0` on the bridge `lan` and `eth1` on `far`.
pub fn router(lab: &Lab, name: &str, lan: &[&str], far: &[&str]) -> Host {
    let router = lab.host(name, lan);
    router.attach("eth1", "far", far);
    forward(&router);
    router
}

pub fn forward(host: &Host) {
    host.sysctl("net.ipv4.ip_forward", "1");
    host.sysctl("net.ipv6.conf.all.forwarding", "1");
}

/// A peer at [`FAR`] behind a router at 192.168.0.1 and fd00:9::1.
pub fn far_peer(lab: &Lab) -> (Host, Host) {
    let lan = ["192.168.0.1/16", "fd00:9::1/64"];
    let router = router(lab, "router", &lan, &["10.50.0.1/24", "fd00:50::1/64"]);
    let far = lab.bare_host("far");
    far.attach("eth0", "far", &["10.50.0.2/24", "fd00:50::2/64"]);
    ip(&far, "route add default via 10.50.0.1; route add default via fd00:50::1");
    (router, peer(far))
}

pub const FAR: [&str; 2] = ["10.50.0.2:2380", "[fd00:50::2]:2380"];

/// A config whose peer certificate lists `certified`. The first of each family is advertised.
/// `outbound` is on, unless `rest` says how.
pub fn config(node: &Host, certified: &[&str], rest: &str) -> String {
    let spec = CertSpec::new(&node.name, certified);
    let certificate = Ca::new("etcd-ca").issue(node.path("peer"), spec).cert;
    let addresses = || certified.iter().filter_map(|san| san.parse::<std::net::IpAddr>().ok());
    let firsts = [addresses().find(|it| it.is_ipv4()), addresses().find(|it| it.is_ipv6())];
    let urls =
        firsts.into_iter().flatten().map(|it| format!("https://{}", SocketAddr::new(it, 2380)));
    format!(
        "version: 1\nadmin:\n{}{rest}\netcd:\n  peer_cert: {}\n  peer_urls: {:?}\n",
        if rest.contains("outbound:") { "" } else { "outbound:\n" },
        certificate.display(),
        urls.collect::<Vec<_>>(),
    )
}

/// An open connection to a [`peer`], and the source that the peer saw.
pub fn dial(node: &Host, to: &str) -> io::Result<(TcpStream, String)> {
    let to = to.parse().unwrap();
    let stream = node.enter(|| TcpStream::connect_timeout(&to, Duration::from_secs(5)))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut seen = String::new();
    BufReader::new(&stream).read_line(&mut seen)?;
    Ok((stream, seen.trim().to_owned()))
}

/// The source that the peer at `to` sees.
#[track_caller]
pub fn source(node: &Host, to: &str) -> String {
    dial(node, to).unwrap_or_else(|error| panic!("dialling {to}: {error}\n{}", routing(node))).1
}

#[track_caller]
pub fn wait_source(node: &Host, to: &str, expected: &str) {
    eventually(&format!("{to} sees {expected}"), || {
        dial(node, to).is_ok_and(|(_, seen)| seen == expected)
    });
}

/// Starts sourcepin, having seen each destination get the wrong source, and sees it get the right one.
#[track_caller]
pub fn assert_cured(node: &Host, config: &str, cases: &[(&str, &str, &str)]) -> Sourcepin {
    for (to, wrong, _) in cases {
        assert_eq!(source(node, to), *wrong, "{to} without sourcepin");
    }
    let shim = Sourcepin::start(node, config);
    for (to, _, right) in cases {
        assert_eq!(source(node, to), *right, "{to} with sourcepin\n{}", routing(node));
    }
    shim
}

/// The cases of [`holder_and_peer`].
pub fn vip_cases() -> [(&'static str, &'static str, &'static str); 2] {
    SIDES.map(|side| (side.peer, side.vip, side.pin))
}

/// Runs `ip` commands that are separated by semicolons.
#[track_caller]
pub fn ip(host: &Host, commands: &str) {
    commands.split(';').for_each(|command| drop(host.ip(command)));
}

/// Every rule and route, but for the local table, which the kernel fills in its own time.
pub fn routing(node: &Host) -> String {
    let listings = ["-4 rule", "-6 rule", "-4 route show table all", "-6 route show table all"];
    let all = listings.map(|listing| node.ip(listing)).join("\n");
    all.lines().filter(|line| !line.contains("table local")).map(|it| format!("{it}\n")).collect()
}

/// The rules and routes that bear sourcepin's mark.
pub fn marked(node: &Host) -> Vec<String> {
    routing(node).lines().filter(|line| line.contains("proto 238")).map(str::to_owned).collect()
}

pub fn unpin(node: &Host) -> Finished {
    node.command(binary()).arg("unpin").finish()
}

/// sourcepin with no capability at all.
pub fn unprivileged(node: &Host) -> std::process::Command {
    let mut command = node.command("setpriv");
    command.args(["--inh-caps=-all", "--bounding-set=-all", binary()]);
    command
}

/// Waits until `/readyz` fails with `text` in its reason.
#[track_caller]
pub fn wait_unready(shim: &Sourcepin, text: &str) {
    eventually(&format!("/readyz fails with {text:?}"), || {
        shim.wait_status("/readyz", 503).body.contains(text)
    });
}
