//! The fast path changes nothing but speed, and neither do the maps that grow.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};

use etherparse::{PacketBuilder, TcpHeader};
use fastrand::Rng;
use lab::model::for_seeds;
use lab::objects::Object;
use lab::pods::route;
use lab::{
    Agent, Family, Family::V4, Lab, Node, PATIENCE, Pod, Traffic, Wire, dns, eventually, run,
    until_eq,
};
use serde_json::json;

use crate::frames::{Segment, addresses, ends, mutate};
use crate::harness::scenarios;
use crate::hook::{pinned_array, pinned_map};
use crate::probes::packets;

scenarios! {
    [Root, Program("nft")] => both_paths_agree_on_every_packet, both_paths_agree_through_the_tunnel;
    [Root] =>
        no_packet_passes_once_a_revocation_is_reported,
        no_segment_crosses_the_tunnel_once_a_revocation_is_reported,
        a_bystander_is_still_checked_and_can_become_either_end,
        no_packet_is_lost_while_the_maps_grow;
}

fn fast_packets(agent: &Agent) -> f64 {
    agent.metric("serviceroute_fast_path_packets_total")
}

fn wait(lab: &Lab, agent: &Agent, pod: &Pod) {
    let mut command = lab.serviceroute();
    command.args(["wait", &format!("pod/{}", pod.object().name()), "-n", pod.object().namespace()]);
    run(command.args(["--admin-addr", &agent.admin.address]).env("NODE_NAME", "node-a"));
}

/// A sound packet of either protocol, which for TCP mostly just carries data.
fn packet(rng: &mut Rng, [from, to]: [SocketAddr; 2], is_tcp: bool) -> Vec<u8> {
    let payload = vec![rng.u8(..); rng.usize(..200)];
    let link = PacketBuilder::ethernet2([2, 0, 0, 0, 0, u8::from(rng.u8(..20) == 0)], [0xee; 6]);
    let (ip, mut frame) = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            (link.ipv4(from.octets(), to.octets(), rng.u8(1..)), Vec::new())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            (link.ipv6(from.octets(), to.octets(), rng.u8(1..)), Vec::new())
        }
        _ => unreachable!(),
    };
    let mut tcp = TcpHeader::new(from.port(), to.port(), rng.u32(..1 << 21), 1000);
    let kind = rng.u8(..60);
    (tcp.syn, tcp.fin, tcp.rst, tcp.ack, tcp.acknowledgment_number) =
        (kind == 0, kind == 1, kind == 2, kind > 0, rng.u32(..1 << 20));
    if rng.bool() {
        tcp.set_options_raw(&[1; 12]).unwrap();
    }
    match is_tcp {
        true => ip.tcp_header(tcp).write(&mut frame, &payload),
        false => ip.udp(from.port(), to.port()).write(&mut frame, &payload),
    }
    .unwrap();
    frame
}

/// What one sequence of packets left behind.
#[derive(Debug, PartialEq)]
struct Outcome {
    /// By the packet that caused them. A veth delivers before the call that sends returns.
    carried: Vec<Vec<Vec<u8>>>,
    flows: Vec<[u8; 152]>,
    counts: Vec<f64>,
}

fn both_paths_agree_on_every_packet(lab: &Lab) {
    compare_paths(lab, &["node-a"]);
}

fn both_paths_agree_through_the_tunnel(lab: &Lab) {
    compare_paths(lab, &["node-a", "node-b"]);
}

/// The consumer is on the first node, and the producer on the last.
fn compare_paths(lab: &Lab, nodes: &[&str]) {
    let nodes: Vec<_> = nodes.iter().map(|name| lab.pod_node(name)).collect();
    let pods = [
        lab.pod(&nodes[0], "shop/web"),
        lab.pod(&nodes[nodes.len() - 1], "dns/resolver").serving(),
    ];
    lab.serve("dns/resolver", &[(&pods[1], "ready")]);
    lab.api.apply(&route("dns", "dns/resolver"));
    let agents: Vec<_> = nodes.iter().map(|node| lab.pod_agent(node).start()).collect();
    eventually(|| pods[0].try_ask(V4.frontend()));
    let fast_packets = || agents.iter().map(fast_packets).sum::<f64>();
    for pod in &pods {
        pod.netns.run("nft add table inet deaf ; add chain inet deaf in { type filter hook prerouting priority -500 ; policy drop ; }");
    }
    let fast = std::cell::Cell::new([0.0; 2]);
    let wires = pods.each_ref().map(|pod| Wire::open(&pod.netns, "eth0"));
    for_seeds(12, |seed| {
        let [quick, slow] = [0, 1].map(|is_slow| {
            let before = fast_packets();
            let outcome = play(seed, is_slow == 1, &nodes, &agents[0], &pods, &wires);
            let mut totals = fast.get();
            totals[is_slow] += fast_packets() - before;
            fast.set(totals);
            outcome
        });
        let difference =
            quick.carried.iter().zip(&slow.carried).find(|(quick, slow)| quick != slow);
        assert!(difference.is_none(), "{difference:02x?}");
        assert_eq!((quick.flows, quick.counts), (slow.flows, slow.counts));
    });
    let [quick, slow] = fast.get();
    assert!(quick > 2_000.0 && slow == 0.0, "{quick} and {slow} packets took the fast path");
}

