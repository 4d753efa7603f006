//! What connections between nodes survive.

use std::collections::HashSet;

use lab::objects::Object;
use lab::{Family::V4, Lab, PATIENCE, Traffic, until, until_eq};

use super::{Connection, apply_fully, apply_on, pod_site};
use crate::harness::scenarios;
use crate::hook::pinned_map;
use crate::probes::let_writes_settle;
use crate::site::{Site, Source};

scenarios! {
    [Root] =>
        connections_outlive_an_absent_node_object,
        connections_outlive_a_change_of_either_nodes_address,
        the_tunnels_device_is_raised_again,
        a_peers_address_is_written_again_after_a_failure;
    [Root, Program("nft")] => the_tunnel_takes_few_entries_of_conntrack;
}

fn connections_outlive_an_absent_node_object(lab: &Lab) {
    let mut site = pod_site(lab);
    let (mut producer, web) = (site.producer(0, "resolver"), [site.consumer(1, "web")]);
    site.settle();
    let busy = Traffic::tcp(&web[0], V4.frontend());
    let idle = Connection::open_all(&mut producer, &web);
    for node in [0, 1] {
        let name = &site.nodes[node].name.clone();
        apply_on(&site.agents[node..=node], "Node", || {
            lab.api.delete(&Object::new("v1", "Node", name))
        });
        // As the garbage collector does.
        apply_fully(&site, "ServiceRouteNode", || lab.api.delete(&crate::boundary::record(name)));
        busy.check();
        site.start(&[]);
        let_writes_settle(&site.agents);
        idle.iter().for_each(Connection::assert_open);
        lab.register(&site.nodes[node], site.nodes[node].address.into());
        lab::eventually(|| lab.api.request("GET", &crate::boundary::record(name).path(), None));
        site.settle();
    }
    busy.assert_none_lost();
}

fn connections_outlive_a_change_of_either_nodes_address(lab: &Lab) {
    for source in [Source::Pods, Source::Vxlan] {
        let mut site = Site::new(lab, source);
        // The tunnel gets a network of its own, since the agents keep theirs to the API server.
        let readdress = |site: &Site<'_>, node: usize, number: u8| {
            let node = &site.nodes[node];
            node.netns.ip(&format!(
                "address flush dev {0} to 10.96.0.0/16\naddress add 10.96.0.{number}/16 dev {0}",
                lab::Node::FABRIC
            ));
            lab.register(node, [10, 96, 0, number].into());
        };
        [0, 1].into_iter().for_each(|node| readdress(&site, node, node as u8 + 1));
        site.start(&[]);
        let (mut producer, web) = (site.producer(0, "resolver"), [site.consumer(1, "web")]);
        site.settle();
        let busy = Traffic::tcp(&web[0], V4.frontend());
        let readers = Connection::open_all(&mut producer, &web);
        for node in [1, 0] {
            readdress(&site, node, node as u8 + 11);
            readers.iter().for_each(Connection::assert_open);
        }
        busy.assert_none_lost();
        drop((readers, web, producer, site));
        lab.reset();
    }
}

fn the_tunnels_device_is_raised_again(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&["--audit-interval=0s"]);
    let (_producer, web) = (site.producer(0, "resolver"), site.consumer(1, "web"));
    site.settle();
    for (node, damage) in site
        .nodes
        .iter()
        .zip(["set serviceroute0 down", "delete serviceroute0"])
        .chain(site.nodes.iter().skip(1).zip(["set serviceroute0 down"]))
    {
        node.netns.ip(&format!("link {damage}"));
        lab::within(PATIENCE / 4, || web.try_ask(V4.frontend()));
    }
}

fn a_peers_address_is_written_again_after_a_failure(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    lab.api.delete(&Object::new("v1", "Node", "node-a"));
    site.start(&["--audit-interval=0s"]);
    let (_producer, web) = (site.producer(0, "resolver"), site.consumer(1, "web"));
    let mut nodes = pinned_map::<8, 32>(&site.nodes[1], "nodes");
    let junk = (1u64..)
        .map(u64::to_ne_bytes)
        .take_while(|key| nodes.insert(key, [0; 32], 0).is_ok())
        .collect::<Vec<_>>();
    lab.register(&site.nodes[0], site.nodes[0].address.into());
    until(|| site.agents[1].process.log(), |log| log.contains("cannot enter a node's address"));
    assert!(web.try_ask(V4.frontend()).is_err());
    junk.iter().for_each(|key| nodes.remove(key).unwrap());
    lab::within(PATIENCE / 4, || web.try_ask(V4.frontend()));
}

fn the_tunnel_takes_few_entries_of_conntrack(lab: &Lab) {
    let site = pod_site(lab);
    let (_producer, web) = (site.producer(0, "resolver"), site.consumer(1, "web"));
    site.settle();
    let node = &site.nodes[1].netns;
    node.run("nft add table inet track ; add chain inet track in { type filter hook input priority 0 ; } ; add rule inet track in ct state new counter");
    (0..1_000).for_each(|_| _ = web.ask(V4.frontend()));
    until_eq(|| site.packets("reply"), 2_000.0);
    let table =
        node.enter(|| std::fs::read_to_string("/proc/thread-self/net/nf_conntrack")).unwrap();
    let entries: HashSet<_> = table.lines().filter(|line| line.contains("dport=8479")).collect();
    // Each direction has 32 ports, and the checks one more.
    assert!((32..=2 * 33).contains(&entries.len()), "{}", entries.len());
}
