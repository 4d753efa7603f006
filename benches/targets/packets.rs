//! What packets cost on our paths, against the kernel's own and kube-proxy's, over IPv4.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use lab::objects::{attachment, endpoint, policy};
use lab::pods::route;
use lab::{Family::V4, Instance, Lab, Node, PATIENCE, Pod, Tenant, Workload, eventually};
use rustix::thread::{CpuSet, sched_setaffinity};
use socket2::SockRef;

use crate::kube_proxy::{self, MODES};
use crate::report::Report;
use crate::{BINARY, gateway, site};

const ROUND: Duration = Duration::from_millis(100);

/// A client, what it dials, a server and where that listens.
pub type Path<'a> = (&'a Workload, SocketAddr, &'a Workload, SocketAddr);
/// A way to load a path, with the unit of its result.
type Load = (fn(Path<'_>) -> f64, &'static str);

const THROUGHPUT: Load = (throughput, "Gbit/s");
const ROUND_TRIPS: Load = (round_trips, "thousand/s");

pub fn run(report: &mut Report) {
    let lab = Lab::start(BINARY);
    // The fabric joins the first few nodes.
    let (blue, nodes) =
        (lab.tenant("blue", 1, V4), ["few", "many", "far"].map(|name| lab.node(name)));
    let far = lab.consumer(&nodes[2], "far", &blue);
    let [few, many] = [(0, 4, 2), (1, 250, 200)]
        .map(|(at, policies, consumers)| crowded(&lab, &nodes[at], &blue, policies, consumers));
    drop(lab.agent(&nodes[2]).as_shipped().start());

    let hosts = [
        "routed",
        "tunnelled",
        "plain",
        "plain-far",
        MODES[0],
        MODES[1],
        "unrouted",
        "confining",
        "unrouted-proxied",
    ]
    .map(|name| kube_proxy::node(&lab, name));
    // Every node has two pods, so that no routing table is deeper than another.
    let [
        routed,
        tunnelled,
        plain,
        plain_far,
        nftables,
        iptables,
        bystanders,
        [sandbox, proxy],
        proxied_bystanders,
    ] = hosts.each_ref().map(|node| {
        let namespaces = match &*node.name {
            "unrouted" | "unrouted-proxied" => ["other"; 2],
            "confining" => ["sandboxes", "dns"],
            _ => ["dns"; 2],
        };
        [0, 1].map(|end| lab.pod(node, &format!("{}/{}-{end}", namespaces[end], node.name)))
    });
    join_by_vxlan([(&hosts[2], &plain[1]), (&hosts[3], &plain_far[0])]);
    kube_proxy::add_services(&lab, &routed[1]);
    lab.api.apply(
        &route("dns", "dns/s0")
            .set("/spec/from/namespaceSelector/matchLabels/kubernetes.io~1metadata.name", "dns"),
    );
    gateway::apply_routes(&lab, &proxy);
    let agents = [0, 1, 6, 7, 8].map(|node| lab.pod_agent(&hosts[node]).as_shipped().start());
    let server = lab::dns::Resolver::start(&routed[1], "", routed[1].backend(V4));
    eventually(|| tunnelled[0].try_ask(V4.frontend()));
    drop((server, agents));
    for (number, node, mode, pods) in [
        (1, &hosts[4], MODES[0], &nftables),
        (2, &hosts[5], MODES[1], &iptables),
        (3, &hosts[8], MODES[0], &proxied_bystanders),
    ] {
        lab.api.apply(&kube_proxy::nth_slice(number, &pods[1]));
        // The rules outlive it, as ours do.
        let _proxy = kube_proxy::start(&lab, node, mode, &[]);
        let _server = lab::dns::Resolver::start(&pods[1], "", pods[1].backend(V4));
        eventually(|| pods[0].try_ask(kube_proxy::service_address(number)));
    }
    lab.control_plane.kill();

    let [few_path, many_path, srv6] = [(&few[0], &few[1]), (&many[0], &many[1]), (&far, &few[1])]
        .map(|(client, server)| (&client.workload, blue.frontend, &server.workload, blue.service));
    let [beside_kube_proxy, under_kube_proxy] =
        [&proxied_bystanders, &nftables].map(|[client, server]| {
            (&client.workload, server.backend(V4), &server.workload, server.backend(V4))
        });
    let [local, unrouted, captured, tunnel, forwarded, vxlan, nftables, iptables] = [
        (&routed[0], V4.frontend(), &routed[1]),
        (&bystanders[0], bystanders[1].backend(V4), &bystanders[1]),
        (&sandbox, ([203, 0, 113, 7], 443).into(), &proxy),
        (&tunnelled[0], V4.frontend(), &routed[1]),
        (&plain[0], plain[1].backend(V4), &plain[1]),
        (&plain_far[0], plain[1].backend(V4), &plain[1]),
        (&nftables[0], kube_proxy::service_address(1), &nftables[1]),
        (&iptables[0], kube_proxy::service_address(2), &iptables[1]),
    ]
    .map(|(client, dialled, server)| {
        (&client.workload, dialled, &server.workload, server.backend(V4))
    });

    // For a profile of some rows.
    let only = regex::Regex::new(&std::env::var("ROWS").unwrap_or_default()).unwrap();
    let mut compare = |measure: &str, limit, (load, unit): Load, ours, peers: &[Path<'_>]| {
        if !only.is_match(measure) {
            return;
        }
        // The faster peer is the one to beat.
        let speed = |&path: &Path<'_>| (0..5).map(|_| load(path)).sum::<f64>();
        let peer =
            peers.iter().map(|it| (speed(it), *it)).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1;
        report.alternated(measure, limit, unit, |side| load([ours, peer][side]));
    };
    compare(
        "UDP round trips between pods that no route concerns, against a node with no agent",
        0.98,
        ROUND_TRIPS,
        unrouted,
        &[forwarded],
    );
    compare(
        "The same, with kube-proxy on both nodes",
        0.98,
        ROUND_TRIPS,
        beside_kube_proxy,
        &[under_kube_proxy],
    );
    hosts[6].netns.run("nft delete table inet serviceroute");
    compare(
        "The same without the fence, as where routes have only prefixes",
        0.98,
        ROUND_TRIPS,
        unrouted,
        &[forwarded],
    );
    for (name, load) in
        [("Local TCP throughput", THROUGHPUT), ("Local UDP round trips", ROUND_TRIPS)]
    {
        compare(&format!("{name} against kernel forwarding"), 1.05, load, local, &[forwarded]);
        compare(&format!("{name}, 50,002 routes against 10"), 0.9, load, many_path, &[few_path]);
    }
    let proxied = [nftables, iptables];
    compare(
        "Queries with a new port each, against kube-proxy's rules",
        1.1,
        (queries, "thousand/s"),
        local,
        &proxied,
    );
    compare(
        "Short TCP connections, against kube-proxy's rules",
        1.1,
        (connections, "thousand/s"),
        local,
        &proxied,
    );
    compare(
        "Remote TCP throughput, the tunnel against a plain VXLAN route",
        0.95,
        THROUGHPUT,
        tunnel,
        &[vxlan],
    );
    compare(
        "Remote TCP throughput, SRv6 against a plain VXLAN route",
        0.9,
        THROUGHPUT,
        srv6,
        &[vxlan],
    );
    compare(
        "Short connections of a confined pod with the header, against kube-proxy's rules",
        1.0,
        (connections, "thousand/s"),
        captured,
        &proxied,
    );
    let _proxies = [(&proxy, true), (&plain[1], false)]
        .map(|(pod, expects_header)| gateway::start_proxy(&lab, pod, expects_header));
    compare(
        "Requests through that gateway, against the same proxy dialled directly",
        0.97,
        (requests, "thousand/s"),
        captured,
        &[forwarded],
    );
}

/// A client and a server, beside so many other policies' routes for so many other consumers.
fn crowded(
    lab: &Lab,
    node: &Node,
    tenant: &Tenant,
    policies: u32,
    consumers: u32,
) -> [Instance; 2] {
    let name = &node.name;
    let mut server = lab.resolver(node, name, &[tenant]);
    server.servers.clear();
    let client = lab.consumer(node, name, tenant);
    site::add_interfaces(node, (0..consumers).map(|number| format!("blue-{name}{number}")));
    let consumer =
        |number| attachment(&format!("{name}{number}"), &tenant.vpc, name).label("crowd", name);
    let grant = |number| {
        let endpoint = endpoint(
            &format!("blue/{name}{number}"),
            (Ipv4Addr::from(0x0a65_0000 + number), 53).into(),
        );
        [policy(endpoint.name(), &endpoint).selecting("crowd", name), endpoint]
    };
    site::apply_all(lab, (0..consumers).map(consumer).chain((0..policies).flat_map(grant)));
    let routes = lab
        .agent(node)
        .as_shipped()
        .start()
        .metric(r#"serviceroute_routes{kind="Local",installed="true"}"#);
    assert_eq!(routes, f64::from(policies * consumers + 2));
    [client, server]
}

/// As an overlay CNI would, with a pod on each side that has the smaller MTU.
fn join_by_vxlan(ends: [(&Node, &Pod); 2]) {
    for [(node, pod), (peer, _)] in [ends, [ends[1], ends[0]]] {
        node.netns.ip(&format!(
            "link add overlay up mtu 1450 type vxlan id 1 dstport 4789 remote {} dev eth0
            address add 10.251.0.{}/24 dev overlay
            route add 10.{}.0.0/16 via 10.251.0.{}",
            peer.address,
            node.id,
            100 + peer.id,
            peer.id,
        ));
        pod.netns.ip(&format!(
            "route add 10.{}.0.0/16 via 169.254.1.1 dev eth0 onlink mtu 1450",
            100 + peer.id
        ));
    }
}

/// Each end has a CPU of its own. Left to the scheduler, they share one in some rounds and not in others.
pub fn throughput((client, dialled, server, listening): Path<'_>) -> f64 {
    let listener = server.listen(listening);
    let mut stream = client.connect(dialled, PATIENCE).unwrap();
    let sink = on_cpu(0, move || {
        let (mut stream, mut buffer) = (listener.accept().unwrap().0, vec![0; 1 << 18]);
        std::iter::repeat_with(|| stream.read(&mut buffer).unwrap())
            .take_while(|&length| length > 0)
            .sum::<usize>()
    });
    let (started, block) = (Instant::now(), vec![0; 1 << 18]);
    on_cpu(1, move || {
        while started.elapsed() < ROUND {
            stream.write_all(&block).unwrap();
        }
    });
    sink.join().unwrap() as f64 * 8e-9 / started.elapsed().as_secs_f64()
}

fn on_cpu<T: Send + 'static>(
    cpu: usize,
    job: impl FnOnce() -> T + Send + 'static,
) -> thread::JoinHandle<T> {
    thread::spawn(move || {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only).unwrap();
        job()
    })
}