/// With `is_slow`, the epoch changes before each packet.
fn play(
    seed: u64,
    is_slow: bool,
    nodes: &[Node],
    agent: &Agent,
    pods: &[Pod; 2],
    wires: &[Wire; 2],
) -> Outcome {
    let counts = || {
        let series = [
            r#"route_packets_total{direction="request"}"#,
            r#"route_packets_total{direction="reply"}"#,
            "route_bytes_total",
            "route_flows_total",
        ];
        let metrics = agent.public.metrics();
        series.map(|name| metrics.sum(&format!("serviceroute_{name}")))
    };
    for node in nodes {
        let (mut flows, mut choices) =
            (pinned_map::<48, 152>(node, "flows"), pinned_map::<48, 48>(node, "choices"));
        flows.keys().flatten().collect::<Vec<_>>().iter().for_each(|key| _ = flows.remove(key));
        choices.keys().flatten().collect::<Vec<_>>().iter().for_each(|key| _ = choices.remove(key));
    }
    let mut epochs: Vec<_> = nodes.iter().map(|node| pinned_array::<u64>(node, "epoch")).collect();
    let (mut rng, before) = (Rng::with_seed(seed), counts());
    let step = |_| {
        let (family, is_tcp, side) = (Family::BOTH[rng.usize(..2)], rng.bool(), rng.usize(..2));
        // Each port, with the one that its producer sees.
        let [own, seen] = [[2000, 3024], [40_000, 8256]][rng.usize(..2)]
            .map(|port| SocketAddr::new(pods[0].address(family), port));
        let sound = packet(
            &mut rng,
            [[own, family.frontend()], [pods[1].backend(family), seen]][side],
            is_tcp,
        );
        let frame = if rng.u8(..10) == 0 { mutate(&sound, &mut rng) } else { sound };
        if is_slow {
            epochs.iter_mut().for_each(|epoch| epoch.set(0, fastrand::u64(..), 0).unwrap());
        }
        // Fragments get random IDs.
        if ends(&frame).is_some()
            || addresses(&frame).is_none() && frame.len() > 22 && frame[20] != 44 && frame[12] != 8
        {
            wires[side].send(&frame);
        }
        // Refusals are rationed by time, so only what crosses counts.
        wires[side].drain();
        wires[1 - side].drain().into_iter().filter(|it| is_between(it, pods)).collect()
    };
    let carried = (0..1_500).map(step).collect();
    let tables: Vec<_> = nodes.iter().map(|node| pinned_map::<48, 152>(node, "flows")).collect();
    let mut flows: Vec<_> =
        tables.iter().flat_map(|table| table.iter().flatten()).map(|(_, flow)| flow).collect();
    // Its `last_seen`.
    flows.iter_mut().for_each(|flow| flow[112..120].fill(0));
    flows.sort();
    Outcome {
        carried,
        flows,
        counts: counts().iter().zip(before).map(|(after, before)| after - before).collect(),
    }
}

/// Whether it is addressed to one of them, and not their node's own chatter.
fn is_between(frame: &[u8], pods: &[Pod; 2]) -> bool {
    let is_routed = |[from, to]: [IpAddr; 2]| {
        let frontends = Family::BOTH.map(|family| family.frontend().ip());
        frontends.contains(&from)
            || pods[0].addresses().contains(&from) && pods[1].addresses().contains(&to)
    };
    addresses(frame).map_or(frame[12..14] != [8, 6], is_routed)
}

fn no_packet_passes_once_a_revocation_is_reported(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let (web, resolver) = (lab.pod(&node, "shop/web"), lab.pod(&node, "dns/resolver"));
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    let route = lab.api.apply(&route("dns", "dns/resolver").set(
        "/spec/from/podSelector/matchExpressions",
        json!([{"key": "barred", "operator": "DoesNotExist"}]),
    ));
    let agent = lab.pod_agent(&node).as_shipped().start();
    let label = |value: Option<&str>| {
        lab.api.patch(web.object(), "", json!({"metadata": {"labels": {"barred": value}}}))
    };
    let revocations: [&dyn Fn(); 3] = [&|| label(Some("yes")), &|| lab.api.delete(&route), &|| {
        drop(lab.api.apply(&route.clone().set("/spec/validUntil", "2020-01-01T00:00:00Z")))
    }];
    for (revoke, family) in
        revocations.iter().flat_map(|it| Family::BOTH.map(|family| (it, family)))
    {
        label(None);
        lab.api.apply(&route);
        wait(lab, &agent, &web);
        let (client, server) =
            (web.new_udp(family.frontend()), resolver.bind(resolver.backend(family)));
        let (before, mut seen_as) = (fast_packets(&agent), None);
        for _ in 0..200 {
            client.send(b"?").unwrap();
            seen_as = Some(server.recv_from(&mut [0]).unwrap().1);
            server.send_to(b"!", seen_as.unwrap()).and_then(|_| client.recv(&mut [0])).unwrap();
        }
        revoke();
        wait(lab, &agent, &web);
        let _ = [client.send(b"?"), server.send_to(b"!", seen_as.unwrap())];
        assert!(fast_packets(&agent) > before + 200.0);
        for socket in [&client, &server] {
            socket.set_nonblocking(true).unwrap();
            assert!(socket.recv(&mut [0]).is_err());
        }
    }
}

