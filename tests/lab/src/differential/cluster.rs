//! Three nodes with agents, the slice controller, and kube-proxy on the client's node.

use std::cell::Cell;
use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Value, json};

use super::sockets::Backend;
use crate::objects::Object;
use crate::pods::route;
use crate::{Agent, Family, Lab, Node, Pod, Process, assets, eventually, kube_proxy, until_eq};

/// What each backend listens on, by the name of its container's port.
pub const TARGETS: [(&str, u16); 2] = [("main", 5353), ("other", 5354)];
pub const ZONE: &str = "topology.kubernetes.io/zone";
const CLUSTER_IP: [u8; 4] = [10, 96, 0, 53];
const SENTINEL_IP: [u8; 4] = [10, 96, 0, 54];

pub struct Cluster<'a> {
    pub lab: &'a Lab,
    pub service: Object,
    pub backends: Vec<Backend>,
    pub client: Pod,
    /// It is behind a second Service, whose changes show when earlier ones have been applied.
    sentinel: Backend,
    sentinel_target: Cell<usize>,
    agents: [Agent; 3],
    _others: [Process; 2],
    pub nodes: [Node; 3],
}

fn service(name: &str, address: [u8; 4], target: u16) -> Object {
    let port = |name, protocol| json!({"name": name, "protocol": protocol, "port": 53, "targetPort": target});
    let spec = json!({
        "clusterIP": std::net::Ipv4Addr::from(address),
        "selector": {"app": name},
        "ports": [port("udp", "UDP"), port("tcp", "TCP")],
    });
    Object::new("v1", "Service", &format!("dns/{name}")).set("/spec", spec)
}

impl<'a> Cluster<'a> {
    pub fn start(lab: &'a Lab) -> Self {
        let nodes = ["node-a", "node-b", "node-c"].map(|name| kube_proxy::node(lab, name));
        for (node, zone) in nodes.iter().zip(["east", "east", "west"]) {
            // The controller makes hints for `topology-mode` from ready nodes' processors.
            let status = json!({"allocatable": {"cpu": "1"}, "conditions": [{"type": "Ready", "status": "True"}]});
            let object = Object::new("v1", "Node", &node.name);
            lab.api.patch(&object, "/status", json!({"status": status}));
            lab.api.patch(&object, "", json!({"metadata": {"labels": {ZONE: zone}}}));
            for other in nodes.iter().filter(|other| other.id != node.id) {
                node.netns.ip(&format!(
                    "route add 10.{}.0.0/16 via {}",
                    100 + other.id,
                    other.address
                ));
            }
        }
        let mut controller = Command::new(assets::program("kube-controller-manager"));
        controller.args([
            "--controllers=endpointslice-controller",
            "--leader-elect=false",
            "--secure-port=0",
        ]);
        // Small slices, so that entries move between them.
        controller.args([
            "--max-endpoints-per-slice=2",
            "--concurrent-service-endpoint-syncs=1",
            "--kube-api-qps=500",
        ]);
        controller.arg("--kubeconfig").arg(lab.control_plane.kubeconfig("admin"));
        let controller = Process::spawn(&mut controller, lab.path("controller.log"));
        let proxy =
            kube_proxy::start(lab, &nodes[0], "nftables", &["--iptables-min-sync-period=0s"]);

        let only_ipv4 = |route: Object, address: SocketAddr| {
            route.set("/spec/addresses", [address.ip()]).set("/spec/to/locality", "Any")
        };
        let frontends = [Self::ways()[0], Self::sentinel_ways()[0]];
        lab.api.apply_all([
            only_ipv4(route("dns", "dns/resolver"), frontends[0]),
            only_ipv4(route("sentinel", "dns/sentinel"), frontends[1]),
        ]);
        let backends = [0, 0, 1, 2].map(|node| Backend::start(lab, &nodes[node], "resolver"));
        Self {
            lab,
            service: lab.api.apply(&service("resolver", CLUSTER_IP, TARGETS[0].1)),
            backends: backends.into(),
            client: lab.pod(&nodes[0], "shop/client"),
            sentinel: Backend::start(lab, &nodes[0], "sentinel"),
            sentinel_target: Cell::new(0),
            agents: nodes.each_ref().map(|node| lab.pod_agent(node).start()),
            _others: [controller, proxy],
            nodes,
        }
    }

    /// By the route, and by kube-proxy.
    pub fn ways() -> [SocketAddr; 2] {
        [Family::V4.frontend(), (CLUSTER_IP, 53).into()]
    }

    fn sentinel_ways() -> [SocketAddr; 2] {
        [([198, 18, 0, 54], 53).into(), (SENTINEL_IP, 53).into()]
    }

    /// Returns once the slices have stopped changing, and both implementations have applied them.
    pub fn settle(&self) {
        // A controller that is slow to notice a deletion also leaves the slices unchanged.
        let is_alive = |entry: &Value| {
            self.backends.iter().any(|backend| entry["targetRef"]["name"] == backend.name())
        };
        crate::until(
            || self.slices(),
            |slices| {
                slices
                    .iter()
                    .flat_map(|slice| slice["endpoints"].as_array())
                    .flatten()
                    .all(is_alive)
            },
        );
        let mut last = Vec::new();
        eventually(|| {
            let before = std::mem::replace(&mut last, self.slices());
            self.pass_sentinel();
            (before == last && last == self.slices())
                .then_some(())
                .ok_or("the slices keep changing")
        });
        until_eq(|| self.agents[0].metric("serviceroute_tunnel_peers_unreachable"), 0.0);
    }

    pub fn slices(&self) -> Vec<Value> {
        let selector = "labelSelector=kubernetes.io/service-name%3Dresolver";
        self.lab
            .api
            .list(&format!("/apis/discovery.k8s.io/v1/namespaces/dns/endpointslices?{selector}"))
    }

    fn pass_sentinel(&self) {
        self.sentinel_target.update(|target| 1 - target);
        let target = TARGETS[self.sentinel_target.get()].1;
        self.lab.api.apply(&service("sentinel", SENTINEL_IP, target));
        for way in Self::sentinel_ways() {
            let reached = || {
                super::sockets::send(
                    &self.client.new_udp(way),
                    std::slice::from_ref(&self.sentinel),
                )
            };
            until_eq(|| reached().ok().map(|(_, port)| port), Some(target));
        }
    }
}
