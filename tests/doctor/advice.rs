//! A printed fix does no harm and suits its case, and a verdict claims no more than was seen.

use std::fs;

use crate::support::*;
use crate::text::refusal;
use lab::{CertSpec, Run, Version, binary};

#[test]
fn a_reissue_replaces_the_certificate_or_changes_nothing() {
    lab::run(|lab| {
        let (member, _) = lone_member(lab, &["10.0.0.1/24"]);
        let ca = NodeCa::install(std::slice::from_ref(&member));
        ca.issue(&member, "peer", CertSpec::node("node2", "10.0.0.2"));
        let (key, aside) = (member.host.path("pki/ca.key"), member.host.path("ca.key"));
        let files = || member.host.command("ls").arg("-A").arg(member.host.path("pki")).run();
        fs::rename(&key, &aside).unwrap();
        let before = (files(), fs::read(&member.peer.cert).unwrap());
        let report = doctor(&member, "");
        let fix = report.only("foreign-certificate").says("needs the CA key").fix.join("\n");
        assert!(!member.host.command("sh").args(["-c", &fix]).finish().success());
        assert_eq!((files(), fs::read(&member.peer.cert).unwrap()), before);

        fs::rename(&aside, &key).unwrap();
        let before = files();
        doctor(&member, "").only("foreign-certificate").apply(&member.host, "sign it again");
        doctor(&member, "").assert_clean();
        assert_eq!(files().replace("peer.crt~\n", ""), before);
    });
}

#[test]
fn a_named_file_that_does_not_exist_is_an_error() {
    lab::run(|lab| {
        let (member, _) = lone_member(lab, &["10.0.0.1/24"]);
        let aside = member.host.path("aside");
        for (file, id) in [
            (&member.peer.cert, "untrusted-certificate"),
            (&member.server.key, "key-mismatch"),
            (&member.ca, "untrusted-certificate"),
        ] {
            fs::rename(file, &aside).unwrap();
            let words = format!("{} does not exist", file.display());
            doctor(&member, "").only(id).is("error").says(&words);
            doctor_with_config(&member, "").only(id);
            fs::rename(&aside, file).unwrap();
        }
        let mut down = on_node(&member.host, binary());
        let printed = down.args(["doctor", "--etcd"]).arg(member.manifest()).run();
        assert!(printed.ends_with("0 errors, 0 warnings, 1 info.\n"), "{printed}");
    });
}

#[test]
fn the_table_shows_a_served_certificate_that_has_expired() {
    lab::run(|lab| {
        let (mut member, ca) = lone_member(lab, &["10.0.0.1/24"]);
        member.start_alone();
        let spec = CertSpec::node("node1", "10.0.0.1").valid_days(-9, -1);
        ca.issue(member.host.path("pki/server"), spec);
        let report = doctor(&member, "");
        report.only("certificate-expired");
        let verdict = report.verdict("https://10.0.0.1:2379");
        assert!(verdict.ends_with("its certificate has expired"), "{verdict}");
    });
}

#[test]
fn an_etcd_that_waits_on_dns_is_not_called_unreachable() {
    lab::run(|lab| {
        let mut cluster = pair(lab, Version::V3_5);
        let bind = || std::net::UdpSocket::bind("127.0.0.1:53").unwrap();
        let _dead_dns: Vec<_> = cluster.members.iter().map(|it| it.host.enter(bind)).collect();
        cluster.start();
        let member = &cluster.members[0];
        let copied = CertSpec::new("node2", &["node2.etcd.test", "10.0.0.2"]);
        cluster.ca.issue(member.host.path("pki/peer"), copied);
        doctor(member, "").only("foreign-certificate").says("held up by a DNS look-up");
    });
}

#[test]
fn a_primary_vip_is_not_deleted_from_under_the_nodes_address() {
    lab::run(|lab| {
        let mut cluster = pair(lab, Version::V3_5);
        let host = cluster.members[0].host.clone();
        for change in ["del 10.0.0.1/16", "add 10.0.0.9/16", "add 10.0.0.1/16"] {
            host.ip(&format!("address {change} dev eth0"));
        }
        cluster.members.iter_mut().for_each(start_serving);
        let report = doctor(&cluster.members[0], "--vip 10.0.0.9/16");
        let finding = report.only("wrong-source");
        assert!(!finding.fix.concat().contains("address del"), "{finding:#?}");
        finding.apply(&host, "the right source");
        let report = doctor(&cluster.members[0], "");
        report.assert_clean();
        assert!(!report.verdict("https://10.0.0.1:2380").contains("refused"), "{report:#?}");
    });
}

#[test]
fn fatal_lines_that_are_not_understood_are_shown() {
    for line in [
        r#"{"level":"fatal","msg":"discovery failed","error":"listen tcp 10.0.0.5:2380: bind: address already in use"}"#,
        "2021-03-01 10:00:00.1 C | etcdmain: bind: address already in use",
        "error execution phase check-etcd: bind: address already in use",
    ] {
        let printed = run_explain(&[], line.as_bytes()).stdout;
        assert!(
            printed.contains("already in use") && !printed.contains("fault found"),
            "{printed}"
        );
    }
}

fn client_error(error: &str) -> String {
    format!(
        "grpc: addrConn.createTransport failed to connect to {{https://etcd1.test:2379 <nil> 0 <nil>}}. \
         Err :connection error: desc = \"transport: authentication handshake failed: x509: {error}\"\n"
    )
}