fn no_segment_crosses_the_tunnel_once_a_revocation_is_reported(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
    let (web, resolver) = (lab.pod(&nodes[0], "shop/web"), lab.pod(&nodes[1], "dns/resolver"));
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    let agents = nodes.each_ref().map(|node| lab.pod_agent(node).as_shipped().start());
    for family in Family::BOTH {
        let route = lab.api.apply(&route("dns", "dns/resolver"));
        let listener = resolver.listen(resolver.backend(family));
        run(lab.serviceroute().args(["wait", "csvcroute/dns"]));
        let client = eventually(|| web.connect(family.frontend(), PATIENCE));
        let (ends, before) =
            ([client, listener.accept().unwrap().0], agents.each_ref().map(fast_packets));
        for side in [0, 1].repeat(200) {
            (&ends[side])
                .write_all(b"?")
                .and_then(|()| (&ends[1 - side]).read_exact(&mut [0]))
                .unwrap();
        }
        lab.api.delete(&route);
        wait(lab, &agents[0], &web);
        ends.iter().for_each(|mut end| _ = end.write_all(b"!"));
        assert!(
            agents.iter().zip(before).all(|(agent, before)| fast_packets(agent) > before + 200.0)
        );
        for mut end in &ends {
            end.set_nonblocking(true).unwrap();
            assert!(end.read_exact(&mut [0]).is_err());
        }
    }
}

fn a_bystander_is_still_checked_and_can_become_either_end(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
    let (web, far) = (lab.pod(&nodes[0], "shop/web"), lab.pod(&nodes[1], "shop/far"));
    let resolver = lab.pod(&nodes[0], "dns/resolver").serving();
    let agents = nodes.each_ref().map(|node| lab.pod_agent(node).start());
    let bystanders = || {
        pinned_array::<u32>(&nodes[0], "bystanders")
            .iter()
            .flatten()
            .filter(|&index| index != 0)
            .count()
    };
    assert_eq!(bystanders(), 2);
    let mut direct = web.connect(resolver.backend(V4), PATIENCE).unwrap();
    Wire::open(&web.netns, "eth0")
        .send(&Segment::Udp.frame([web.backend(V4), (nodes[1].address, 8479).into()], &[0; 64]));
    until_eq(|| packets(&agents[0], "bad_sender"), 1.0);

    // Only another node's pod gets the route at first, so nothing but an entrance names the resolver here.
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    lab.api.patch(far.object(), "", json!({"metadata": {"labels": {"dns": "yes"}}}));
    lab.api
        .apply(&route("dns", "dns/resolver").set("/spec/from/podSelector/matchLabels/dns", "yes"));
    run(lab.serviceroute().args(["wait", "csvcroute/dns"]));
    agents[1].wait_for_pod(&far, 1);
    far.ask(V4.frontend());
    assert_eq!(bystanders(), 1);
    lab.api.patch(web.object(), "", json!({"metadata": {"labels": {"dns": "yes"}}}));
    wait(lab, &agents[0], &web);
    web.ask(V4.frontend());
    assert_eq!(bystanders(), 0);
    dns::ask_over(&mut direct).unwrap();
}

fn no_packet_is_lost_while_the_maps_grow(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let (web, resolver) = (lab.pod(&node, "shop/web"), lab.pod(&node, "dns/resolver").serving());
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    lab.api.apply(&route("dns", "dns/resolver"));
    let agent = lab.pod_agent(&node).start();
    let traffic = [Traffic::from_new_ports(&web, V4.frontend()), Traffic::tcp(&web, V4.frontend())];
    let ports: Vec<_> = (1..=64)
        .map(|port| json!({"protocol": "UDP", "port": port, "servicePort": "udp"}))
        .collect();
    let wide = |number: u8| -> Object {
        let addresses: Vec<_> = (1..=16).map(|host| format!("198.19.{number}.{host}")).collect();
        route(&format!("wide-{number}"), "dns/resolver")
            .set("/spec/addresses", addresses)
            .set("/spec/ports", &ports)
    };
    lab.api.apply_all((0..3).map(wide));
    [&resolver, &web].into_iter().for_each(|pod| wait(lab, &agent, pod));
    assert_eq!(
        agent.metric(r#"serviceroute_map_entries{map="routes"}"#),
        2.0 * (3.0 * 1024.0 + 4.0)
    );
    let last = "198.19.2.16:64".parse().unwrap();
    web.ask(last);
    assert_eq!(agent.metric(r#"serviceroute_route_flows_total{route="wide-2"}"#), 1.0);
    drop(agent);
    let _agent = lab.pod_agent(&node).start();
    web.ask(last);
    traffic.into_iter().for_each(Traffic::assert_none_lost);
}
