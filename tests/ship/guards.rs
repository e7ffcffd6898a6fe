//! What `install` and `uninstall` refuse. A refusal changes nothing.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::kubeadm::{ETCD_MANIFEST, Masters, PKI};
use crate::node::{ADMIN, CONFIG, MANIFEST, Node};
use crate::release::{assert_fails, repository, text};
use lab::{ADDRESSES, Lab, Run, VIP, eventually};

/// kubeadm's files, with no kubelet to act on them.
fn idle_master(lab: &Lab) -> Masters {
    let masters = Masters::bare(lab);
    masters.write_certificates();
    masters.write_etcd_manifest(None, None);
    masters
}

#[track_caller]
fn assert_refused(node: &Node, command: Command, why: &str) {
    let before = node.state();
    assert_fails(command, why);
    assert_eq!(node.state(), before);
}

fn chmod(path: &str, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn install_checks_everything_before_it_changes_anything() {
    lab::run(|lab| {
        let masters = idle_master(lab);
        let node = &masters.node;
        let refused =
            |arguments: &str, why: &str| assert_refused(node, node.install(arguments), why);

        refused("--source 192.168.9.9", "192.168.9.9");
        refused(&format!("--source {VIP}"), &format!("etcd would reject {VIP}"));
        refused("--image localhost/other:1", "not localhost/other:1");
        refused("--manifests /etc/kubernetes/absent", "staticPodPath");
        assert_refused(node, node.sourcepin("install"), "is not loaded");
        assert_refused(node, node.sourcepin("install --image-archive /etc/hosts"), "no OCI image");

        let squatter = node.host.listen(ADMIN);
        refused("", &format!("{ADMIN} is in use"));
        drop(squatter);

        let stray =
            lab::write(format!("{MANIFEST}.bak"), text(repository("packaging/sourcepin.yaml")));
        refused("", "sourcepin.yaml.bak");
        assert_refused(node, node.sourcepin("uninstall"), "sourcepin.yaml.bak");
        fs::remove_file(stray).unwrap();

        // The pod mounts this folder as it is.
        let key = lab::write("/etc/sourcepin/pki/ca.key", text(format!("{PKI}/ca.key")));
        refused("", "the CA's key");
        fs::remove_file(key).unwrap();
        fs::remove_dir_all("/etc/sourcepin").unwrap();

        let peer = text(format!("{PKI}/peer.crt"));
        lab::write(format!("{PKI}/peer.crt"), &peer[..peer.len() / 2]);
        refused("", "peer.crt");
        lab::write(format!("{PKI}/peer.crt"), peer);

        let before = node.state();
        let plan = node.install("--dry-run").run();
        assert!(
            plan.contains(ADDRESSES[0]) && plan.contains(&format!("would write {MANIFEST}")),
            "{plan}"
        );
        assert_eq!(node.state(), before);

        lab::write(CONFIG, "version: 1\nsource: 192.168.9.150\noutbound:\n");
        refused("", "needs `admin`");
        refused("--mode tunnel", "disagrees with --mode tunnel");
        chmod(CONFIG, 0o600);
        refused("", &format!("cannot read {CONFIG}"));
        lab::write(CONFIG, "version: 1\noutbond:\n");
        assert_eq!(node.install("").finish().code, Some(2));
    });
}

#[test]
fn a_failed_write_is_rolled_back_and_an_edited_manifest_is_saved() {
    lab::run(|lab| {
        let masters = idle_master(lab);
        let node = &masters.node;
        let folder = "/etc/kubernetes/manifests";
        Command::new("mount").args(["--bind", "-o", "ro", folder, folder]).run();
        assert_refused(node, node.install(""), "Read-only file system");
        Command::new("umount").arg(folder).run();

        node.install("--no-wait").run();
        let edited = text(MANIFEST).replace("25m", "50m");
        lab::write(MANIFEST, &edited);
        node.install("--no-wait").run();
        assert_eq!(text("/etc/sourcepin/manifest.edited.yaml"), edited);

        let before = node.state();
        assert!(
            node.sourcepin("uninstall --dry-run")
                .run()
                .contains(&format!("would remove {MANIFEST}"))
        );
        assert_eq!(node.state(), before);
    });
}

#[test]
fn a_rollback_leaves_no_folder_that_a_late_container_has_mounted() {
    lab::run(|lab| {
        let masters = idle_master(lab);
        let node = &masters.node;
        let before = node.state();
        // What a kubelet shows while it is slow to start the pod.
        let pod = "/var/lib/kubelet/pods/0a";
        for folder in [pod, "/var/log/pods/kube-system_sourcepin-k8s-master1_0a"] {
            fs::create_dir_all(folder).unwrap();
        }
        let mut install = node.install("--timeout 1s").background("the install");
        install.wait_output("rolling back");
        eventually("the manifest goes", || !Path::new(MANIFEST).exists());
        // Longer than the wait for a pod of which kubelet shows nothing.
        std::thread::sleep(Duration::from_secs(4));
        // containerd makes a mount's source if it is missing.
        fs::create_dir_all("/var/lib/sourcepin/copies/etc/kubernetes").unwrap();
        fs::remove_dir(pod).unwrap();
        assert_eq!(install.wait_exit().code(), Some(1));
        assert_eq!(node.state(), before);
    });
}

#[test]
fn uninstall_refuses_while_etcd_is_behind_a_peers_listener() {
    lab::run(|lab| {
        let masters = idle_master(lab);
        let node = &masters.node;
        let usual = text(ETCD_MANIFEST);
        let listen = "--listen-peer-urls=https://";
        let moved = usual
            .replace(&format!("{listen}192.168.9.150:2380"), &format!("{listen}127.0.0.1:12380"));
        lab::write(ETCD_MANIFEST, moved);
        let config = format!(
            "version: 1\netcd: {{settings: {ETCD_MANIFEST}}}\nadmin:\nlisteners:\n\
             - {{name: peers, listen: '192.168.9.150:2380', upstream: '127.0.0.1:12380', peers: {{}}}}\n"
        );
        lab::write(CONFIG, &config);
        assert_refused(node, node.install("--no-wait"), &format!("chgrp 65532 {PKI}/peer.key"));
        Command::new("chgrp").args(["65532", &format!("{PKI}/peer.key")]).run();
        chmod(&format!("{PKI}/peer.key"), 0o640);
        node.install("--no-wait").run();
        let copy = format!("/var/lib/sourcepin/copies{PKI}");
        assert_eq!(text(format!("{copy}/peer.key")), text(format!("{PKI}/peer.key")));
        assert!(!Path::new(&format!("{copy}/ca.key")).exists());

        assert_refused(node, node.sourcepin("uninstall"), "`peers` listener");
        lab::write(CONFIG, config + "broken");
        assert_refused(node, node.sourcepin("uninstall"), "`peers` listener");
        node.sourcepin("uninstall --force --dry-run").run();

        lab::write(ETCD_MANIFEST, usual);
        node.sourcepin("uninstall").run();
        assert!(!Path::new(MANIFEST).exists());
        assert!(Path::new(CONFIG).exists(), "the operator's own config is gone");
    });
}
