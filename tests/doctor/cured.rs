//! Faults in URLs and addresses, with real etcd. The printed fix must end each.

use crate::follow::shell;
use crate::support::*;
use lab::{CertSpec, Member, Run, Version, eventually, tool};

#[test]
fn peer_url_mismatch_after_a_restore_is_cured_by_the_printed_command() {
    for (version, stored) in
        [(Version::V3_4, "http://localhost:2380"), (Version::V3_5, "http://10.0.0.1:2380")]
    {
        lab::run(|lab| {
            let mut cluster = pair(lab, version);
            let first = &mut cluster.set_founders(..1)[0];
            first.start_alone();
            let (snapshot, restored) = (first.host.path("snapshot"), first.host.path("restored"));
            first.etcdctl("snapshot save").arg(&snapshot).run();
            let identity = format!(
                "--name=node1 --initial-cluster=node1={stored} --initial-advertise-peer-urls={stored}"
            );
            let mut restore = first.host.command(tool(&format!("etcdctl-{version}")));
            restore
                .args(["snapshot", "restore"])
                .arg(snapshot)
                .arg("--data-dir")
                .arg(&restored)
                .args(identity.split(' '))
                .run();
            first.set("data-dir", restored).start_alone();
            let joiner = &cluster.members[1];
            cluster.members[0]
                .etcdctl(&format!("member add node2 --learner --peer-urls={}", joiner.peer_url()))
                .run();
            cluster.set_founders(..)[1].set("initial-cluster-state", "existing").start();
            let [first, joiner] = &cluster.members[..] else { unreachable!() };
            eventually("the joiner gives up", || !joiner.is_running());

            let listing = first.etcdctl("member list").run();
            let id = listing
                .lines()
                .find(|line| line.contains("node1"))
                .unwrap()
                .split(',')
                .next()
                .unwrap();
            let command = format!("etcdctl member update {id} --peer-urls=https://10.0.0.1:2380");
            explain(joiner.log()).only("peer-url-mismatch").says(&command);
            explain(listing.clone() + &manifest(first)).only("peer-url-mismatch").says(&command);
            let table = first.etcdctl("member list -w table").run();
            explain(table + &manifest(first)).only("peer-url-mismatch").says(&command);
            let json = first.etcdctl("member list -w json").run();
            explain(json.clone() + &manifest(first)).only("peer-url-mismatch").says(&command);
            let pretty =
                format!("{:#}\n", serde_json::from_str::<serde_json::Value>(&json).unwrap());
            explain(pretty + &manifest(first))
                .only("peer-url-mismatch")
                .says("https://10.0.0.1:2380");
            doctor(joiner, "").only("peer-url-mismatch").says(&command);

            doctor(first, "")
                .get("peer-url-mismatch")
                .says(&command)
                .first_cure()
                .run_on(&first.host);
            cluster.members[1].start();
            eventually("the joiner is in", || {
                cluster.members[0].etcdctl("member list").run().contains("started, node2")
            });
            doctor(&cluster.members[0], "").assert_clean();
        });
    }
}

fn dial(member: &Member, from: &lab::Host, endpoint: &str) -> lab::Finished {
    member.etcdctl_from(from, endpoint, "--dial-timeout=1s --command-timeout=1s get key").finish()
}

#[test]
fn endpoint_not_in_certificate_is_cured_by_the_printed_commands() {
    lab::run(|lab| {
        let (mut member, _) = lone_member(lab, &["192.168.126.10/24"]);
        member.host.attach("eth1", "second", &["192.168.144.10/24"]);
        NodeCa::install(std::slice::from_ref(&member));
        member.set("listen-client-urls", "https://0.0.0.0:2379").start_alone();
        let endpoint = "https://192.168.144.10:2379";
        api_server(&member, endpoint);
        let refusal = dial(&member, &member.host, endpoint);
        assert!(!refusal.success());

        let seen = doctor(&member, "");
        let covered = seen.only("endpoint-not-in-certificate").flag("etcd-servers");
        assert_eq!(covered, "https://192.168.126.10:2379");
        member.etcdctl_from(&member.host, covered, "get key").run();
        explain(member.log()).only("endpoint-not-in-certificate").says("only its own log says why");

        explain(refusal.stderr + &member.log() + &manifest(&member))
            .only("endpoint-not-in-certificate")
            .says("pki/server.crt issued again");
        seen.only("endpoint-not-in-certificate").cure("Add 192.168.144.10").run_on(&member.host);
        member.etcdctl_from(&member.host, endpoint, "get key").run();
        member.etcdctl("get key").run();
        doctor(&member, "").assert_clean();
    });
}

