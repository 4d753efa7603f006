//! Two nodes that forward and have a default route, with private DNS from any of the sources. A
//! scenario that is written against it holds for each.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::ops::Deref;

use lab::dns::Resolver;
use lab::objects::{self, Object, attachment};
use lab::{Agent, AgentSetup, Family, Lab, Node, Outside, Workload, pods, resolvers_vpc, run};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Srv6,
    Vxlan,
    Pods,
}

impl Source {
    pub const ALL: [Self; 3] = [Self::Pods, Self::Srv6, Self::Vxlan];
}

pub struct Site<'a> {
    pub lab: &'a Lab,
    pub source: Source,
    pub agents: Vec<Agent>,
    /// The route, or the policies for each family and protocol.
    pub grants: Vec<Object>,
    pub outsides: [Outside; 2],
    pub nodes: [Node; 2],
    vpc: Object,
    /// The Service's entries.
    entries: RefCell<Vec<(Object, &'static str)>>,
}

/// A pod or an attachment.
pub struct Member {
    pub object: Object,
    pub servers: Vec<Resolver>,
    pub workload: Workload,
}

impl Deref for Member {
    type Target = Workload;

    fn deref(&self) -> &Workload {
        &self.workload
    }
}

impl Member {
    /// Where it gets requests as a producer.
    pub fn backend(&self, family: Family) -> SocketAddr {
        let own = self.object["status"]["podIPs"][usize::from(family == Family::V6)]["ip"].as_str();
        own.map_or(family.service(1), |address| {
            SocketAddr::new(address.parse().unwrap(), pods::TARGET_PORT)
        })
    }
}

/// Each consumer with each family's frontend.
pub fn dialling(consumers: &[Member]) -> impl Iterator<Item = (&Member, Family)> {
    consumers.iter().flat_map(|consumer| Family::BOTH.map(|family| (consumer, family)))
}

