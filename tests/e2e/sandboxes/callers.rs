//! The PROXY protocol header as servers read it, and the port that takes nothing else.

use std::io::{ErrorKind, Read, Write, read_to_string};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use lab::{Cni, Family, Family::V4, Lab, PATIENCE, Process, assets, eventually, pods, run};
use serde_json::json;

use super::{Egress, GATEWAY_PORT, connect_named, each_family, far_away, header_for, running_pod};
use crate::harness::scenarios;

scenarios! {
    [Root, Tool("nginx")] => nginx_reads_who_calls_and_speaks_first;
    [Root, Program("haproxy")] => haproxy_reads_what_was_dialled;
    [Root] => connections_open_and_go_on_without_an_agent, each_connection_begins_with_its_header;
    [Root, Program("nft")] =>
        the_header_survives_loss_whoever_speaks_first,
        a_gateway_with_its_own_stack_is_told_who_calls,
        the_gateways_port_takes_only_headers_and_its_own_nodes_probes;
}

/// Returns once it listens.
fn run_in_gateway(egress: &Egress<'_>, command: &mut Command, config: &str) -> Process {
    let (file, gateway) = (egress.lab.path("proxy.conf"), &egress.gateway);
    fs::write(&file, config).unwrap();
    let process =
        gateway.netns.enter(|| Process::spawn(command.arg(file), egress.lab.path("proxy.log")));
    eventually(|| {
        gateway.connect(([127, 0, 0, 1], GATEWAY_PORT).into(), PATIENCE).map_err(|_| process.log())
    });
    process
}

fn nginx_reads_who_calls_and_speaks_first(lab: &Lab) {
    let egress = Egress::start(lab, &[]);
    let fields = [
        "addr",
        "port",
        "server_addr",
        "server_port",
        "tlv_0xE0",
        "tlv_0xE1",
        "tlv_0xE2",
        "tlv_0xE3",
        "tlv_0xE4",
    ];
    let config = format!(
        "daemon off; master_process off; user root root; pid {}; events {{}}
        stream {{ server {{ listen [::]:{GATEWAY_PORT} ipv6only=off proxy_protocol; return '{}'; }} }}",
        lab.path("nginx.pid").display(),
        fields.map(|field| format!("$proxy_protocol_{field}")).join(" "),
    );
    let _nginx = run_in_gateway(
        &egress,
        Command::new(assets::tools().join("nginx")).args(["-e", "stderr", "-c"]),
        &config,
    );
    for (pod, family) in each_family(&egress.sandboxes()) {
        let to = far_away(family, 22);
        let stream = pod.connect(to, PATIENCE / 4).unwrap();
        let (from, name, uid) =
            (stream.local_addr().unwrap(), pod.object().name(), pod.object().uid());
        let expected = format!(
            "{} {} {} 22 sandboxes {name} {uid} sandbox-egress runner",
            from.ip(),
            from.port(),
            to.ip()
        );
        assert_eq!(read_to_string(stream).unwrap(), expected);
    }
}

fn haproxy_reads_what_was_dialled(lab: &Lab) {
    let egress = Egress::start(lab, &[]);
    let config = format!(
        "frontend captured
            mode http
            timeout client 1m
            bind :::{GATEWAY_PORT} v4v6 accept-proxy
            http-request return content-type text/plain lf-string '%[src] %[dst] %[dst_port] %[path]'\n"
    );
    let _haproxy = run_in_gateway(&egress, Command::new("haproxy").args(["-db", "-f"]), &config);
    for (pod, family) in each_family(&egress.sandboxes()) {
        let to = far_away(family, 80);
        let mut stream = pod.connect(to, PATIENCE / 4).unwrap();
        stream.write_all(b"GET /hello HTTP/1.0\r\n\r\n").unwrap();
        let response = read_to_string(stream).unwrap();
        assert!(
            response.ends_with(&format!("{} {} 80 /hello", pod.address(family), to.ip())),
            "{response}"
        );
    }
}

/// It also runs in the guest, whose tunnel is WireGuard.
fn each_connection_begins_with_its_header(lab: &Lab) {
    let egress = Egress::start(lab, &["--audit-interval=10s"]);
    let listener = egress.listen();
    for (pod, family) in each_family(&egress.sandboxes()) {
        connect_named(pod, far_away(family, 443), &listener);
    }
}

fn connections_open_and_go_on_without_an_agent(lab: &Lab) {
    let mut egress = Egress::start(lab, &[]);
    let (sandboxes, listener) = (egress.sandboxes(), egress.listen());
    let open = || {
        each_family(&sandboxes)
            .map(|(pod, family)| connect_named(pod, far_away(family, 443), &listener))
    };
    let mut connections: Vec<_> = open().collect();
    egress.agents.clear();
    connections.extend(open());
    egress.restart(&[]);
    connections.iter().for_each(|connection| connection.assert_open());

    // The first write is a batch of segments, and does not wait for the header's acknowledgment.
    let upload: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect();
    for (pod, family) in each_family(&sandboxes) {
        let mut client = pod.connect(far_away(family, 443), PATIENCE / 4).unwrap();
        let header = header_for(pod, [client.local_addr().unwrap(), far_away(family, 443)]);
        let mut received = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| listener.accept().unwrap().0.read_to_end(&mut received).unwrap());
            client.write_all(&upload).unwrap();
            drop(client);
        });
        assert!(received == [header, upload.clone()].concat());
    }
}

