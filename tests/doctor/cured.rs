//! Faults built with real etcd. Both commands must name each, and the printed fix must end it.

use crate::support::*;
use lab::{CertSpec, Cluster, Member, Run, VIP, Version, eventually, tool};

#[test]
fn wrong_source_is_cured_by_the_printed_command() {
    for version in Version::BOTH {
        lab::run(|lab| {
            let mut cluster = Cluster::with_vip(lab, version);
            for member in &mut cluster.members {
                member.set("heartbeat-interval", "50").set("election-timeout", "500");
            }
            cluster.start_founders(1..);
            cluster.join(0).start();
            let [holder, peer, _] = &cluster.members[..] else { unreachable!() };
            eventually("the joiner gives up", || !holder.is_running());
            eventually("a peer logs why", || !peer.rejections().is_empty());

            let seen = doctor(holder, "");
            seen.only("wrong-source").is("error").says("192.168.8.0/22 dev eth0 src 192.168.9.153");
            assert!(seen.verdict(&peer.peer_url()).starts_with("refused"), "{seen:#?}");
            explain(holder.log()).only("wrong-source").says("rejected connection");
            let routes = holder.host.ip("route");
            let told = explain(format!(
                "{}\nand on the first node:\n{routes}",
                peer.rejections().join("\n")
            ));
            let finding = told
                .only("wrong-source")
                .says("k8s-master1 (192.168.9.150)")
                .says("192.168.8.0/22");
            assert!(!finding.fix.concat().contains("SNAT"));

            finding.apply(&holder.host, "Make it a /32");
            assert!(holder.host.ip("address").contains(&format!("{VIP}/32")));
            let before = cluster.rejections().len();
            cluster.members[0].start();
            cluster.members[0].wait_healthy();
            doctor(&cluster.members[0], "").assert_clean();
            assert_eq!(cluster.rejections().len(), before);
        });
    }
}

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
            explain(json + &manifest(first)).only("peer-url-mismatch").says(&command);
            doctor(joiner, "").only("peer-url-mismatch").says(&command);

            doctor(first, "")
                .get("peer-url-mismatch")
                .says(&command)
                .apply(&first.host, "store the right URL");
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

        let told = explain(refusal.stderr + &member.log() + &manifest(&member));
        told.only("endpoint-not-in-certificate")
            .apply(&member.host, "add 192.168.144.10 to the certificate");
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

        explain(dial(&member, &client, endpoint).stderr + &member.log())
            .only("loopback-only")
            .says("openssl");
        let seen = doctor(&member, &format!("--endpoint {endpoint}"));
        let finding = seen.only("loopback-only");
        for flag in ["listen-client-urls", "advertise-client-urls"] {
            member.set(flag, finding.flag(flag));
        }
        member.start_alone();
        explain(dial(&member, &client, endpoint).stderr).only("loopback-only").says("x509");
        doctor(&member, "").only("loopback-only");

        finding.apply(&member.host, "The certificate needs");
        member.etcdctl_from(&client, endpoint, "get key").run();
        doctor(&member, "").assert_clean();
    });
}

#[test]
fn a_peer_certificate_without_client_auth_is_cured_by_the_printed_commands() {
    lab::run(|lab| {
        let mut cluster = pair(lab, Version::V3_5);
        let ca = NodeCa::install(&cluster.members);
        ca.issue(&cluster.members[0], "peer", CertSpec::node("node1", "10.0.0.1").server_only());
        cluster.members.iter_mut().for_each(start_serving);
        let [faulty, peer] = &cluster.members[..] else { unreachable!() };
        eventually("the peer logs why", || peer.log().contains("incompatible key usage"));

        doctor(faulty, "")
            .only("missing-key-usage")
            .is("error")
            .says("pki/peer.crt lacks the key usage clientAuth");
        let told = explain(peer.rejections().join("\n") + "\n" + &manifest(faulty));
        told.only("missing-key-usage").says("10.0.0.1").apply(&faulty.host, "Reissue it");
        cluster.members.iter().for_each(Member::wait_healthy);
        doctor(faulty, "").assert_clean();
    });
}

#[test]
fn a_server_certificate_without_client_auth_is_cured_by_the_printed_commands() {
    lab::run(|lab| {
        let (mut member, _) = lone_member(lab, &["10.0.0.1/24"]);
        let ca = NodeCa::install(std::slice::from_ref(&member));
        ca.issue(&member, "server", CertSpec::node("node1", "10.0.0.1").server_only());
        member.set("enable-grpc-gateway", "false");
        doctor(&member, "").assert_clean();
        member.unset("enable-grpc-gateway").start_alone();
        eventually("the gateway is refused", || member.log().contains("incompatible key usage"));

        explain(member.log()).get("missing-key-usage").says("gateway").says("pki/server.crt");
        doctor(&member, "")
            .only("missing-key-usage")
            .says("gateway")
            .apply(&member.host, "Reissue it");
        member.stop();
        let before = member.rejections().len();
        member.start_alone();
        doctor(&member, "").assert_clean();
        assert_eq!(member.rejections().len(), before);
    });
}