impl<'a> Site<'a> {
    pub fn each(lab: &'a Lab, scenario: impl Fn(&mut Site<'a>)) {
        Self::each_with(lab, &[], scenario);
    }

    pub fn each_with(lab: &'a Lab, flags: &[&str], scenario: impl Fn(&mut Site<'a>)) {
        for source in Source::ALL {
            let mut site = Self::new(lab, source);
            site.start(flags);
            scenario(&mut site);
            drop(site);
            lab.reset();
        }
    }

    /// Without agents yet.
    pub fn new(lab: &'a Lab, source: Source) -> Self {
        let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
        let vpc = lab.api.apply(&objects::vpc("blue/main", "1"));
        let policy = |(family, protocol): (Family, &str)| {
            let name = format!("dns-{protocol}-{family:?}").to_lowercase();
            let endpoint = objects::endpoint(&format!("blue/{name}"), family.service(1))
                .set("/spec/protocol", protocol);
            objects::policy(&name, &lab.api.apply(&endpoint)).frontend(&vpc, family.frontend())
        };
        let grants = match source {
            Source::Pods => vec![pods::route("dns", "dns/resolver").set(
                "/spec/from/namespaceSelector/matchLabels/kubernetes.io~1metadata.name",
                "blue",
            )],
            _ => Family::BOTH
                .into_iter()
                .flat_map(|it| [(it, "udp"), (it, "tcp")])
                .map(policy)
                .collect(),
        };
        let grants = grants.iter().map(|grant| lab.api.apply(grant)).collect();
        let outsides = nodes.each_ref().map(Node::with_outside);
        let site = Self {
            lab,
            source,
            agents: Vec::new(),
            grants,
            outsides,
            nodes,
            vpc,
            entries: RefCell::default(),
        };
        site.write_slices();
        site
    }

    pub fn setup(&self, node: usize) -> AgentSetup<'_> {
        let node = &self.nodes[node];
        match self.source {
            Source::Srv6 => self.lab.agent(node),
            Source::Vxlan => {
                self.lab.agent(node).flag("--transport=vxlan").flag("--fabric-interface=")
            }
            Source::Pods => self.lab.pod_agent(node),
        }
    }

    /// Kills any agents that there are.
    pub fn start(&mut self, flags: &[&str]) {
        self.agents.clear();
        let start =
            |node| flags.iter().fold(self.setup(node), |setup, flag| setup.flag(flag)).start();
        self.agents = [0, 1].map(start).into();
    }

    pub fn consumer(&self, node: usize, name: &str) -> Member {
        self.member(node, &format!("blue/{name}"), |it| it.consumer())
    }

    /// One on the first node and one on the second, once they have their routes.
    pub fn consumers(&self) -> [Member; 2] {
        let consumers = [self.consumer(0, "web-a"), self.consumer(1, "web-b")];
        self.settle();
        consumers
    }

    /// It answers in its own name.
    pub fn producer(&self, node: usize, name: &str) -> Member {
        self.serve(self.member(node, &format!("dns/{name}"), |it| it.resolver()))
    }

    pub fn serve(&self, mut producer: Member) -> Member {
        let start =
            |family| Resolver::start(&producer, producer.object.name(), producer.backend(family));
        producer.servers = Family::BOTH.map(start).into();
        self.entries.borrow_mut().push((producer.object.clone(), "ready"));
        self.write_slices();
        producer
    }

    /// `adjust` is for an attachment.
    pub fn member(&self, node: usize, key: &str, adjust: fn(Object) -> Object) -> Member {
        let (lab, node) = (self.lab, &self.nodes[node]);
        if self.source == Source::Pods {
            let pod = lab.pod(node, key);
            return Member { object: pod.sandbox.pod, servers: Vec::new(), workload: pod.workload };
        }
        let (namespace, name) = key.split_once('/').unwrap();
        let vpc = if namespace == "dns" { resolvers_vpc() } else { self.vpc.clone() };
        let object = adjust(attachment(name, &vpc, &node.name));
        let workload = node.workload(&object);
        if self.source == Source::Srv6 {
            lab.api.apply_all([
                objects::router(&node.name, node.id.into()),
                objects::vrf(&vpc, &node.name),
            ]);
        }
        Member { object: lab.api.apply(&object), servers: Vec::new(), workload }
    }

    /// Starts its graceful deletion, which it outlasts.
    pub fn terminate(&self, producer: &Member) {
        let api = &self.lab.api;
        api.patch(&producer.object, "", json!({"metadata": {"finalizers": ["example.com/hold"]}}));
        api.request("DELETE", &producer.object.path(), None).unwrap();
        for entry in
            self.entries.borrow_mut().iter_mut().filter(|it| it.0.uid() == producer.object.uid())
        {
            entry.1 = "terminating";
        }
        self.write_slices();
    }

    /// Has it leave the selector, and keep running.
    pub fn dismiss(&self, producer: &Member) {
        self.lab.api.patch(&producer.object, "", json!({"metadata": {"labels": {"role": null}}}));
        self.entries.borrow_mut().retain(|it| it.0.uid() != producer.object.uid());
        self.write_slices();
    }

    fn write_slices(&self) {
        if self.source == Source::Pods {
            let (service, entries) =
                (self.lab.api.apply(&pods::service("dns/resolver")), self.entries.borrow());
            self.lab.api.apply_all(pods::slices(
                &service,
                &entries.iter().map(|(pod, state)| (pod, *state)).collect::<Vec<_>>(),
            ));
        }
    }

    /// The product's binary, told of this site's transport.
    pub fn command(&self, arguments: &str) -> std::process::Command {
        let mut command = self.lab.serviceroute();
        command.args(arguments.split(' ')).env(
            "SERVICEROUTE_TRANSPORT",
            if self.source == Source::Vxlan { "vxlan" } else { "srv6" },
        );
        command
    }

    /// What `wait` calls the first grant.
    pub fn subject(&self) -> String {
        if self.source == Source::Pods { "csvcroute/dns".into() } else { self.grants[0].key() }
    }

    /// Waits until each agent has the plan that the cluster gives it now, with every route installed.
    #[track_caller]
    pub fn settle(&self) {
        self.settle_with(|route| route["installed"] == true);
    }

    #[track_caller]
    pub fn settle_with(&self, is_in_order: impl Fn(&Value) -> bool) {
        for (agent, node) in self.agents.iter().zip(&self.nodes) {
            lab::eventually(|| {
                let expected =
                    run(&mut self.command(&format!("plan -o json --node {}", node.name)));
                let mut actual = agent.admin.json("/routes");
                let plans = actual
                    .as_object_mut()
                    .unwrap()
                    .values_mut()
                    .flat_map(|it| it.as_array_mut().unwrap());
                for route in plans.flat_map(|plan| plan["routes"].as_array_mut().unwrap()) {
                    if !is_in_order(route) {
                        return Err(route.to_string());
                    }
                    route
                        .as_object_mut()
                        .unwrap()
                        .retain(|field, _| !["installed", "why", "packets"].contains(&&**field));
                }
                let is_idle = agent.metric("workqueue_depth") == 0.0;
                (is_idle && actual == serde_json::from_str::<Value>(&expected).unwrap())
                    .then_some(())
                    .ok_or(format!("{actual} is not {expected}"))
            });
        }
    }

    #[track_caller]
    pub fn assert_no_leaks(&self) {
        for (outside, family) in
            self.outsides.iter().flat_map(|it| Family::BOTH.map(|family| (it, family)))
        {
            assert_eq!(
                outside.leaks_to(family.frontend().ip()),
                0,
                "packets left by the default route"
            );
        }
    }

    /// On both nodes together.
    pub fn packets(&self, outcome: &str) -> f64 {
        self.agents.iter().map(|agent| crate::probes::packets(agent, outcome)).sum()
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let metrics = self.agents.iter().filter_map(|it| it.public.try_get("/metrics"));
            let lines =
                metrics.flat_map(|(_, text)| text.lines().map(String::from).collect::<Vec<_>>());
            let counts: Vec<_> = lines
                .filter(|it| it.starts_with("serviceroute_packets") && !it.ends_with(" 0"))
                .collect();
            eprintln!("--- it failed with {:?}\n{}", self.source, counts.join("\n"));
        }
    }
}