#[test]
fn loopback_only_needs_both_halves_of_the_printed_fix() {
    lab::run(|lab| {
        let (mut member, _) = lone_member(lab, &["192.168.1.16/24"]);
        let (client, endpoint) =
            (lab.host("client", &["192.168.1.17/24"]), "https://192.168.1.16:2379");
        let loopback = CertSpec::new("node1", &["localhost", "127.0.0.1", "::1"]);
        NodeCa::install(std::slice::from_ref(&member)).issue(&member, "server", loopback);
        member
            .set("listen-client-urls", "https://127.0.0.1:2379")
            .set("advertise-client-urls", "https://127.0.0.1:2379");
        member.start_alone();
        doctor(&member, "").assert_clean();
        explain(member.log()).assert_clean();

        explain(dial(&member, &client, endpoint).stderr + &member.log()).only("loopback-only");
        let cure =
            doctor(&member, &format!("--endpoint {endpoint}")).only("loopback-only").first_cure();
        let [certificate, flags] = &cure.0[..] else { panic!("{cure:#?}") };
        flags.set_on(&mut member);
        member.start_alone();
        explain(dial(&member, &client, endpoint).stderr).only("loopback-only").says("x509");
        doctor(&member, "").only("loopback-only");

        certificate.run_on(&member.host);
        member.etcdctl_from(&client, endpoint, "get key").run();
        doctor(&member, "").assert_clean();
    });
}

/// A member with no TLS, on ports of its own, that listens on and advertises `address`.
fn use_plain_ports(member: &mut Member, address: &str) {
    let (peer, client) = (format!("http://{address}:12380"), format!("http://{address}:12379"));
    member
        .set("initial-cluster", format!("node1={peer}"))
        .set("initial-advertise-peer-urls", &peer)
        .set("listen-peer-urls", &peer)
        .set("advertise-client-urls", &client)
        .set("listen-client-urls", &client);
    for flag in ["cert-file", "key-file", "trusted-ca-file", "client-cert-auth"] {
        member.unset(flag).unset(&format!("peer-{flag}"));
    }
}

fn member_list(from: &lab::Host, endpoint: &str) -> String {
    from.tool("etcdctl-3.5")
        .args(["--command-timeout=20s", "--endpoints", endpoint, "member", "list"])
        .run()
}

#[test]
fn a_member_on_loopback_is_opened_to_both_peers_and_clients() {
    lab::run(|lab| {
        let (mut member, _) = lone_member(lab, &["10.0.0.7/24"]);
        let other = lab.host("other", &["10.0.0.8/24"]);
        use_plain_ports(&mut member, "127.0.0.1");
        member.start_alone();
        assert!(
            other.connect("10.0.0.7:12380").is_err() && other.connect("10.0.0.7:12379").is_err()
        );
        let refused = "health check for peer 91bc3c398fb3c146 could not connect: \
            dial tcp 10.0.0.7:12380: connect: connection refused\n";
        let members = member_list(&member.host, "http://127.0.0.1:12379");
        let report = explain(format!("{refused}{members}{}", manifest(&member)));
        report.only("loopback-only").first_cure().follow(&mut member);
        assert_eq!(other.get("10.0.0.7:12380", "/version").unwrap().status, 200);
        let members = member_list(&other, "http://10.0.0.7:12379");
        assert!(members.contains("http://10.0.0.7:12380, http://10.0.0.7:12379"), "{members}");
    });
}

#[test]
fn a_renumbered_member_keeps_its_scheme_and_ports() {
    lab::run(|lab| {
        let (mut member, _) = lone_member(lab, &["10.0.0.6/24"]);
        use_plain_ports(&mut member, "10.0.0.6");
        member.start_alone();
        let members = member_list(&member.host, "http://10.0.0.6:12379");
        member.stop();
        member.host.ip("address del 10.0.0.6/24 dev eth0");
        member.host.ip("address add 10.0.0.7/24 dev eth0");
        member.start();
        eventually("etcd cannot bind", || !member.is_running());

        let text = [member.log(), members, member.host.ip("address"), manifest(&member)].concat();
        explain(text).only("address-not-local").cure("changed for good").follow(&mut member);
        let members = member_list(&member.host, "http://10.0.0.7:12379");
        assert!(members.contains("http://10.0.0.7:12380, http://10.0.0.7:12379"), "{members}");
        doctor(&member, "").assert_clean();
    });
}

