//! The CNIs, runtimes and kernels that people run, or stand-ins for them.

use std::io::{Read, Write};
use std::process::Command;

use lab::nri::{Plugin, Runtime, Sandbox};
use lab::objects::Object;
use lab::pods::route;
use lab::{Agent, Cni, Family, Family::V4, Lab, Node, PATIENCE, Pod, Wire, dns, until_eq};
use serde_json::json;

use super::with_runtime;
use crate::frames::Segment;
use crate::harness::{BINARY, scenarios};
use crate::hook::drop_everything;
use crate::probes::packets;
use crate::services::{Connection, assert_reset};

scenarios! {
    [Root, Program("tc")] =>
        pods_wired_as_by_each_cni_have_routes_with_nri,
        pods_wired_as_by_each_cni_have_routes_without_nri,
        the_status_decides_where_the_runtime_gives_no_addresses;
    [Root, Program("nft")] =>
        pods_with_their_own_stacks_consume_and_produce,
        a_local_producer_whose_socket_is_out_of_sight_gets_its_nodes_flows;
    [Root] => an_agent_that_has_not_synced_stops_holding_pods;
    [Root, Program("setarch")] => a_kernel_is_judged_by_what_it_has_and_not_by_its_number;
}

/// Two nodes, with a resolver on the first and a consumer on each.
struct Platform<'a> {
    lab: &'a Lab,
    has_nri: bool,
    agents: Vec<(Agent, Option<(Plugin, Runtime)>)>,
    /// The resolver comes first.
    pods: Vec<(usize, Pod)>,
    nodes: [Node; 2],
}

impl<'a> Platform<'a> {
    /// Runs the main scenarios. `finish` has each pod before the runtime or the API server tells of it.
    fn check(
        lab: &'a Lab,
        cni: Option<Cni>,
        has_nri: bool,
        mut finish: impl FnMut(&Node, &mut Pod),
    ) {
        eprintln!("{cni:?}, with NRI: {has_nri}");
        let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
        let outsides = nodes.each_ref().map(Node::with_outside);
        let route = lab.api.apply(&route("dns", "dns/resolver"));
        lab.api.apply_all([
            lab::pods::service("dns/resolver"),
            Object::new("v1", "Namespace", "shop"),
        ]);
        let mut platform = Self { lab, has_nri, agents: Vec::new(), pods: Vec::new(), nodes };
        platform.start_agents();
        for (place, key) in [(0, "dns/resolver"), (0, "shop/near"), (1, "shop/far")] {
            let mut pod = lab.starting_pod_on(&platform.nodes[place], cni, key, |pod| pod);
            finish(&platform.nodes[place], &mut pod);
            let (agent, runtime) = &mut platform.agents[place];
            match runtime {
                Some((plugin, _)) => plugin.run(&pod.sandbox),
                None => lab.api.set_status(pod.object()),
            }
            if key == "dns/resolver" {
                pod = pod.serving();
                lab.serve(key, &[(&pod, "ready")]);
            }
            if key == "dns/resolver" || !has_nri {
                agent.wait_for_pod(&pod, 1);
            }
            // With NRI, this is its first packet.
            pod.ask(V4.frontend());
            platform.pods.push((place, pod));
        }
        platform.assert_queries_answered();
        let connections = platform.connect();
        platform.start_agents();
        platform.assert_queries_answered();
        connections.iter().for_each(echo_in_bulk);
        lab.api.delete(&route);
        connections
            .iter()
            .flat_map(|connection| [&connection.client, &connection.server])
            .for_each(assert_reset);
        for (outside, family) in outsides.iter().zip(Family::BOTH) {
            assert_eq!(outside.leaks_to(family.frontend().ip()), 0);
        }
        drop((connections, outsides, platform));
        lab.reset();
    }

    fn start_agents(&mut self) {
        self.agents.clear();
        for (place, node) in self.nodes.iter().enumerate() {
            let here = self.pods.iter().filter(|(home, _)| *home == place);
            let running: Vec<_> = here.map(|(_, pod)| &pod.sandbox).collect();
            self.agents.push(match self.has_nri {
                true => {
                    let (agent, plugin, runtime) = with_runtime(self.lab, node, &running);
                    (agent, Some((plugin, runtime)))
                }
                false => (self.lab.pod_agent(node).start(), None),
            });
        }
    }

    fn assert_queries_answered(&self) {
        for (web, family) in self.consumers() {
            let answer =
                dns::ask(&web.udp(0, family.frontend()), dns::LARGE, PATIENCE / 4).unwrap();
            assert_eq!(answer.client.ip(), web.address(family));
            let stray = web.try_ask((family.frontend().ip(), 22).into());
            assert_eq!(stray.unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
        }
    }

    fn consumers(&self) -> impl Iterator<Item = (&Pod, Family)> {
        self.pods[1..].iter().flat_map(|(_, pod)| Family::BOTH.map(|family| (pod, family)))
    }

    fn connect(&mut self) -> Vec<Connection> {
        let (place, mut resolver) = self.pods.remove(0);
        resolver.servers.clear();
        let listeners = Family::BOTH.map(|family| resolver.listen(resolver.backend(family)));
        self.pods.insert(0, (place, resolver));
        let connections = self
            .consumers()
            .map(|(web, family)| Connection::open(web, family, &listeners[family as usize]))
            .collect();
        let (place, resolver) = self.pods.remove(0);
        resolver.netns.enter(|| listeners.map(lab::close));
        self.pods.insert(0, (place, resolver.serving()));
        connections
    }
}

fn echo_in_bulk(Connection { client, server }: &Connection) {
    let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 19).collect();
    for (mut from, mut to) in [(client, server), (server, client)] {
        let mut received = vec![0; data.len()];
        std::thread::scope(|scope| {
            scope.spawn(|| from.write_all(&data).unwrap());
            to.read_exact(&mut received).unwrap();
        });
        assert!(received == data);
    }
}

