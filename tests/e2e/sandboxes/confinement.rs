//! A confined pod sends its routes' traffic and its answers, and nothing else.

use std::io::{ErrorKind, Write};
use std::net::{IpAddr, SocketAddr};

use etherparse::PacketBuilder;
use lab::objects::Object;
use lab::{
    Cni, Family, Family::V4, Family::V6, Lab, PATIENCE, Pod, Wire, assets, dns, run, until,
    until_eq,
};

use super::{CONFINED, Egress, Escapes, connect_named, far_away, running_pod};
use crate::frames::Segment;
use crate::harness::scenarios;
use crate::probes::outcome;
use crate::services::{Connection, assert_reset};

scenarios! {
    [Root, Program("nft"), Program("tc")] =>
        nothing_but_routes_leaves_a_pod_on_any_cni,
        a_pod_with_its_own_stack_is_confined_and_named,
        a_pod_answers_only_what_was_really_opened_to_it,
        the_label_ends_what_it_forbids_and_only_its_removal_or_a_cleanup_lifts_it,
        a_link_that_a_running_pod_gets_later_is_closed_too,
        full_tables_open_nothing;
    [Root, Release, Program("nft")] => an_upgrade_confines_the_pods_that_run_already;
}

/// One frame for each way out that has no route.
pub fn ways_out(pod: &Pod, neighbour: &Pod) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    for family in Family::BOTH {
        let (own, outside) = (SocketAddr::new(pod.address(family), 4000), far_away(family, 4001));
        let (node, group) =
            if family == V4 { ("10.250.0.1", "224.0.0.251") } else { ("fe80::1", "ff02::fb") };
        let [node, group] =
            [node, group].map(|address| SocketAddr::new(address.parse().unwrap(), 4001));
        let targets = [outside, node, group, neighbour.backend(family)];
        frames.extend(targets.map(|to| Segment::Udp.frame([own, to], b"secret")));
        frames.push(Segment::Udp.frame([own, (group.ip(), 53).into()], b"secret"));
        for segment in [Segment::Udp, Segment::Syn] {
            frames
                .push(segment.frame([neighbour.backend(family), far_away(family, 53)], b"forged"));
        }
        frames.extend([Segment::Tcp, Segment::SynAck].map(|it| it.frame([own, outside], b"stray")));

        let (mut ping, link) = (Vec::new(), PacketBuilder::ethernet2([2; 6], [0xee; 6]));
        match (own.ip(), outside.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => link
                .ipv4(from.octets(), to.octets(), 64)
                .icmpv4_echo_request(1, 1)
                .write(&mut ping, b"secret"),
            (IpAddr::V6(from), IpAddr::V6(to)) => link
                .ipv6(from.octets(), to.octets(), 64)
                .icmpv6_echo_request(1, 1)
                .write(&mut ping, b"secret"),
            _ => unreachable!(),
        }
        .unwrap();
        let query = Segment::Udp.frame([own, far_away(family, 53)], b"a secret");
        let with =
            |at: usize, bytes: &[u8]| [&query[..at], bytes, &query[at + bytes.len()..]].concat();
        let (protocol_at, sctp) = (if family == V4 { 23 } else { 20 }, 132);
        let later_fragment =
            if family == V4 { with(20, &[0, 9]) } else { with(protocol_at, &[44]) };
        let tagged = [0, 7].map(|vlan| [&query[..12], &[0x81, 0, 0, vlan], &query[12..]].concat());
        let lldp = with(12, &[0x88, 0xcc]);
        frames.extend(
            [ping, with(protocol_at, &[sctp]), later_fragment, lldp].into_iter().chain(tagged),
        );
    }
    frames
}

/// Returns how many frames it sent.
fn try_every_way_out(pod: &Pod, neighbour: &Pod) -> usize {
    let (wire, frames) = (Wire::open(&pod.netns, "eth0"), ways_out(pod, neighbour));
    frames.iter().for_each(|frame| wire.send(frame));
    frames.len()
}