fn the_header_survives_loss_whoever_speaks_first(lab: &Lab) {
    const EACH: u16 = 20;
    let egress = Egress::start(lab, &[]);
    let (sandboxes, listener) = (egress.sandboxes(), egress.listen());
    // Counted and not drawn, since a run of lost SYNs would outlast any patience.
    for pod in sandboxes.iter().chain([&egress.gateway]) {
        pod.netns.run("nft add table inet lossy ; add chain inet lossy in { type filter hook input priority 0 ; } ;
            add rule inet lossy in meta l4proto tcp numgen inc mod 7 0 drop");
    }
    thread::scope(|scope| {
        for ((pod, family), port) in
            each_family(&sandboxes).flat_map(|it| (1000..1000 + EACH).map(move |port| (it, port)))
        {
            scope.spawn(move || {
                let mut client = pod.connect(far_away(family, port), PATIENCE).unwrap();
                let header =
                    header_for(pod, [client.local_addr().unwrap(), far_away(family, port)]);
                let speak = |mut client: &std::net::TcpStream| client.write_all(b"hello").unwrap();
                if port % 2 == 0 {
                    speak(&client);
                }
                let mut echo = vec![0; header.len()];
                client.read_exact(&mut echo).unwrap();
                assert_eq!(echo, header);
                if port % 2 == 1 {
                    speak(&client);
                }
                client.read_exact(&mut echo[..5]).unwrap();
                assert_eq!(&echo[..5], b"hello");
            });
        }
        for _ in 0..4 * EACH {
            let server = listener.accept().unwrap().0;
            server.set_read_timeout(Some(PATIENCE)).unwrap();
            scope.spawn(move || std::io::copy(&mut &server, &mut &server));
        }
    });
}

fn a_gateway_with_its_own_stack_is_told_who_calls(lab: &Lab) {
    let mut egress = Egress::new(lab, None);
    let addresses = egress.gateway.addresses();
    egress.gateway.workload.move_to_own_stack(addresses, false);
    egress.restart(&[]);
    let (sandboxes, listener) = (egress.sandboxes(), egress.listen());
    let connect_each = || {
        for (pod, family) in each_family(&sandboxes) {
            connect_named(pod, far_away(family, 443), &listener);
        }
    };
    connect_each();

    // While it answers with nothing but SYN cookies, no consumer hears it.
    egress.gateway.netns.sysctl("ipv4/tcp_syncookies", "2");
    for (pod, family) in each_family(&sandboxes) {
        let error = pod.connect(far_away(family, 443), Duration::from_millis(300)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }

    egress.gateway.netns.sysctl("ipv4/tcp_syncookies", "1");
    sandboxes.iter().for_each(|pod| pod.netns.disable_offloads("eth0"));
    connect_each();
}

fn the_gateways_port_takes_only_headers_and_its_own_nodes_probes(lab: &Lab) {
    for cni in [Cni::Calico, Cni::Flannel] {
        let mut egress = Egress::new(lab, Some(cni));
        let strangers = [0, 1].map(|node| {
            running_pod(lab, &egress.nodes[node], Some(cni), &format!("shop/web-{node}"))
        });
        lab.api.apply(
            &pods::route("plain", "egress/gateway")
                .set("/spec/ports", json!([{"port": 53, "servicePort": "captured"}])),
        );
        egress.restart(&[]);
        run(lab.serviceroute().args(["wait", "csvcroute/plain"]));
        let (gateway, node) = (&egress.gateway, &egress.nodes[0]);
        let (listener, _other) = (egress.listen(), gateway.listen(([0; 16], 8080).into()));
        // As for a NodePort, whose connections come from the node's own address.
        node.netns.run(&format!(
            "nft add table ip ports ; add chain ip ports in {{ type nat hook prerouting priority -100 ; }} ;
            add chain ip ports out {{ type nat hook postrouting priority 100 ; }} ;
            add rule ip ports in tcp dport 30001 dnat to {0}:{GATEWAY_PORT} ;
            add rule ip ports in tcp dport 30002 dnat to {0}:8080 ;
            add rule ip ports out ct status dnat masquerade",
            gateway.address(V4)
        ));
        let from_other_node = |port, patience| {
            egress.nodes[1].netns.enter(|| {
                std::net::TcpStream::connect_timeout(&(node.address, port).into(), patience)
            })
        };

        let soon = Duration::from_millis(300);
        from_other_node(30002, PATIENCE / 4).unwrap();
        from_other_node(30001, soon).unwrap_err();
        for family in Family::BOTH {
            strangers[0].connect((gateway.address(family), 8080).into(), PATIENCE / 4).unwrap();
            strangers[0].connect((gateway.address(family), GATEWAY_PORT).into(), soon).unwrap_err();
            strangers.iter().for_each(|pod| _ = pod.connect(family.frontend(), soon).unwrap_err());
        }
        for family in Family::BOTH {
            let target = (gateway.address(family), GATEWAY_PORT).into();
            let probe = node
                .netns
                .enter(|| std::net::TcpStream::connect_timeout(&target, PATIENCE / 4))
                .unwrap();
            // Nothing came before it.
            assert_eq!(listener.accept().unwrap().1.port(), probe.local_addr().unwrap().port());
        }
        drop((strangers, egress));
        lab.reset();
    }
}
