//! The tunnel's token, its Secret, its device and its checks.

use std::net::UdpSocket;

use lab::objects::Object;
use lab::pods::{route, service, slices};
use lab::{Family::V4, Lab, Traffic, Wire, until, until_eq};
use serde_json::json;

use crate::boundary::{CLEAR, VXLAN, capture_request, record, secret};
use crate::harness::{BINARY, scenarios};
use crate::probes::expect;
use crate::site::{Site, Source};

scenarios! {
    [Root] =>
        rotating_the_secret_loses_no_packet,
        agents_may_read_no_other_secret,
        a_lease_is_not_written_to_say_the_same_again,
        the_port_can_be_changed;
    [Root, Program("nft")] => cleanup_removes_the_devices_and_the_fence, new_flows_leave_a_silent_node_but_not_one_whose_agent_restarts;
    [Root, Program("ethtool")] => a_packet_with_any_bit_of_its_token_wrong_reaches_nobody;
}

fn the_port_can_be_changed(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    let (_producer, web) = (site.producer(0, "resolver"), site.consumer(1, "web"));
    for port in [8479u16, 9000] {
        site.start(&[&format!("--tunnel-port={port}"), CLEAR]);
        site.settle();
        let wire = Wire::open(&site.nodes[1].netns, "eth0");
        let answer = web.ask(V4.frontend());
        assert_eq!(answer.producer, "resolver");
        wire.capture(|frame| frame.len() > VXLAN + 50 && frame[36..38] == port.to_be_bytes());
    }
}

/// It names only the first 64 silent peers.
fn a_lease_is_not_written_to_say_the_same_again(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let (near, _web) = (lab.pod(&node, "dns/near"), lab.pod(&node, "shop/web"));
    let far_pod = |number| {
        let name = format!("silent-{number}");
        lab.api.apply(&record(&name).set("/spec/addresses", [format!("10.200.0.{number}")]));
        let addresses = [format!("10.201.0.{number}"), format!("fd45::{number}")];
        lab::builtin::pod(&format!("dns/{name}"), &[&addresses[0], &addresses[1]])
            .set("/spec/nodeName", name)
    };
    let pods: Vec<_> = [near.object().clone()].into_iter().chain((10..80).map(far_pod)).collect();
    let service = lab.api.apply(&service("dns/resolver"));
    lab.api.apply(&route("dns", "dns/resolver").set("/spec/to/locality", "Any"));
    let agent = lab.pod_agent(&node).start();
    let serve = |silent: usize| {
        let entries: Vec<_> = pods[..=silent].iter().map(|pod| (pod, "ready")).collect();
        lab.api.apply_all(slices(&service, &entries));
        until_eq(|| agent.metric("serviceroute_tunnel_peers_unreachable"), silent as f64);
        std::thread::sleep(std::time::Duration::from_secs(1));
        agent.metric("serviceroute_lease_writes_total")
    };
    let writes = [70, 69, 68, 67, 66, 65, 2].map(serve);
    // One may be a renewal, and one the late end of the first change.
    assert!(writes[5] <= writes[0] + 2.0, "{writes:?}");
    until(|| agent.metric("serviceroute_lease_writes_total"), |&now| now > writes[5]);
}

fn rotating_the_secret_loses_no_packet() {
    let lab = &Lab::start(BINARY);
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[CLEAR]);
    let (_producer, web) = (site.producer(0, "resolver"), site.consumer(1, "web"));
    site.settle();
    let traffic = [Traffic::from_new_ports(&web, V4.frontend()), Traffic::tcp(&web, V4.frontend())];
    let tag = || capture_request(&Wire::open(&site.nodes[1].netns, "eth0"))[4..7].to_vec();
    for rotate in [
        &(|| {
            lab.api.patch(
                &secret(),
                "",
                json!({"stringData": {"key": "another secret of enough length"}}),
            )
        }) as &dyn Fn(),
        &|| lab.api.delete(&secret()),
    ] {
        let old = tag();
        rotate();
        until(tag, |new| *new != old);
    }
    lab.api.patch(&secret(), "", json!({"stringData": {"key": "short"}}));
    until(|| site.agents[0].process.log(), |log| log.contains("at least 16 bytes"));
    traffic.into_iter().for_each(Traffic::assert_none_lost);
    assert_eq!(site.packets("bad_token"), 0.0);
}