/// Its routes work, and each of its other frames is dropped and counted.
#[track_caller]
fn assert_confined(egress: &Egress<'_>, node: usize, pod: &Pod) {
    let (escapes, listener) = (Escapes::on(&egress.nodes[node], &pod.interface), egress.listen());
    let drops = || {
        ["confined", "bad_source", "withdrawn", "no_flow"]
            .map(|it| egress.packets(it))
            .iter()
            .sum::<f64>()
    };
    let (before, sent) = (drops(), try_every_way_out(pod, &egress.resolver));
    until(drops, |&now| now >= before + sent as f64);
    for family in Family::BOTH {
        assert_eq!(pod.ask(far_away(family, 53)).producer, "resolver");
        connect_named(pod, far_away(family, 443), &listener);
        let refusal = pod.try_ask(far_away(family, 123)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    }
    assert_eq!(escapes.count(), 0);
}

fn nothing_but_routes_leaves_a_pod_on_any_cni(lab: &Lab) {
    for cni in Cni::ALL {
        eprintln!("{cni:?}");
        let mut egress = Egress::new(lab, Some(cni));
        egress.restart(&[]);
        let (sandboxes, free) = (egress.sandboxes(), egress.pod(0, "shop/web"));
        for (node, pod) in sandboxes.iter().enumerate() {
            assert_confined(&egress, node, pod);
        }
        if cni == Cni::Aws {
            let escapes = Escapes::on(&egress.nodes[0], &format!("v4{}", sandboxes[0].interface));
            let wire = Wire::open(&sandboxes[0].netns, "v4if0");
            ways_out(&sandboxes[0], &free).iter().for_each(|frame| wire.send(frame));
            assert_eq!(escapes.count(), 0);
        }
        // The count can rise.
        let escapes = Escapes::on(&egress.nodes[0], &free.interface);
        let sent = try_every_way_out(&free, &egress.resolver);
        until(|| escapes.count(), |&count| count >= sent as u64);
        drop((sandboxes, free, egress));
        lab.reset();
    }
}

fn a_pod_with_its_own_stack_is_confined_and_named(lab: &Lab) {
    let egress = Egress::start(lab, &[]);
    for (node, key) in ["sandboxes/near", "sandboxes/far"].into_iter().enumerate() {
        let mut pod = lab.starting_pod(&egress.nodes[node], key, |pod| {
            pod.set("/spec/serviceAccountName", "runner")
        });
        let addresses = pod.addresses();
        pod.workload.move_to_own_stack(addresses, false);
        lab.api.set_status(pod.object());
        egress.wait_for(&pod);
        assert_confined(&egress, node, &pod);
    }
}

fn a_pod_answers_only_what_was_really_opened_to_it(lab: &Lab) {
    for cni in [Cni::Calico, Cni::Flannel] {
        let mut egress = Egress::new(lab, Some(cni));
        egress.restart(&[]);
        let (pod, visitor) =
            (egress.pod(0, "sandboxes/server").serving(), egress.pod(0, "shop/web"));
        for family in Family::BOTH {
            assert_eq!(visitor.ask(pod.backend(family)).producer, "server");
            dns::ask(&visitor.udp(0, pod.backend(family)), dns::LARGE, PATIENCE / 4).unwrap();
            dns::ask_over(&mut visitor.connect(pod.backend(family), PATIENCE / 4).unwrap())
                .unwrap();
            // As a kubelet's probe does.
            egress.nodes[0]
                .netns
                .enter(|| std::net::TcpStream::connect_timeout(&pod.backend(family), PATIENCE / 4))
                .unwrap();
        }

        let sockets = Family::BOTH.map(|family| visitor.udp(0, pod.backend(family)));
        sockets.iter().for_each(|socket| _ = dns::ask(socket, dns::WHOAMI, PATIENCE / 4).unwrap());
        let (escapes, wire) =
            (Escapes::on(&egress.nodes[0], &pod.interface), Wire::open(&pod.netns, "eth0"));
        let before = egress.packets("confined");
        for socket in &sockets {
            let [asker, asked] = [socket.local_addr().unwrap(), socket.peer_addr().unwrap()];
            let beside = |end: SocketAddr| SocketAddr::new(end.ip(), end.port() + 1);
            wire.send(&Segment::Udp.frame([asked, beside(asker)], b"unasked"));
            wire.send(&Segment::Udp.frame([beside(asked), asker], b"unasked"));
        }
        until(|| egress.packets("confined"), |&now| now >= before + 4.0);
        assert_eq!(escapes.count(), 0);
        drop((pod, visitor, egress));
        lab.reset();
    }
}

fn the_label_ends_what_it_forbids_and_only_its_removal_or_a_cleanup_lifts_it(lab: &Lab) {
    let namespace = lab.api.apply(&Object::new("v1", "Namespace", "relabelled"));
    let mut egress = Egress::start(lab, &[]);
    let (pod, peer) = (egress.pod(0, "relabelled/web"), egress.pod(0, "shop/peer").serving());
    let listener = peer.listen(([0; 16], 8080).into());
    let connections = Family::BOTH.map(|family| Connection {
        client: pod.connect((peer.address(family), 8080).into(), PATIENCE / 4).unwrap(),
        server: listener.accept().unwrap().0,
    });
    let (socket, server) =
        (pod.udp(0, (peer.address(V4), 8081).into()), peer.bind((peer.address(V4), 8081).into()));
    socket.send(b"?").unwrap();
    let (_, asker) = server.recv_from(&mut [0]).unwrap();
    let label = |value: &str| {
        lab.api.apply(&namespace.clone().label(CONFINED, value));
        egress.wait_for(&pod);
    };

    label("true");
    let escapes = Escapes::on(&egress.nodes[0], &pod.interface);
    for Connection { client, server } in &connections {
        // What the other end sends does not make it a connection that was opened to the pod.
        (&*server).write_all(b"!").unwrap();
        let _ = (&*client).write_all(b"secret");
        until_eq(|| (&*client).write_all(b"secret").is_err(), true);
    }
    server
        .send_to(b"!", asker)
        .and_then(|_| socket.recv(&mut [0]))
        .and_then(|_| socket.send(b"secret"))
        .unwrap();
    assert_eq!(escapes.count(), 0);
    label("false");
    pod.ask(peer.backend(V6));
    label("true");

    let (gateway, escaped) = (egress.listen(), escapes.count());
    let named = connect_named(&pod, far_away(V4, 443), &gateway);
    egress.objects[1..].iter().for_each(|route| lab.api.delete(route));
    assert_reset(&named.client);
    egress.wait_for(&pod);
    let assert_closed = || {
        try_every_way_out(&pod, &peer);
        for target in [peer.backend(V4), far_away(V6, 53)] {
            assert_eq!(
                pod.connect(target, PATIENCE / 4).unwrap_err().kind(),
                ErrorKind::ConnectionRefused
            );
        }
        assert_eq!(escapes.count(), escaped);
    };
    assert_closed();
    egress.agents.clear();
    assert_closed();
    // It never learns of a namespace.
    let blind = lab
        .control_plane
        .kubeconfig_with(lab.control_plane.address, serde_json::json!({"token": "tenant"}));
    let agent = lab.pod_agent(&egress.nodes[0]).kubeconfig(blind).spawn();
    assert_closed();
    drop(agent);
    // The pod's object goes before its containers have stopped.
    lab.api.delete(pod.object());
    egress.restart(&[]);
    assert_closed();

    egress.agents.clear();
    let node = &egress.nodes[0];
    let (_, said) = node
        .netns
        .enter(|| outcome(lab.serviceroute().arg("cleanup").arg("--pin-dir").arg(node.pin_dir())));
    assert!(said.contains("confine"), "{said}");
    lab::eventually(|| pod.try_ask(peer.backend(V4)));
}

fn a_link_that_a_running_pod_gets_later_is_closed_too(lab: &Lab) {
    let egress = Egress::start(lab, &[]);
    let (pod, node) = (egress.pod(0, "sandboxes/web"), &egress.nodes[0]);
    let hooked = || egress.agents[0].metric(r#"serviceroute_map_entries{map="interfaces"}"#);
    let before = hooked();
    node.netns.ip(&format!("link add second up type veth peer eth1 netns {}", pod.netns.path()));
    until_eq(hooked, before + 1.0);
    let escapes = Escapes::on(node, "second");
    pod.netns.ip("link set eth1 up");
    until(|| node.netns.run("ip link show dev second"), |link| !link.contains("DOWN"));
    let (wire, frames) = (Wire::open(&pod.netns, "eth1"), ways_out(&pod, &egress.resolver));
    frames.iter().for_each(|frame| wire.send(frame));
    until(|| egress.packets("confined"), |&count| count >= frames.len() as f64);
    assert_eq!(escapes.count(), 0);
}

fn full_tables_open_nothing(lab: &Lab) {
    let egress = Egress::start(lab, &["--max-routes=3", "--max-flows=64"]);
    let pod = running_pod(lab, &egress.nodes[0], None, "sandboxes/web");
    until_eq(|| egress.agents[0].metric("serviceroute_pods_confined"), 1.0);
    assert_eq!(egress.agents[0].metric(r#"serviceroute_map_entries{map="routes"}"#), 3.0);
    let (escapes, wire) =
        (Escapes::on(&egress.nodes[0], &pod.interface), Wire::open(&pod.netns, "eth0"));
    let before = egress.agents[0].metric("serviceroute_packets_total");
    for (family, port) in Family::BOTH.into_iter().cycle().zip(2000..2100) {
        for (segment, dialled) in
            [(Segment::Udp, 53), (Segment::Syn, 22), (Segment::Syn, 53), (Segment::Syn, 443)]
        {
            wire.send(
                &segment
                    .frame([(pod.address(family), port).into(), far_away(family, dialled)], b""),
            );
        }
    }
    try_every_way_out(&pod, &egress.resolver);
    until(|| egress.agents[0].metric("serviceroute_packets_total"), |&now| now >= before + 400.0);
    assert_eq!(escapes.count(), 0);
}

fn an_upgrade_confines_the_pods_that_run_already(lab: &Lab) {
    let mut egress = Egress::new(lab, None);
    let pods = [0, 1]
        .map(|node| running_pod(lab, &egress.nodes[node], None, &format!("sandboxes/web-{node}")));
    drop(
        egress.nodes.each_ref().map(|node| lab.pod_agent(node).binary(&assets::release()).start()),
    );
    egress.restart(&[]);
    pods.iter().for_each(|pod| egress.wait_for(pod));
    run(lab.serviceroute().args(["wait", "csvcroute/sandbox-egress"]));
    pods.iter().enumerate().for_each(|(node, pod)| assert_confined(&egress, node, pod));
}
