//! `--admin`, and `--listen` with the lines that it prints for haproxy.

use crate::node::{ADDRESS, CONFIG, Node, UNCHANGED, assert_refused};
use lab::{ADDRESSES, Member, Run, Version, haproxy};

#[test]
fn the_printed_lines_make_haproxy_serve_etcd_through_the_listener() {
    lab::run(|lab| {
        let node = Node::new(lab);
        let mut member = Member::new(&node.master.host, ADDRESS, &node.ca, Version::V3_5);
        member.start_alone();
        // Another machine, which is also the client.
        let balancer = lab.host("balancer", &["192.168.9.10/16"]);
        let second =
            format!("k8s-master1={},absent=https://{}:2380", member.peer_url(), ADDRESSES[1]);
        member.set("initial-cluster", second).set("data-dir", "/absent");
        node.write(
            "/etc/kubernetes/manifests/etcd.yaml",
            std::fs::read(member.manifest()).unwrap(),
        );

        node.sourcepin("install --systemd").run();
        assert!(balancer.get(&format!("{ADDRESS}:2391"), "/metrics").is_err());
        node.sourcepin("install --admin 0.0.0.0:2392").run();
        assert_eq!(balancer.get(&format!("{ADDRESS}:2392"), "/metrics").unwrap().status, 200);

        assert_eq!(node.sourcepin("install --listen 0.0.0.0:12379").finish().code, Some(2));
        let listen = |at: &str| {
            node.sourcepin(&format!("install --listen {at} --allow-from 192.168.9.10,127.0.0.1"))
        };
        assert_refused(&node, listen(&format!("{ADDRESS}:2379")), "etcd is set to listen on");
        assert_refused(
            &node,
            node.sourcepin(&format!("install --admin {ADDRESS}:2391")),
            "0.0.0.0:2391",
        );
        let squatter = node.master.host.listen("0.0.0.0:12379");
        assert_refused(&node, listen("0.0.0.0:12379"), "0.0.0.0:12379 is in use");
        drop(squatter);

        for (port, more) in [(22379, &[][..]), (22378, &["--proxy-protocol-from", "192.168.9.10"])]
        {
            let said = listen("0.0.0.0:12379").args(more).run();
            let backend = &said[said.find("backend etcd").unwrap()..];
            let frontend =
                format!("frontend clients\n bind 127.0.0.1:{port}\n default_backend etcd\n");
            let proxy = haproxy(&balancer, port, &(frontend + backend));
            proxy.wait_output("etcd/etcd1 succeeded, reason: Layer7 check passed");
            proxy.wait_output("etcd/etcd2 is DOWN");
            member
                .etcdctl_from(&balancer, &format!("https://127.0.0.1:{port}"), "put key value")
                .run();
            if !more.is_empty() {
                member.stop();
                proxy.wait_output("etcd/etcd1 is DOWN");
            }
        }
        assert!(node.sourcepin("install").run().ends_with(UNCHANGED));

        node.write(CONFIG, node.read(CONFIG) + "# Mine now.\n");
        assert_refused(&node, listen("0.0.0.0:12378"), "is kept, and disagrees with --listen");
        assert!(
            node.sourcepin("uninstall")
                .run()
                .contains("warning: the listener on 0.0.0.0:12379 closes")
        );
    });
}