#[test]
fn the_likeliest_cure_comes_first() {
    let report = explain(client_error("certificate signed by unknown authority"));
    assert!(report.only("untrusted-certificate").fix[1].starts_with("--cacert="), "{report:#?}");
    let early = "certificate has expired or is not yet valid: current time 2020-01-01T00:03:00Z is before 2024-06-10T03:00:00Z";
    let report = explain(client_error(early));
    let fix = &report.only("certificate-expired").fix;
    assert!(fix[0].contains("clock") && fix[2].starts_with("# Only if"), "{fix:#?}");
}

#[test]
fn a_common_name_is_no_san() {
    explain(client_error("certificate relies on legacy Common Name field, use SANs instead"))
        .only("endpoint-not-in-certificate")
        .says("DNS:etcd1.test");
}

#[test]
fn a_certificate_that_is_dialled_with_and_served_at_one_address_is_foreign() {
    let served = "health check for peer 91bc3c398fb3c146 could not connect: \
        x509: certificate is valid for 192.168.9.150, 127.0.0.1, ::1, not 192.168.9.151";
    explain(refusal("192.168.9.151") + served).only("foreign-certificate").says("On 192.168.9.151");
}

#[test]
fn several_causes_are_told_in_the_sources_family() {
    let report = explain(refusal("fd00::100").replace("192.168.9.150", "fd00::11"));
    let finding = report.only("wrong-source").says("preferred_lft 0").says("ip -6 route");
    assert!(!finding.fix.concat().contains("/32") && !finding.fix.concat().contains("Renew"));
}

#[test]
fn a_member_update_says_where_and_with_what() {
    explain("etcdmain: listen tcp 10.0.0.5:2380: bind: cannot assign requested address")
        .only("address-not-local")
        .says("on a working member")
        .says("ETCDCTL_ENDPOINTS=")
        .says("ETCDCTL_CACERT=");
}

#[test]
fn a_copied_pair_is_replaced_by_the_members_own() {
    lab::run(|lab| {
        let mut cluster = pair(lab, Version::V3_5);
        cluster.set_founders(..);
        NodeCa::install(&cluster.members);
        let [copier, owner] = &cluster.members[..] else { unreachable!() };
        fs::copy(&owner.peer.cert, &copier.peer.cert).unwrap();
        fs::copy(&owner.peer.key, &copier.peer.key).unwrap();
        doctor(copier, "").get("foreign-certificate").apply(&copier.host, "of its own");
        assert_ne!(fs::read(&copier.peer.key).unwrap(), fs::read(&owner.peer.key).unwrap());
        let mut show = copier.host.command("openssl");
        let shown = show.args(["x509", "-noout", "-text", "-in"]).arg(&copier.peer.cert).run();
        assert!(shown.contains("DNS:node1") && !shown.contains("node2"), "{shown}");
        cluster.start();
        doctor(&cluster.members[0], "").assert_clean();
    });
}

#[test]
fn a_reissue_keeps_a_key_that_is_in_the_certificates_file() {
    lab::run(|lab| {
        let (mut member, _) = lone_member(lab, &["10.0.0.1/24"]);
        let ca = NodeCa::install(std::slice::from_ref(&member));
        ca.issue(&member, "peer", CertSpec::node("node1", "10.0.0.2"));
        let both = [&member.peer.cert, &member.peer.key].map(|it| fs::read(it).unwrap()).concat();
        let both = member.host.write("pki/both.pem", both).display().to_string();
        member.set("peer-cert-file", &both).set("peer-key-file", &both);
        doctor(&member, "").only("foreign-certificate").apply(&member.host, "sign it again");
        member.start_alone();
        doctor(&member, "").assert_clean();
    });
}

#[test]
fn a_member_that_waits_for_a_quorum_is_an_effect_and_not_a_cause() {
    lab::run(|lab| {
        let mut cluster = pair(lab, Version::V3_5);
        let expired = CertSpec::node("node1", "10.0.0.1").valid_days(-9, -1);
        cluster.ca.issue(cluster.members[0].host.path("pki/peer"), expired);
        cluster.members.iter_mut().for_each(start_serving);
        let report = doctor(&cluster.members[0], "");
        report.only("certificate-expired");
        report.get("peer-unreachable").is("info").says("waits for a quorum");
    });
}

#[test]
fn a_log_names_the_file_that_etcd_cannot_open() {
    let fatal = |file: &str| {
        format!(
            r#"{{"level":"fatal","caller":"etcdmain/etcd.go:204","msg":"discovery failed","error":"open {file}: no such file or directory"}}"#
        )
    };
    for (file, id, cure) in [
        ("peer.key", "key-mismatch", "kubeadm certs renew etcd-peer"),
        ("server.crt", "untrusted-certificate", "kubeadm init phase certs etcd-server"),
        ("ca.crt", "untrusted-certificate", "Do not make a new CA"),
    ] {
        explain(fatal(&format!("/etc/kubernetes/pki/etcd/{file}"))).only(id).says(cure);
    }
    explain(fatal("/var/lib/etcd/member/snap/db")).assert_clean();
    explain("kubelet: open /etc/kubernetes/pki/ca.crt: no such file or directory").assert_clean();
}

#[test]
fn a_peers_alert_is_about_the_certificate_of_whoever_logs_it() {
    explain("health check for peer 91bc3c398fb3c146 could not connect: remote error: tls: expired certificate")
        .only("certificate-expired")
        .says("The logging member's own peer certificate has expired")
        .says("kubeadm certs renew etcd-peer");
}