fn check_each_cni(lab: &Lab, has_nri: bool) {
    for cni in Cni::ALL {
        let mut programs = Vec::new();
        Platform::check(lab, Some(cni), has_nri, |node, pod| {
            // As under a policy that denies everything.
            let sides = [true, false].into_iter().filter(|_| cni == Cni::Cilium);
            programs.extend(
                sides.map(|side| node.netns.enter(|| drop_everything(&pod.interface, side))),
            );
        });
    }
}

fn pods_wired_as_by_each_cni_have_routes_with_nri(lab: &Lab) {
    check_each_cni(lab, true);
}

fn pods_wired_as_by_each_cni_have_routes_without_nri(lab: &Lab) {
    check_each_cni(lab, false);
}

fn pods_with_their_own_stacks_consume_and_produce(lab: &Lab) {
    for (has_nri, leaves_addresses) in [(true, false), (false, false), (true, true)] {
        Platform::check(lab, None, has_nri, |_, pod| {
            let addresses = pod.addresses();
            pod.workload.move_to_own_stack(addresses, leaves_addresses);
        });
    }
}

fn a_local_producer_whose_socket_is_out_of_sight_gets_its_nodes_flows(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
    let mut near = lab.pod(&nodes[0], "dns/near");
    let addresses = near.addresses();
    near.workload.move_to_own_stack(addresses, true);
    let (near, far) = (near.serving(), lab.pod(&nodes[1], "dns/far").serving());
    lab.serve("dns/resolver", &[(&near, "ready"), (&far, "ready")]);
    lab.api.apply(&route("dns", "dns/resolver"));
    let web = lab.pod(&nodes[0], "shop/web");
    let agents = nodes.each_ref().map(|node| lab.pod_agent(node).start());
    until_eq(|| agents[0].metric("serviceroute_tunnel_peers_unreachable"), 0.0);
    (0..30).for_each(|_| assert_eq!(web.ask(V4.frontend()).producer, "near"));
}

/// As containerd before 2.1, and on AWS, whose pods have a second veth.
fn the_status_decides_where_the_runtime_gives_no_addresses(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let resolver = lab.pod(&node, "dns/resolver").serving();
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    lab.api.apply_all([route("dns", "dns/resolver"), Object::new("v1", "Namespace", "shop")]);
    let (agent, mut plugin, _runtime) = with_runtime(lab, &node, &[]);
    let web = lab.starting_pod_on(&node, Some(Cni::Aws), "shop/web", |pod| pod);
    let sandbox = Sandbox { pod: web.object().clone().without("/status"), ..web.sandbox.clone() };
    plugin.run(&sandbox);
    Family::BOTH.into_iter().for_each(|family| _ = web.ask(family.frontend()));

    lab.api.set_status(web.object());
    web.netns.ip("address add 10.77.0.1/32 dev eth0");
    drop(agent);
    let (agent, _plugin, _runtime) = with_runtime(lab, &node, &[&sandbox]);
    Wire::open(&web.netns, "eth0")
        .send(&Segment::Udp.frame([([10, 77, 0, 1], 4000).into(), V4.frontend()], b""));
    until_eq(|| packets(&agent, "bad_source"), 1.0);
    web.ask(V4.frontend());
}

fn an_agent_that_has_not_synced_stops_holding_pods(lab: &Lab) {
    let (node, runtime) = (lab.pod_node("node-a"), Runtime::listen(lab.path("nri.sock")));
    let forbidden =
        lab.control_plane.kubeconfig_with(lab.control_plane.address, json!({"token": "tenant"}));
    let agent = lab
        .pod_agent(&node)
        .kubeconfig(forbidden)
        .env("SERVICEROUTE_NRI_SOCKET", &runtime.socket)
        .spawn();
    let (mut plugin, pod) = (runtime.accept(&[]), lab.starting_pod(&node, "shop/web", |pod| pod));
    (0..20).for_each(|_| plugin.run(&pod.sandbox));
    // Four waited for as long as any does, or fewer on a busy machine, and the rest not at all.
    let quick = agent.metric(r#"serviceroute_pod_start_held_seconds_bucket{le="0.25"}"#);
    assert!((16.0..20.0).contains(&quick), "{quick}");
}

fn a_kernel_is_judged_by_what_it_has_and_not_by_its_number(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let (resolver, web) = (lab.pod(&node, "dns/resolver").serving(), lab.pod(&node, "shop/web"));
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    lab.api.apply(&route("dns", "dns/resolver"));
    assert!(
        lab::run(Command::new("setarch").args(["--uname-2.6", "uname", "-r"])).starts_with("2.6.")
    );
    let _agent = lab.pod_agent(&node).launched_by(&["setarch", "--uname-2.6", BINARY]).start();
    web.ask(V4.frontend());
}
