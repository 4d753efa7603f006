//! The soak's pods: a resolver that rolls in every round, under queries and open connections.

use std::collections::BTreeSet;
use std::net::TcpStream;

use jiff::Timestamp;
use lab::model::{Change, Generator, Planner, World};
use lab::nri::{Plugin, Runtime};
use lab::objects::Object;
use lab::{Agent, Family, Lab, Node, PATIENCE, Pod, Traffic, dns, pods};
use serde_json::json;

const KINDS: [(&str, &str); 6] = [
    (pods::API_VERSION, "ClusterServiceRoute"),
    ("v1", "Service"),
    ("discovery.k8s.io/v1", "EndpointSlice"),
    ("v1", "Namespace"),
    ("v1", "Node"),
    ("v1", "Pod"),
];

pub struct Pods<'a> {
    lab: &'a Lab,
    nodes: &'a [Node],
    /// The first node's. The second has none.
    pub runtime: Runtime,
    plugin: Option<Plugin>,
    consumers: [Pod; 2],
    /// It holds the longest connections, and after the first round takes no new flows.
    anchor: Pod,
    /// The one on its way out comes first.
    resolvers: Vec<Pod>,
    /// Opened before the rollout under way.
    open: Vec<TcpStream>,
}

impl<'a> Pods<'a> {
    pub fn new(lab: &'a Lab, nodes: &'a [Node]) -> Self {
        let anchor = lab.pod(&nodes[0], "dns/anchor").serving();
        lab.serve("dns/resolver", &[(&anchor, "ready")]);
        // Above any that the generator makes.
        lab.api.apply(&pods::route("steady", "dns/resolver").set("/spec/priority", 100));
        let consumers = [0, 1].map(|node| lab.pod(&nodes[node], &format!("teal/web-{node}")));
        let runtime = Runtime::listen(lab.path("nri.sock"));
        Self {
            lab,
            nodes,
            runtime,
            plugin: None,
            consumers,
            anchor,
            resolvers: Vec::new(),
            open: Vec::new(),
        }
    }

    /// Greets the first node's agent, which has just started.
    pub fn connect(&mut self) {
        let all = self.consumers.iter().chain([&self.anchor]).chain(&self.resolvers);
        let here = all.filter(|pod| pod.object()["spec"]["nodeName"] == *self.nodes[0].name);
        self.plugin = Some(self.runtime.accept(&here.map(|pod| &pod.sandbox).collect::<Vec<_>>()));
    }

    fn dialling(&self) -> impl Iterator<Item = (&Pod, std::net::SocketAddr)> {
        self.consumers.iter().flat_map(|web| Family::BOTH.map(|family| (web, family.frontend())))
    }

    pub fn traffic(&self) -> Vec<Traffic> {
        self.dialling()
            .flat_map(|(web, server)| {
                [Traffic::from_new_ports(web, server), Traffic::tcp(web, server)]
            })
            .collect()
    }

    pub fn begin_rollout(&mut self, round: usize, agents: &[Agent]) {
        self.open =
            self.dialling().map(|(web, server)| web.connect(server, PATIENCE).unwrap()).collect();
        let (node, name) = (round % 2, format!("dns/resolver-{round}"));
        let new = self.lab.pod(&self.nodes[node], &name).serving();
        match &mut self.plugin {
            Some(plugin) if node == 0 => plugin.run(&new.sandbox),
            // It stands in for the time that a readiness probe takes.
            _ => agents[node].wait_for_pod(&new, 1),
        }
        self.resolvers.push(new);
        self.write_slices();
    }

    /// For when the agents have caught up.
    pub fn finish_rollout(&mut self) {
        self.open.drain(..).for_each(|mut stream| drop(dns::ask_over(&mut stream).unwrap()));
        let plugin = self.plugin.as_mut().unwrap();
        let newcomer = self.lab.starting_pod(&self.nodes[0], "teal/newcomer", |pod| pod);
        plugin.run(&newcomer.sandbox);
        assert_eq!(
            newcomer.ask(Family::V4.frontend()).producer,
            self.resolvers.last().unwrap().object().name()
        );
        for pod in self.resolvers.drain(..self.resolvers.len() - 1).chain([newcomer]) {
            plugin.stop(&pod.sandbox);
            self.lab.api.delete(pod.object());
            pod.unplug();
        }
        self.write_slices();
    }

    fn write_slices(&self) {
        let rolling = self.resolvers.iter().rev().zip(["ready", "terminating"]);
        self.lab
            .serve("dns/resolver", &rolling.chain([(&self.anchor, "unready")]).collect::<Vec<_>>());
    }

    fn world(&self) -> World {
        let mut world = World::default();
        for (version, kind) in KINDS {
            for object in self.lab.api.list(&Object::collection(version, kind)) {
                world.apply(&Change::Put(
                    Object(object).set("/apiVersion", version).set("/kind", kind),
                ));
            }
        }
        world
    }

    /// Of routes, Services and slices.
    pub fn churn(&self, generator: &mut Generator) {
        let world = self.world();
        let changes = std::iter::repeat_with(|| generator.change_pods(&world, Timestamp::now()));
        for change in changes
            .filter(|it| KINDS[..3].iter().any(|(_, kind)| *kind == it.object().kind()))
            .take(4)
        {
            crate::write(&self.lab.api, &world, change);
        }
    }

    pub fn compare(&self, agents: &[Agent]) -> Result<(), String> {
        let world = self.world();
        let naive = Planner { world: &world, now: Timestamp::now() };
        for (agent, node) in agents.iter().zip(self.nodes) {
            let served = |pod: &Object| {
                let routes = naive.access(pod).into_iter().filter(|(_, it)| !it.takers.is_empty());
                routes
                    .map(|(dials, it)| format!("{} {dials} {}", json!(pod.key()), it.takers.len()))
                    .collect::<Vec<_>>()
            };
            let describe = |it: &serde_json::Value| {
                format!(
                    "{} {} {}",
                    it["consumer"],
                    json!([it["frontend"], it["protocol"], it["port"]]),
                    it["producers"]
                )
            };
            let expected: BTreeSet<_> = naive.pods_on(&node.name).flat_map(served).collect();
            let actual: BTreeSet<_> = agent.pod_routes().iter().map(describe).collect();
            let plan = agent.admin.json("/routes");
            let steady = plan["clusterServiceRoutes"]
                .as_array()
                .unwrap()
                .iter()
                .find(|it| it["route"] == "steady")
                .unwrap();
            let newest = self.resolvers.last().map_or("anchor", |pod| pod.object().name());
            let knows_newest = steady["producers"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["pod"] == newest)
                .count()
                == 2;
            if actual != expected || !knows_newest {
                return Err(format!("{}: {actual:?} is not {expected:?}", node.name));
            }
        }
        Ok(())
    }
}