/// In thousands a second. One thread plays both ends, so that the figure is the packets' path and
/// not the scheduler's.
fn rate(client: &Workload, mut exchange: impl FnMut()) -> f64 {
    client.netns.enter(|| {
        let (started, mut count) = (Instant::now(), 0.0);
        while started.elapsed() < ROUND {
            exchange();
            count += 1e-3;
        }
        count / started.elapsed().as_secs_f64()
    })
}

fn echo(client: &UdpSocket, dialled: SocketAddr, server: &UdpSocket) {
    let mut buffer = [0; 64];
    client.send_to(&buffer, dialled).unwrap();
    let (_, from) = server.recv_from(&mut buffer).unwrap();
    server.send_to(&buffer, from).unwrap();
    client.recv(&mut buffer).unwrap();
}

fn round_trips((client, dialled, server, listening): Path<'_>) -> f64 {
    let (socket, server) = (client.udp(0, dialled), server.bind(listening));
    rate(client, || echo(&socket, dialled, &server))
}

fn queries((client, dialled, server, listening): Path<'_>) -> f64 {
    let server = server.bind(listening);
    rate(client, || echo(&UdpSocket::bind("0.0.0.0:0").unwrap(), dialled, &server))
}

/// Each carries a byte each way. It ends in a reset, or the ports would run out in TIME_WAIT.
fn connections((client, dialled, server, listening): Path<'_>) -> f64 {
    let listener = server.listen(listening);
    rate(client, || {
        let (mut near, mut byte) = (TcpStream::connect(dialled).unwrap(), [0]);
        let (mut far, _) = listener.accept().unwrap();
        near.write_all(b"?").unwrap();
        read_until(&mut far, b"?");
        far.write_all(&byte).and_then(|()| near.read_exact(&mut byte)).unwrap();
        SockRef::from(&near).set_linger(Some(Duration::ZERO)).unwrap();
        drop(near);
    })
}

/// Over one connection, to a proxy that is running.
fn requests((client, dialled, ..): Path<'_>) -> f64 {
    let mut stream = client.connect(dialled, PATIENCE).unwrap();
    rate(client, || {
        stream.write_all(b"GET / HTTP/1.1\r\nHost: example.com\r\n\r\n").unwrap();
        read_until(&mut stream, b"\r\n\r\n");
    })
}

fn read_until(stream: &mut TcpStream, end: &[u8]) {
    let mut buffer = [0; 512];
    while let length = stream.read(&mut buffer).unwrap()
        && !buffer[..length].ends_with(end)
    {
        assert_ne!(length, 0);
    }
}
