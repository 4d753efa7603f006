//! The producer's node checks what the tunnel brings, and says when it cannot deliver.

use std::time::Duration;

use lab::{Family::V4, Lab, PATIENCE, Signal, Traffic, Wire, dns, until, until_eq};

use super::{CLEAR, capture_request, replay};
use crate::harness::scenarios;
use crate::probes::expect;
use crate::site::{Member, Site, Source};

scenarios! {
    [Root, Program("ethtool"), Program("nft")] => a_captured_packet_opens_no_other_port_from_nowhere_else_and_ends_with_its_route;
    [Root] =>
        a_producer_that_its_agent_does_not_know_costs_no_query,
        a_crashed_producer_on_another_node_costs_no_request_and_is_used_again,
        the_only_producers_crash_is_a_refusal,
        a_rollout_behind_a_stalled_agent_costs_no_query;
}

fn a_captured_packet_opens_no_other_port_from_nowhere_else_and_ends_with_its_route(lab: &Lab) {
    /// In the UDP header of the packet within.
    const DESTINATION_PORT: usize = 8 + 14 + 20 + 2;
    const CHECKSUM: usize = DESTINATION_PORT + 4;
    for source in [Source::Pods, Source::Vxlan] {
        let (mut site, stranger) = (Site::new(lab, source), lab.node("no-node"));
        site.start(&[CLEAR]);
        let (mut producer, web) = (site.producer(0, "resolver"), site.consumer(1, "web"));
        site.settle();
        producer.servers.clear();
        let backend = producer.backend(V4);
        let servers = [backend.port(), 22].map(|port| producer.bind((backend.ip(), port).into()));
        web.disable_offloads();
        let wire = Wire::open(&site.nodes[1].netns, "eth0");
        web.udp(0, V4.frontend()).send(&[0; 64]).unwrap();
        let genuine = capture_request(&wire);
        servers[0].recv(&mut [0; 64]).unwrap();
        let is_stopped = |packet: &[u8], from: &lab::Netns, outcome| {
            let before = site.packets(outcome);
            replay(packet, from, &site.nodes[0]);
            until_eq(|| site.packets(outcome), before + 1.0);
        };

        let mut to_another_port = genuine.clone();
        to_another_port[DESTINATION_PORT..][..2].copy_from_slice(&22u16.to_be_bytes());
        to_another_port[CHECKSUM..][..2].fill(0);
        is_stopped(&to_another_port, &site.nodes[1].netns, "not_allowed");
        is_stopped(&genuine, &stranger.netns, "bad_sender");
        // Its node would give it a node's address.
        site.nodes[1].netns.run("nft add table ip cni ; add chain ip cni out { type nat hook postrouting priority 100 ; } ; add rule ip cni out oifname eth0 udp dport 8479 masquerade");
        is_stopped(&genuine, &web.netns, "bad_sender");
        site.grants.iter().for_each(|grant| lab.api.delete(grant));
        site.settle();
        is_stopped(&genuine, &site.nodes[1].netns, "not_allowed");

        for server in servers {
            server.set_nonblocking(true).unwrap();
            assert!(server.recv(&mut [0; 64]).is_err());
        }
        drop((wire, web, producer, stranger, site));
        lab.reset();
    }
}

/// The consumer is on the second node, and a producer on the first.
fn remote_site(lab: &Lab) -> (Site<'_>, Member, Member) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let (producer, web) = (site.producer(0, "first"), site.consumer(1, "web"));
    site.settle();
    (site, producer, web)
}

fn wait_for_producers(site: &Site<'_>, count: usize) {
    let consumers_agent = site.agents.last().unwrap();
    until(
        || consumers_agent.pod_routes(),
        |routes| routes.iter().all(|route| route["producers"] == count),
    );
}

/// Who answered each of 100 queries and 100 connections, none of which may fail.
#[track_caller]
fn answerers(web: &Member) -> Vec<String> {
    let connect = || dns::ask_over(&mut web.connect(V4.frontend(), PATIENCE).unwrap()).unwrap();
    let mut names: Vec<_> =
        (0..100).flat_map(|_| [web.ask(V4.frontend()).producer, connect().producer]).collect();
    names.sort();
    names.dedup();
    names
}

fn a_producer_that_its_agent_does_not_know_costs_no_query(lab: &Lab) {
    let (mut site, _first, web) = remote_site(lab);
    site.agents.remove(0).process.signal(Signal::SIGTERM);
    let _second = site.producer(0, "second");
    wait_for_producers(&site, 2);
    assert_eq!(answerers(&web), ["first"]);
    assert!(site.packets("returned") > 0.0);

    site.agents.insert(0, site.setup(0).start());
    until_eq(|| answerers(&web), ["first", "second"]);
    expect(&site, "status", 0, "Nothing is wrong");
}

fn a_crashed_producer_on_another_node_costs_no_request_and_is_used_again(lab: &Lab) {
    let (site, _first, web) = remote_site(lab);
    let mut second = site.producer(0, "second");
    site.settle();
    assert_eq!(answerers(&web), ["first", "second"]);
    second.servers.clear();
    assert_eq!(answerers(&web), ["first"]);

    let _servers = dns::Resolver::start(&second, "second", second.backend(V4));
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(answerers(&web), ["first", "second"]);
}

fn the_only_producers_crash_is_a_refusal(lab: &Lab) {
    let (_site, mut producer, web) = remote_site(lab);
    answerers(&web);
    producer.servers.clear();
    let errors = [
        dns::ask(&web.new_udp(V4.frontend()), dns::WHOAMI, PATIENCE).unwrap_err(),
        web.connect(V4.frontend(), PATIENCE).unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.kind()), [std::io::ErrorKind::ConnectionRefused; 2]);
}

/// The consumer's node hears of the new producer, and of the old one's end, well before their own node does.
fn a_rollout_behind_a_stalled_agent_costs_no_query(lab: &Lab) {
    let (site, first, web) = remote_site(lab);
    let traffic = Traffic::from_new_ports(&web, V4.frontend());
    site.agents[0].process.signal(Signal::SIGSTOP);
    let _second = site.producer(0, "second");
    wait_for_producers(&site, 2);
    site.terminate(&first);
    wait_for_producers(&site, 1);
    assert_eq!(traffic.next(50), ["first"]);
    site.agents[0].process.signal(Signal::SIGCONT);
    until_eq(|| traffic.next(20), ["second"]);
    traffic.assert_none_lost();
}
