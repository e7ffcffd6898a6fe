//! Each way in which protection wears off: `doctor` and the process report it, and the fix cures it.

use crate::node::{ADDRESS, KUBEADM_PKI, MANIFESTS, Node};
use crate::service::set_up_k3s;
use lab::kubeadm::wait;
use lab::{Run, eventually};

#[test]
fn a_pod_whose_protection_has_worn_off_is_reported_and_mended() {
    lab::run(|lab| {
        let node = Node::new(lab);
        node.set_up_kubeadm(MANIFESTS);
        node.start_kubelet(MANIFESTS);
        node.assert_incomplete(&[]);
        node.install_pod("").run();
        node.assert_incomplete(&[]);
        wait_for_metric(&node, &[]);

        a_stale_copy_and_disabled_units(&node);
        a_damaged_certificate(&node);
        a_reset_and_a_second_join(&node);
    });
}

fn a_stale_copy_and_disabled_units(node: &Node) {
    let peer = format!("{KUBEADM_PKI}/peer.crt");
    node.systemctl("disable --now sourcepin-refresh.path sourcepin-refresh.timer sourcepin-boot");
    node.systemctl("stop sourcepin-refresh.service");
    node.issue(&peer, 700);
    let stale = format!("the pod's copy of {peer} is out of date");
    node.assert_incomplete(&["nothing pins at boot", &stale, "nothing refreshes"]);

    node.sourcepin("refresh").run();
    node.assert_incomplete(&["nothing pins at boot", "nothing refreshes"]);
    // The pod cannot see the originals, so it goes by the age of the host's last report.
    node.shell("touch --date='16 minutes ago' /var/lib/sourcepin/host/report.json");
    wait_for_metric(node, &["no_boot_unit", "no_refresh", "stale_copy"]);

    node.sourcepin("install").run();
    node.assert_incomplete(&[]);
}

fn a_damaged_certificate(node: &Node) {
    let server = format!("{KUBEADM_PKI}/server.crt");
    let whole = node.read(&server);
    node.write(&server, &whole[..whole.len() / 2]);
    wait_for_metric(node, &["unreadable_certificate"]);
    node.assert_incomplete(&[&server]);
    node.write(&server, whole);
    wait_for_metric(node, &[]);
}

/// `kubeadm reset` empties these two folders, and leaves the route.
fn a_reset_and_a_second_join(node: &Node) {
    node.shell(&format!("rm -r {MANIFESTS}/* /etc/kubernetes/pki/*"));
    wait("the pod stops", || node.shell("pidof /sourcepin || true").trim().is_empty());
    node.sourcepin("refresh").run();
    assert_eq!(node.peer_source(), ADDRESS);
    let finding = node.assert_incomplete(&["no sourcepin is running"]);
    assert!(finding.to_string().contains("as after `kubeadm reset`"), "{finding:#}");

    node.sourcepin("install --no-wait").run();
    node.set_up_kubeadm(MANIFESTS);
    wait("the pod has the new certificate", || {
        node.expiry(&format!("{KUBEADM_PKI}/peer.crt")).is_some()
    });
    node.sourcepin("refresh").run();
    node.assert_incomplete(&[]);
}

#[test]
fn a_service_that_is_stopped_or_disabled_is_reported_and_mended() {
    lab::run(|lab| {
        let node = Node::new(lab);
        set_up_k3s(&node);
        node.sourcepin("pin").run();
        node.assert_incomplete(&["no sourcepin is running", "nothing pins at boot"]);
        node.sourcepin("install").run();
        node.assert_incomplete(&[]);

        for (harm, report) in [
            ("stop sourcepin", "no sourcepin is running"),
            ("disable sourcepin", "it will not run after a reboot"),
        ] {
            node.systemctl(harm);
            node.assert_incomplete(&[report]);
            node.sourcepin("install").run();
            node.assert_incomplete(&[]);
        }

        // The service pulls the boot unit in, which is enough.
        node.systemctl("disable sourcepin-boot");
        node.assert_incomplete(&[]);
        node.shell("ln -sf /dev/null /etc/systemd/system/sourcepin-boot.service");
        node.assert_incomplete(&["nothing pins at boot"]);
        node.systemctl("restart sourcepin");
        wait_for_metric(&node, &["no_boot_unit"]);
        node.sourcepin("install").run();
        node.assert_incomplete(&[]);
    });
}

/// Waits until the metric is 1 for these reasons alone, given in alphabetical order.
#[track_caller]
fn wait_for_metric(node: &Node, reasons: &[&str]) {
    eventually(&format!("the metric shows {reasons:?}"), || {
        let Ok(metrics) = node.master.host.get("127.0.0.1:2391", "/metrics") else { return false };
        let series = (metrics.body.lines())
            .filter_map(|line| line.strip_prefix("sourcepin_protection_incomplete{reason=\""));
        let mut raised: Vec<_> = series.filter_map(|rest| rest.strip_suffix("\"} 1")).collect();
        raised.sort_unstable();
        raised == reasons
    });
}