fn a_packet_with_any_bit_of_its_token_wrong_reaches_nobody(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[CLEAR]);
    let (mut producer, web) = (site.producer(0, "resolver"), site.consumer(1, "web"));
    site.settle();
    producer.servers.clear();
    let server = producer.bind(producer.backend(V4));
    web.disable_offloads();
    let wire = Wire::open(&site.nodes[1].netns, "eth0");
    web.udp(0, V4.frontend()).send(&[0; 64]).unwrap();
    let genuine = capture_request(&wire);
    server.recv(&mut [0; 64]).unwrap();

    // As a process on the node's own network could send it.
    let socket = site.nodes[1].netns.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let send = |packet: &[u8]| socket.send_to(packet, (site.nodes[0].address, 8479)).unwrap();
    // The two bits left out say what a TCP segment has to do with a PROXY protocol header.
    let (tag, mask) = (4 * 8..4 * 8 + 22, 8 * 8 + 3..16 * 8);
    for bit in tag.chain([8 * 8]).chain(mask) {
        let mut forged = genuine.clone();
        forged[bit / 8] ^= 0x80 >> (bit % 8);
        send(&forged);
    }
    until_eq(|| site.packets("bad_token") + site.packets("not_allowed"), 22.0 + 62.0);
    send(&genuine);
    server.recv(&mut [0; 64]).unwrap();
    server.set_nonblocking(true).unwrap();
    assert!(server.recv(&mut [0; 64]).is_err());
}

fn agents_may_read_no_other_secret(lab: &Lab) {
    let other = lab.api.apply(&Object::new("v1", "Secret", "serviceroute-system/other"));
    for path in [&other.path(), "/api/v1/namespaces/serviceroute-system/secrets"] {
        assert_eq!(lab.api.as_account("agent").request("GET", path, None).unwrap_err().code, 403);
    }
}

fn cleanup_removes_the_devices_and_the_fence(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let links = || node.netns.run("ip -brief link").lines().count();
    let untouched = links();
    lab.api.apply(&lab::pods::route("dns", "dns/resolver"));
    let agent = lab.pod_agent(&node).start();
    until_eq(|| node.netns.run("nft list tables"), "table inet serviceroute\n");
    drop(agent);
    assert!(links() > untouched);
    node.netns
        .enter(|| lab::run(lab.serviceroute().args(["cleanup", "--pin-dir"]).arg(node.pin_dir())));
    assert_eq!((links(), &*node.netns.run("nft list tables")), (untouched, ""));
}

fn new_flows_leave_a_silent_node_but_not_one_whose_agent_restarts(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    lab.api.apply(&site.grants[0].clone().set("/spec/to/locality", "Any"));
    site.start(&[CLEAR]);
    let (mut near, _far, web) =
        (site.producer(0, "near"), site.producer(1, "far"), site.consumer(0, "web"));
    site.settle();
    let answering = || {
        (0..40)
            .map(|_| web.try_ask(V4.frontend()).ok().map(|it| it.producer))
            .collect::<std::collections::BTreeSet<_>>()
    };
    let both = [Some("far".into()), Some("near".into())].into();

    site.agents.pop();
    let checks = site.packets("peer_check");
    until(|| site.packets("peer_check"), |&now| now >= checks + 8.0);
    assert_eq!(
        (answering(), site.agents[0].metric("serviceroute_tunnel_peers_unreachable")),
        (Clone::clone(&both), 0.0)
    );
    site.agents.push(site.setup(1).flag(CLEAR).start());

    site.nodes[1].netns.run("nft add table inet wall ; add chain inet wall arriving { type filter hook input priority 0 ; } ; add rule inet wall arriving udp dport 8479 drop");
    until_eq(|| site.agents[0].metric("serviceroute_tunnel_peers_unreachable"), 1.0);
    assert_eq!(answering(), [Some("near".into())].into());
    expect(
        &site,
        "status",
        1,
        "node node-a: no answer through the tunnel from node-b; is UDP port 8479 open",
    );
    site.dismiss(&near);
    expect(
        &site,
        "wait csvcroute/dns --timeout=0s",
        1,
        "node node-b does not answer through the tunnel",
    );

    site.nodes[1].netns.run("nft delete table inet wall");
    near.servers.clear();
    let _near = site.serve(near);
    until_eq(answering, both);
    expect(&site, "status", 0, "Nothing is wrong");
}
