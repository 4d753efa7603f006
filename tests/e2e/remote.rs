//! Real packets between nodes.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::process::Command;
use std::thread;

use lab::dns::{self, LARGE};
use lab::objects::{attachment, vrf};
use lab::{Agent, Family, Family::V6, Instance, Lab, Node, PATIENCE, Process, Tenant, Wire};
use lab::{until, until_eq};

use crate::harness::scenarios;

scenarios! {
    [Root] =>
        traffic_crosses_nodes,
        traffic_crosses_nodes_through_a_tap,
        a_sender_adapts_to_a_small_fabric,
        a_missing_sid_or_fabric_is_explained_and_costs_one_consumer;
    [Root, Program("ethtool")] =>
        traffic_crosses_nodes_without_offloads,
        a_sender_adapts_to_a_small_fabric_without_offloads,
        a_wrapped_packet_needs_its_grant_its_source_and_the_fabric;
    [Root, Program("dig"), Program("dnsmasq")] =>
        dig_asks_dnsmasq;
}

/// A resolver on one node and a consumer of each family on another.
struct TwoNodes {
    agents: [Agent; 2],
    consumers: [(Tenant, Instance); 2],
    resolver: Instance,
    nodes: [Node; 2],
}

impl TwoNodes {
    fn new(lab: &Lab) -> Self {
        Self::with(lab, Lab::consumer)
    }

    fn with(lab: &Lab, consumer: impl Fn(&Lab, &Node, &str, &Tenant) -> Instance) -> Self {
        let nodes = ["node-a", "node-b"].map(|name| lab.node(name));
        let tenants = [lab.tenant("blue", 1, Family::V6), lab.tenant("green", 2, Family::V4)];
        let resolver = lab.resolver(&nodes[0], "resolver", &tenants.each_ref());
        let consumers = tenants.map(|tenant| {
            let web = consumer(lab, &nodes[1], "web", &tenant);
            (tenant, web)
        });
        let agents = nodes.each_ref().map(|node| lab.agent(node).start());
        Self { agents, consumers, resolver, nodes }
    }

    fn without_offloads(self) -> Self {
        self.nodes.iter().for_each(Node::disable_offloads);
        self.consumers.iter().for_each(|(_, web)| web.disable_offloads());
        self.resolver.disable_offloads();
        self
    }

    fn with_fabric_mtu(self, mtu: u32) -> Self {
        for node in &self.nodes {
            node.netns.ip(&format!("link set {} mtu {mtu}", Node::FABRIC));
        }
        // An audit comes after the agent has seen the change.
        self.agents.iter().for_each(Agent::assert_no_repairs);
        self
    }

    fn check_queries(&self) {
        for (tenant, web) in &self.consumers {
            let socket = web.udp(0, tenant.frontend);
            let answer = dns::ask(&socket, LARGE, PATIENCE).unwrap();
            assert_eq!(
                (answer.service, answer.client),
                (tenant.service, socket.local_addr().unwrap())
            );
        }
    }