#[test]
fn flags_that_stop_etcd_are_cured_by_the_printed_flag() {
    let faults = [
        ("initial-cluster", "node1=https://10.0.0.1:2390", "peer-url-mismatch"),
        ("initial-cluster", "first=https://10.0.0.1:2380", "peer-url-mismatch"),
        ("initial-advertise-peer-urls", "https://localhost:2380", "peer-url-mismatch"),
        ("listen-peer-urls", "https://node1.test:2380", "address-not-local"),
        ("listen-peer-urls", "https://198.51.100.7:2380", "address-not-local"),
    ];
    lab::run(|lab| {
        for (at, (flag, value, id)) in faults.into_iter().enumerate() {
            let host = lab.bare_host(&format!("node{at}"));
            host.attach("eth0", &format!("lan{at}"), &["10.0.0.1/24"]);
            let mut member =
                Member::new(&host, "10.0.0.1", &lab::Ca::new("etcd-ca"), Version::V3_5);
            member.set("heartbeat-interval", "20").set("election-timeout", "100");
            member.set(flag, value.replace("node1=", &format!("node{at}="))).start();
            eventually("etcd gives up", || !member.is_running());
            let text = [manifest(&member), member.log(), host.ip("address")].concat();
            explain(text).only(id).first_cure().follow(&mut member);
            member.wait_healthy();
        }
    });
}

#[test]
fn a_joiner_is_given_the_stored_members() {
    lab::run(|lab| {
        let mut cluster = pair(lab, Version::V3_5);
        cluster.set_founders(..1)[0].start_alone();
        cluster.members[0]
            .etcdctl("member add node2 --learner --peer-urls=https://10.0.0.2:2380")
            .run();
        let joiner = &mut cluster.members[1];
        let with_a_stranger =
            "node1=https://10.0.0.1:2380,node2=https://10.0.0.2:2380,old=https://10.0.0.9:2380";
        joiner
            .set("initial-cluster", with_a_stranger)
            .set("initial-cluster-state", "existing")
            .start();
        eventually("the joiner gives up", || !joiner.is_running());
        explain(joiner.log()).get("peer-url-mismatch").first_cure().follow(joiner);
        eventually("the joiner is in", || {
            cluster.members[0].etcdctl("member list").run().contains("started, node2")
        });
    });
}

#[test]
fn a_clients_command_works_with_the_printed_flags() {
    lab::run(|lab| {
        let (mut member, _) = lone_member(lab, &["10.0.0.1/24"]);
        member.start_alone();
        let mut command =
            "etcdctl get key --dial-timeout=2s --command-timeout=2s --endpoints=https://10.0.0.1:2379".to_owned();
        for lacking in ["gave no CA", "gave no client certificate"] {
            // Under load, etcdctl can give up before it has heard why.
            let report = lab::eventually_some("etcdctl says why it fails", || {
                let failed = shell(&member.host).args(["-c", &command]).finish();
                assert!(!failed.success());
                let report =
                    explain(format!("{}$ {command}\n{}", manifest(&member), failed.stderr));
                report.faults().contains(&"untrusted-certificate").then_some(report)
            });
            let cure = report.only("untrusted-certificate").says(lacking).first_cure();
            command = format!("{command} {}", cure.settings().join(" "));
        }
        shell(&member.host).args(["-c", &command.replace("=2s", "=20s")]).run();

        let scraper = lab.host("scraper", &["10.0.0.2/24"]);
        assert!(scraper.connect("10.0.0.1:2381").is_err());
        let refused = "Get \"http://10.0.0.1:2381/metrics\": dial tcp 10.0.0.1:2381: connect: connection refused";
        explain(refused).only("loopback-only").first_cure().follow(&mut member);
        member.wait_healthy();
        assert_eq!(scraper.get("10.0.0.1:2381", "/metrics").unwrap().status, 200);
    });
}
