//! A node that commit ae6590a installed. See fixtures/first-release.

use crate::node::{ADDRESS, CONFIG, KUBEADM_PKI, Node, UNCHANGED, repository};
use lab::{Run, VIP, eventually};

const MANIFESTS: &str = "/etc/kubernetes/manifests";
const OLD_COPY: &str = "/etc/sourcepin/etcd/etcd.yaml";

fn fixture(name: &str) -> String {
    repository(&format!("tests/install/fixtures/first-release/{name}"))
}

pub fn install_as_first_release(node: &Node) {
    node.write(CONFIG, fixture("config.yaml"));
    node.write("/etc/sourcepin/.installed.json", fixture("installed.json"));
    node.write(&format!("{MANIFESTS}/sourcepin.yaml"), fixture("sourcepin.yaml"));
    node.write(OLD_COPY, node.read(&format!("{MANIFESTS}/etcd.yaml")));
    node.shell(&format!(
        "chmod 644 {CONFIG} {KUBEADM_PKI}/*.crt; chgrp 65532 {OLD_COPY}; chmod 640 {OLD_COPY}"
    ));
    let host = &node.master.host;
    host.tool("ip").arg("-batch").arg(host.write("routing.batch", fixture("routing.batch"))).run();
    assert_eq!(node.peer_source(), ADDRESS);
}

#[test]
fn it_uninstalls_cleanly_and_so_it_does_after_an_upgrade() {
    lab::run(|lab| {
        let node = Node::new(lab);
        node.set_up_kubeadm(MANIFESTS);
        node.shell(&format!("chmod 644 {KUBEADM_PKI}/*.crt"));
        node.wait_containerd();
        let clean = node.state();

        install_as_first_release(&node);
        node.sourcepin("uninstall").run();
        assert_eq!((node.state(), node.peer_source()), (clean.clone(), VIP.to_owned()));

        // The old program is not kept in the repository, so the old manifest runs today's.
        install_as_first_release(&node);
        let old_image = lab::kubeadm::pack_image(
            "localhost/sourcepin:0.1.0",
            &["--net-admin".to_owned(), format!("/sourcepin={}", lab::release::binary().display())],
        );
        node.master.ctr("images import").arg(old_image).run();
        node.start_kubelet(MANIFESTS);
        eventually("the old pod is ready", || node.status()["ready"] == true);
        let old_run = node.status()["run"].clone();

        let mut upgrade = node.install_pod("").background("the upgrade");
        lab::kubeadm::wait("the upgrade ends", || {
            assert_eq!(node.peer_source(), ADDRESS, "the pin had a gap");
            !upgrade.is_running()
        });
        assert!(upgrade.wait_exit().success() && !upgrade.stdout().contains("edited"));
        assert_ne!(node.status()["run"], old_run);
        assert_eq!(node.read(CONFIG), fixture("config.yaml"));
        assert_eq!(
            node.read(&format!("{MANIFESTS}/sourcepin.yaml")),
            repository("packaging/sourcepin.yaml")
        );
        assert!(!node.has(OLD_COPY) && node.expiry(&format!("{KUBEADM_PKI}/peer.crt")).is_some());
        assert_eq!(node.systemctl("is-enabled sourcepin-boot.service"), "enabled\n");
        assert!(!node.master.host.ip("-details rule").contains("proto 238"));
        assert!(node.install_pod("").run().ends_with(UNCHANGED));

        node.sourcepin("uninstall").run();
        assert_eq!(node.state(), clean);
        assert!(!node.master.ctr("images list --quiet").run().contains("localhost/sourcepin"));
    });
}
