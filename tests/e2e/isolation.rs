//! One tenant's packets never reach another, and its floods never hurt another.

use std::net::UdpSocket;

use etherparse::{Icmpv6Type, PacketBuilder, icmpv6::DestUnreachableCode};
use lab::dns::{self, WHOAMI};
use lab::objects::attachment;
use lab::{Family, Family::V6, Lab, PATIENCE, Traffic, Wire, until, until_eq};

use crate::harness::scenarios;
use crate::probes::packets;

scenarios! {
    [Root] =>
        consumers_with_one_address_and_port_get_their_own_answers,
        a_late_reply_reaches_no_one,
        a_producer_cannot_open_a_flow,
        a_flood_of_flows_breaks_nothing_for_another_consumer,
        strays_that_match_no_flow_go_nowhere,
        attachments_that_name_one_interface_get_no_routes;
}

#[track_caller]
fn assert_nothing_came(socket: &UdpSocket) {
    socket.set_nonblocking(true).unwrap();
    assert_eq!(socket.recv(&mut [0; 64]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    socket.set_nonblocking(false).unwrap();
}

fn consumers_with_one_address_and_port_get_their_own_answers(lab: &Lab) {
    for family in Family::BOTH {
        let [near, far] = ["node-a", "node-b"].map(|name| lab.node(name));
        let blue = lab.tenant("blue", 1, family);
        let mut resolver = lab.resolver(&near, "resolver", &[&blue]);
        let places = [(&near, "web-1"), (&near, "web-2"), (&far, "web-3"), (&far, "web-4")];
        let consumers = places.map(|(node, name)| lab.consumer(node, name, &blue));
        let _agents = [&near, &far].map(|node| lab.agent(node).start());
        resolver.servers.clear();
        let server = resolver.bind(blue.service);

        // All four questions are open at once, and the large ones are fragmented both ways.
        let sockets = consumers.each_ref().map(|web| web.udp(4000, blue.frontend));
        let mut buffer = [0; 4096];
        for size in [10, 3000] {
            let questions = [0, 1, 2, 3].map(|number| {
                sockets[usize::from(number)].send(&vec![number; size]).unwrap();
                let (length, client) = server.recv_from(&mut buffer).unwrap();
                (buffer[..length].to_vec(), client)
            });
            assert_eq!(
                questions.each_ref().map(|(_, client)| client.port() == 4000),
                [true, false, false, false]
            );
            for (socket, (question, client)) in sockets.iter().zip(questions).rev() {
                server.send_to(&question, client).unwrap();
                socket.set_read_timeout(Some(PATIENCE)).unwrap();
                let length = socket.recv(&mut buffer).unwrap();
                assert_eq!(buffer[..length], question);
            }
        }
    }
}

fn a_late_reply_reaches_no_one(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let mut resolver = lab.resolver(&node, "resolver", &[&blue]);
    let [leaver, heir] = ["leaver", "heir"].map(|name| lab.consumer(&node, name, &blue));
    let agent = lab.agent(&node).start();
    resolver.servers.clear();
    let server = resolver.bind(blue.service);
    // The node itself would hand that address to the other consumer.
    node.netns.sysctl("ipv6/conf/all/forwarding", "1");
    node.netns.ip(&format!("route add fd00::2 dev {}", heir.interface));

    let sockets = [&leaver, &heir].map(|web| web.udp(4000, blue.frontend));
    sockets[0].send(b"question").unwrap();
    let (_, client) = server.recv_from(&mut [0; 64]).unwrap();
    lab.api.delete(&leaver.attachment);
    agent.wait_for_routes(2);
    sockets[1].send(b"question").unwrap();
    assert_ne!(server.recv_from(&mut [0; 64]).unwrap().1, client);

    server.send_to(b"late", client).unwrap();
    until_eq(|| packets(&agent, "withdrawn"), 1.0);
    sockets.iter().for_each(assert_nothing_came);

    // Nor does it through a new agent, to which no attachment names the producer's interface.
    drop(agent);
    lab.api.delete(&resolver.attachment);
    let agent = lab.agent(&node).start();
    server.send_to(b"later", client).unwrap();
    until_eq(|| packets(&agent, "withdrawn"), 2.0);
    sockets.iter().for_each(assert_nothing_came);
}

fn a_producer_cannot_open_a_flow(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let mut resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    let agent = lab.agent(&node).start();
    web.ask(blue.frontend);
    resolver.servers.clear();

    let listening = web.bind("[fd00::2]:4000".parse().unwrap());
    resolver.bind(blue.service).send_to(b"unasked", listening.local_addr().unwrap()).unwrap();
    until_eq(|| packets(&agent, "no_flow"), 1.0);
    assert_nothing_came(&listening);
}

fn a_flood_of_flows_breaks_nothing_for_another_consumer(lab: &Lab) {
    /// More than the whole node's table holds.
    const FLOWS: u32 = 600_000;
    let node = lab.node("node-a");
    let tenants = [lab.tenant("blue", 1, V6), lab.tenant("green", 2, V6)];
    let mut resolver = lab.resolver(&node, "resolver", &tenants.each_ref());
    let [flooder, web] = tenants.each_ref().map(|tenant| lab.consumer(&node, "web", tenant));
    let agent = lab.agent(&node).start();
    drop(resolver.servers.remove(0));
    let _sink = resolver.bind(tenants[0].service);
    let mut idle = web.connect(V6.frontend(), PATIENCE).unwrap();
    dns::ask_over(&mut idle).unwrap();
    let traffic = Traffic::udp(&web, V6.frontend());

    let (wire, mut frame) = (Wire::open(&flooder.netns, "eth0"), udp_frame("fd00::2", "fd53::53"));
    for flow in 0..FLOWS {
        frame[14 + 20..14 + 24].copy_from_slice(&flow.to_be_bytes());
        wire.send(&frame);
    }
    until(|| packets(&agent, "request"), |&requests| requests >= FLOWS.into());

    assert_eq!(packets(&agent, "flows_full"), 0.0);
    dns::ask_over(&mut idle).unwrap();
    dns::ask(&web.udp(0, V6.frontend()), WHOAMI, PATIENCE).unwrap();
    traffic.assert_none_lost();
}

fn octets(address: &str) -> [u8; 16] {
    address.parse::<std::net::Ipv6Addr>().unwrap().octets()
}

/// From port 4000 to port 53.
fn udp_frame(source: &str, destination: &str) -> Vec<u8> {
    let mut frame = Vec::new();
    let ip =
        PacketBuilder::ethernet2([2; 6], [0xee; 6]).ipv6(octets(source), octets(destination), 64);
    ip.udp(4000, 53).write(&mut frame, b"question").unwrap();
    frame
}

fn strays_that_match_no_flow_go_nowhere(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let [web, neighbour] = ["web", "neighbour"].map(|name| lab.consumer(&node, name, &blue));
    let agent = lab.agent(&node).start();
    dns::ask(&web.udp(4000, blue.frontend), WHOAMI, PATIENCE).unwrap();
    let wire = Wire::open(&neighbour.netns, "eth0");

    // An error that quotes the other consumer's flow, addresses and ports alike.
    let mut quoted = udp_frame("fd53::53", "fd00::2").split_off(14);
    quoted[40..44].rotate_left(2);
    let mut error = Vec::new();
    let ip =
        PacketBuilder::ethernet2([2; 6], [0xee; 6]).ipv6(octets("fd00::2"), octets("fd53::53"), 64);
    ip.icmpv6(Icmpv6Type::DestinationUnreachable(DestUnreachableCode::Port))
        .write(&mut error, &quoted)
        .unwrap();
    wire.send(&error);
    until_eq(|| packets(&agent, "no_flow"), 1.0);

    // A later fragment without a first.
    let mut fragment = udp_frame("fd00::2", "fd53::53");
    fragment[14 + 6] = 44;
    fragment[54..62].copy_from_slice(&[17, 0, 0, 8, 0, 0, 0, 1]);
    wire.send(&fragment);
    until_eq(|| packets(&agent, "not_allowed"), 1.0);

    // A wrong port behind a tag that the node's stack would ignore.
    let mut tagged = udp_frame("fd00::2", "fd53::53");
    tagged[57] = 54;
    tagged.splice(12..12, [0x81, 0, 0, 0]);
    wire.send(&tagged);
    until_eq(|| packets(&agent, "not_allowed"), 2.0);

    // It would ignore two of them as well.
    tagged.splice(12..12, [0x81, 0, 0, 0]);
    wire.send(&tagged);
    until_eq(|| packets(&agent, "bad_grant"), 1.0);
    assert_eq!(packets(&agent, "request"), 1.0);
}

fn attachments_that_name_one_interface_get_no_routes(lab: &Lab) {
    let node = lab.node("node-a");
    let [blue, green] = [lab.tenant("blue", 1, V6), lab.tenant("green", 2, V6)];
    let _resolver = lab.resolver(&node, "resolver", &[&blue, &green]);
    let web = lab.consumer(&node, "web", &blue);
    let agent = lab.agent(&node).start();

    let squatter = attachment("web", &green.vpc, "node-a").consumer();
    lab.api.apply(&squatter.set("/status/hostInterface", &web.interface));
    until(
        || agent.routes(),
        |routes| routes.len() == 4 && routes.iter().all(|it| it["installed"] == false),
    );
    assert!(web.try_ask(blue.frontend).is_err());

    lab.api.delete(&web.attachment);
    agent.wait_for_routes(2);
    assert_eq!(web.ask(blue.frontend).service, green.service);
    agent.assert_no_repairs();
}