    /// Sends 4 MB and has it sent back.
    fn check_bulk_transfers(&mut self) {
        self.resolver.servers.clear();
        let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u64(..).to_le_bytes())
            .take(1 << 19)
            .flatten()
            .collect();
        for (tenant, web) in &self.consumers {
            let listener = self.resolver.listen(tenant.service);
            let mut client = web.connect(tenant.frontend, PATIENCE).unwrap();
            let echo = thread::spawn(move || {
                let (mut stream, mut received) = (listener.accept()?.0, Vec::new());
                stream.read_to_end(&mut received)?;
                stream.write_all(&received)
            });
            client.write_all(&data).unwrap();
            client.shutdown(Shutdown::Write).unwrap();
            let mut returned = Vec::new();
            client.read_to_end(&mut returned).unwrap();
            assert!(returned == data, "{} of {} bytes came back", returned.len(), data.len());
            echo.join().unwrap().unwrap();
        }
    }

    fn check_adapting(&mut self) {
        // Over IPv6 the first large answer is refused, which teaches the resolver to cut the next one
        // smaller. Over IPv4 the node cuts it.
        for (tenant, web) in &self.consumers {
            let socket = web.udp(0, tenant.frontend);
            if let SocketAddr::V6(client) = socket.local_addr().unwrap() {
                socket.send(&dns::question(LARGE)).unwrap();
                let path = || self.resolver.netns.run(&format!("ip route get {}", client.ip()));
                until(path, |route| route.contains(" mtu "));
            }
            dns::ask(&socket, LARGE, PATIENCE / 4).expect("one answer too many was lost");
        }
        self.resolver.netns.run("ip -4 route flush cache");
        self.resolver.netns.run("ip -6 route flush cache");
        self.check_bulk_transfers();
        for agent in &self.agents {
            assert!(agent.metric(r#"serviceroute_packets_total{outcome="too_big"}"#) >= 2.0);
        }
    }
}

fn traffic_crosses_nodes(lab: &Lab) {
    let mut cell = TwoNodes::new(lab);
    cell.check_queries();
    cell.check_bulk_transfers();
    for (agent, kind) in cell.agents.iter().zip(["RemoteProducer", "RemoteConsumer"]) {
        assert_eq!(
            agent.metric(&format!(r#"serviceroute_routes{{kind="{kind}",installed="true"}}"#)),
            4.0
        );
        assert!(agent.routes().iter().all(|route| route["packets"]["replies"].as_u64() > Some(0)));
        agent.assert_no_repairs();
    }
}

fn traffic_crosses_nodes_without_offloads(lab: &Lab) {
    let mut cell = TwoNodes::new(lab).without_offloads();
    cell.check_queries();
    cell.check_bulk_transfers();
}

fn traffic_crosses_nodes_through_a_tap(lab: &Lab) {
    let mut cell = TwoNodes::with(lab, |lab, node, name, tenant| {
        let attachment = attachment(name, &tenant.vpc, &node.name).consumer();
        lab.publish(node, &tenant.vpc, &attachment, node.machine(&attachment), Vec::new())
    });
    cell.check_queries();
    cell.check_bulk_transfers();
}

fn a_sender_adapts_to_a_small_fabric(lab: &Lab) {
    TwoNodes::new(lab).with_fabric_mtu(1500).check_adapting();
}

fn a_sender_adapts_to_a_small_fabric_without_offloads(lab: &Lab) {
    TwoNodes::new(lab).without_offloads().with_fabric_mtu(1400).check_adapting();
}

fn a_wrapped_packet_needs_its_grant_its_source_and_the_fabric(lab: &Lab) {
    const NEXT_HEADER: usize = 14 + 6;
    const SOURCE_NODE: usize = 14 + 8 + 7;
    const GRANT: usize = 14 + 24 + 14;
    const INNER_PORT: usize = 14 + 40 + 40 + 3;
    let mut cell = TwoNodes::new(lab).without_offloads();
    cell.resolver.servers.clear();
    let (blue, web) = &cell.consumers[0];
    let server = cell.resolver.bind(blue.service);
    let receive = || server.recv(&mut [0; 64]);
    let fabric = Wire::open(&cell.nodes[1].netns, Node::FABRIC);
    web.udp(0, blue.frontend).send(b"hello").unwrap();
    let genuine = fabric.capture(|frame| frame.get(NEXT_HEADER) == Some(&41));
    receive().unwrap();

    let refusals =
        |agent: &Agent| agent.metric(r#"serviceroute_packets_total{outcome="bad_grant"}"#);
    for byte in [SOURCE_NODE, GRANT, INNER_PORT] {
        let mut altered = genuine.clone();
        altered[byte] ^= 4;
        fabric.send(&altered);
    }
    until_eq(|| refusals(&cell.agents[0]), 3.0);
    for (workload, agent, total) in
        [(&cell.resolver, &cell.agents[0], 4.0), (web, &cell.agents[1], 1.0)]
    {
        Wire::open(&workload.netns, "eth0").send(&genuine);
        until_eq(|| refusals(agent), total);
    }

    // Of them all, only the unaltered copy on the fabric arrives.
    fabric.send(&genuine);
    receive().unwrap();
    server.set_nonblocking(true).unwrap();
    assert!(receive().is_err());
}

fn a_missing_sid_or_fabric_is_explained_and_costs_one_consumer(lab: &Lab) {
    let TwoNodes { agents: [_producing, consuming], consumers, nodes, resolver: _resolver } =
        TwoNodes::new(lab);
    let [(blue, _), (green, green_web)] = &consumers;

    lab.api.delete(&vrf(&blue.vpc, "node-b"));
    until_eq(
        || consuming.metric(r#"serviceroute_unserved_consumers{reason="SIDUnavailable"}"#),
        2.0,
    );
    green_web.ask(green.frontend);

    drop(consuming);
    let without_fabric = lab.agent(&nodes[1]).flag("--fabric-interface=").start();
    assert!(without_fabric.routes()[0]["why"].as_str().unwrap().contains("--fabric-interface"));
}

fn dig_asks_dnsmasq(lab: &Lab) {
    let mut cell = TwoNodes::new(lab);
    cell.resolver.servers.clear();
    let local = lab.consumer(&cell.nodes[0], "near", &cell.consumers[0].0);
    cell.agents[0].wait_for(&local.attachment);
    let text = vec!["x".repeat(250); 12];
    let mut dnsmasq = Command::new("dnsmasq");
    dnsmasq.args(["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"]);
    dnsmasq.args(["--edns-packet-max=4096", &format!("--txt-record={LARGE},{}", text.join(","))]);
    let dnsmasq =
        cell.resolver.netns.enter(|| Process::spawn(&mut dnsmasq, lab.path("dnsmasq.log")));
    until(|| dnsmasq.log(), |log| log.contains("started"));

    let remote = cell.consumers.iter().map(|(tenant, web)| (tenant.frontend, web));
    for (frontend, web) in remote.chain([(V6.frontend(), &local)]) {
        for transport in ["+notcp +ignore +bufsize=4096", "+tcp"] {
            let answer = web.netns.run(&format!(
                "dig @{} {LARGE} TXT +short +tries=1 +time=10 {transport}",
                frontend.ip()
            ));
            assert_eq!(
                answer.trim(),
                format!(r#""{}""#, text.join(r#"" ""#)),
                "{frontend} {transport}"
            );
        }
    }
}
