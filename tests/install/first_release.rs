//! A node that commit ae6590a installed. See fixtures/first-release.

use std::path::{Path, PathBuf};

use crate::node::{ADDRESS, CONFIG, KUBEADM_PKI, MANIFESTS, Node, UNCHANGED, repository};
use lab::kubeadm::{libraries, pack_image, wait};
use lab::{Run, VIP, eventually, tool};

const OLD_COPY: &str = "/etc/sourcepin/etcd/etcd.yaml";
const OLD_IMAGE: &str = "localhost/sourcepin:0.1.0";
const MANIFEST: &str = "/etc/kubernetes/manifests/sourcepin.yaml";
/// Each fixture, and where the first release wrote it.
const FILES: [(&str, &str); 3] = [
    ("config.yaml", CONFIG),
    ("installed.json", "/etc/sourcepin/.installed.json"),
    ("sourcepin.yaml", MANIFEST),
];

/// The old program is not kept in the repository, so here the old manifest runs today's.
#[test]
fn its_files_are_uninstalled_and_upgraded_cleanly() {
    lab::run(|lab| {
        let node = Node::new(lab);
        let image = image_of(&lab::release::binary(), &["--user=65532".to_owned()]);
        uninstall_and_upgrade(&node, || {
            FILES.iter().for_each(|(name, path)| node.write(path, fixture(name)));
            node.write(OLD_COPY, node.read(&format!("{MANIFESTS}/etcd.yaml")));
            node.shell(&format!(
                "chmod 644 {CONFIG}; chgrp 65532 {OLD_COPY}; chmod 640 {OLD_COPY}"
            ));
            let host = &node.master.host;
            let routing = host.write("routing.batch", fixture("routing.batch"));
            host.tool("ip").arg("-batch").arg(routing).run();
            node.master.ctr("images import").arg(&image).run();
        });
    });
}

#[test]
#[ignore = "needs that release's program: make test-upgrade FIRST_RELEASE=PATH"]
fn what_its_own_program_installs_is_uninstalled_and_upgraded_cleanly() {
    lab::run(|lab| {
        let program = std::env::var("LAB_FIRST_RELEASE").unwrap_or_default();
        assert!(Path::new(&program).is_file(), "run `make test-upgrade FIRST_RELEASE=PATH`");
        let copy = lab.path("sourcepin");
        std::fs::copy(program, &copy).unwrap();
        let node = Node::new(lab);
        let image = image_of(&copy, &libraries(&copy));
        uninstall_and_upgrade(&node, || {
            let arguments = format!("install --no-wait --vip {VIP} --image-archive");
            node.program(copy.to_str().unwrap(), &arguments).arg(&image).run();
            for (name, path) in FILES {
                assert_eq!(node.read(path), fixture(name), "the fixture is not what it writes");
            }
        });
    });
}

fn uninstall_and_upgrade(node: &Node, install_first_release: impl Fn()) {
    node.set_up_kubeadm(MANIFESTS);
    node.shell(&format!("chmod 644 {KUBEADM_PKI}/*.crt"));
    node.wait_containerd();
    let clean = node.state();
    let assert_uninstalls = || {
        node.sourcepin("uninstall").run();
        assert_eq!((node.state(), node.peer_source()), (clean.clone(), VIP.to_owned()));
        assert_eq!(own_images(node), "");
    };

    install_first_release();
    assert_eq!(node.peer_source(), ADDRESS);
    assert_uninstalls();

    install_first_release();
    node.start_kubelet(MANIFESTS);
    wait("the old pod is ready", || node.status()["ready"] == true);
    doctor_sees_what_the_old_installation_lacks(node);
    a_failed_upgrade_puts_the_old_image_back(node);
    upgrade(node);
    assert_uninstalls();
}

fn doctor_sees_what_the_old_installation_lacks(node: &Node) {
    let etcd = format!("{MANIFESTS}/etcd.yaml");
    let manifest = node.read(&etcd);
    node.write(&etcd, format!("{manifest}\n"));
    node.shell(&format!("chmod 600 {KUBEADM_PKI}/server.crt"));
    node.assert_incomplete(&[
        "nothing pins at boot",
        &format!("the pod's copy of {etcd} is out of date"),
        &format!("the pod's user cannot read {KUBEADM_PKI}/server.crt"),
        "nothing refreshes",
    ]);
    node.write(&etcd, manifest);
    node.shell(&format!("chmod 644 {KUBEADM_PKI}/server.crt"));
}

/// The broken image has the old one's name, so loading it takes that name away.
fn a_failed_upgrade_puts_the_old_image_back(node: &Node) {
    let before = (node.read(MANIFEST), own_images(node));
    let broken = pack_image(OLD_IMAGE, &[format!("/sourcepin={}", tool("busybox").display())]);
    let arguments = format!("install --timeout 1s --image {OLD_IMAGE} --image-archive");
    let finished = node.sourcepin(&arguments).arg(broken).finish();
    assert!(finished.stderr.contains("the node is as it was"), "{finished:#?}");
    assert_eq!((node.read(MANIFEST), own_images(node)), before);
    wait("the old pod is ready", || node.status()["ready"] == true);
}

fn upgrade(node: &Node) {
    let old_run = node.status()["run"].clone();
    let mut upgrade = node.install_pod("").background("the upgrade");
    wait("the upgrade ends", || {
        assert_eq!(node.peer_source(), ADDRESS, "the pin had a gap");
        !upgrade.is_running()
    });
    assert!(upgrade.wait_exit().success() && !upgrade.stdout().contains("edited"));
    assert_ne!(node.status()["run"], old_run);
    assert_eq!(node.read(CONFIG), fixture("config.yaml"));
    assert_eq!(node.read(MANIFEST), repository("packaging/sourcepin.yaml"));
    assert!(!node.has(OLD_COPY) && node.expiry(&format!("{KUBEADM_PKI}/peer.crt")).is_some());
    assert!(!own_images(node).contains(":replaced"));
    eventually("the old rule is replaced", || {
        !node.master.host.ip("-details rule").contains("proto 238")
    });
    node.assert_incomplete(&[]);
    assert!(node.install_pod("").run().ends_with(UNCHANGED));
}

fn fixture(name: &str) -> String {
    repository(&format!("tests/install/fixtures/first-release/{name}"))
}

/// An archive with the first release's image name. `more` are further arguments for the packer.
fn image_of(program: &Path, more: &[String]) -> PathBuf {
    let own = ["--net-admin".to_owned(), format!("/sourcepin={}", program.display())];
    pack_image(OLD_IMAGE, &[&own, more].concat())
}

/// The name and digest of each sourcepin image.
fn own_images(node: &Node) -> String {
    node.shell("ctr --namespace=k8s.io images list | awk '/sourcepin/ { print $1, $3 }'")
}
