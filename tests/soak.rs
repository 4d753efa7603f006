//! Random churn and faults for as long as you like, as root:
//! `cargo test --test soak -- --seed 1 --minutes 30`.
//!
//! After each round every agent's routes must equal the naive planner's, with no audit repair. All
//! along, a local and a remote consumer whose routes never change must lose no query.

use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::Parser;
use jiff::Timestamp;
use lab::model::{Change, Generator, INTERFACES, Planner, World};
use lab::objects::{API_VERSION, KINDS, Object, attachment};
use lab::{Agent, Family::V4, Instance, Lab, Node, Relay, Signal, Tenant, Traffic, eventually};
use serde_json::json;
use strum::VariantArray;

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value = "1")]
    seed: u64,
    #[arg(long, default_value = "30")]
    minutes: u64,
}

/// The generator puts its objects on the first two. The others' SIDs stay as they are.
const NODES: [&str; 4] = ["node-a", "node-b", "node-x", "node-y"];

/// Why one of the generator's routes may rightly stay out of the kernel.
const EXCUSES: [&str; 2] = ["interface \"", "its own producer"];

#[derive(Clone, Copy, Debug, VariantArray)]
enum Fault {
    None,
    AgentKilled,
    AgentKilledWhileStarting,
    ServerRestarted,
    ServerFrozen,
    WatchExpired,
    WatchSilent,
    ListsCutShort,
    AccessDenied,
    StatusWritesDenied,
}

struct Soak<'a> {
    lab: &'a Lab,
    relay: Relay,
    nodes: &'a [Node; 4],
    agents: Vec<Agent>,
    generator: Generator,
    /// A tenant whose policy comes and goes, and its consumer.
    revocable: (Tenant, Instance),
}

fn main() {
    let Arguments { seed, minutes } = Arguments::parse();
    let lab = Lab::start(env!("CARGO_BIN_EXE_serviceroute"));
    let nodes = NODES.map(|name| lab.node(name));
    let tenant = |name, number, resolver, node: &Node| {
        let producer = attachment(resolver, &lab::resolvers_vpc(), &node.name);
        lab.tenant_with(name, number, V4, |endpoint| endpoint.naming(&producer))
    };
    let [near, far, revocable] = [
        tenant("near", 2, "a", &nodes[0]),
        tenant("far", 3, "x", &nodes[2]),
        tenant("gone", 4, "a", &nodes[0]),
    ];
    let _resolvers =
        [lab.resolver(&nodes[0], "a", &[&near, &revocable]), lab.resolver(&nodes[2], "x", &[&far])];
    let steady = [lab.consumer(&nodes[0], "web", &near), lab.consumer(&nodes[3], "web", &far)];
    let web = lab.consumer(&nodes[0], "web", &revocable);

    let relay = Relay::to(lab.control_plane.address);
    let mut soak = Soak {
        lab: &lab,
        relay,
        nodes: &nodes,
        agents: Vec::new(),
        generator: Generator::new(seed),
        revocable: (revocable, web),
    };
    soak.agents = nodes.iter().map(|node| soak.setup(node).start()).collect();
    let traffic = steady
        .each_ref()
        .map(|web| [Traffic::udp(web, V4.frontend()), Traffic::tcp(web, V4.frontend())]);

    let started = Instant::now();
    for round in (1..).take_while(|_| started.elapsed() < Duration::from_mins(minutes)) {
        let fault = soak.generator.pick(Fault::VARIANTS);
        soak.suffer(fault);
        let routes = soak.check();
        let felt: f64 =
            soak.agents.iter().map(|it| it.metric("serviceroute_watch_errors_total")).sum();
        let queries: usize = traffic.iter().flatten().map(Traffic::check).sum();
        println!(
            "{:>5} s  round {round}: {fault:?}, then {routes} routes as planned; {felt} watch errors; {queries} queries, none lost",
            started.elapsed().as_secs()
        );
    }
}

impl<'a> Soak<'a> {
    fn setup(&self, node: &'a Node) -> lab::AgentSetup<'a> {
        let kubeconfig =
            self.lab.control_plane.kubeconfig_with(self.relay.address, json!({"token": "agent"}));
        self.lab.agent(node).kubeconfig(kubeconfig).flag("--watch-timeout=3s").flag("--ack-ttl=20s")
    }

    fn suffer(&mut self, fault: Fault) {
        let (server, api) = (&self.lab.control_plane, &self.lab.api);
        let (victim, [role, binding]) =
            (self.generator.rng.usize(..NODES.len()), lab::rbac("agent"));
        self.churn();
        match fault {
            Fault::None => {}
            Fault::AgentKilled | Fault::AgentKilledWhileStarting => {
                drop(self.agents.remove(victim));
                self.churn();
                if matches!(fault, Fault::AgentKilledWhileStarting) {
                    let _doomed = self.setup(&self.nodes[victim]).spawn();
                    sleep(Duration::from_millis(self.generator.rng.u64(..150)));
                }
                self.agents.insert(victim, self.setup(&self.nodes[victim]).start());
            }
            Fault::ServerRestarted => server.restart(),
            Fault::ServerFrozen => {
                server.signal(Signal::SIGSTOP);
                sleep(Duration::from_secs(6));
                server.signal(Signal::SIGCONT);
            }
            Fault::WatchExpired | Fault::ListsCutShort => {
                self.relay.silence();
                self.relay.cut_after(1);
                self.churn();
                server.restart();
                self.relay.hang_up();
                self.relay.cut_after(if matches!(fault, Fault::ListsCutShort) {
                    12_000
                } else {
                    0
                });
                self.churn();
                self.relay.cut_after(0);
            }
            Fault::WatchSilent => self.relay.silence(),
            Fault::AccessDenied => {
                api.delete(&binding);
                self.relay.hang_up();
                self.churn();
                api.apply(&binding);
            }
            Fault::StatusWritesDenied => {
                api.apply(&role.clone().set("/rules", [&role["rules"][0]]));
                self.churn();
                api.apply(&role);
            }
        }
        self.churn();
    }

    fn world(&self) -> World {
        let mut world = World::default();
        for object in
            KINDS.iter().flat_map(|kind| self.lab.api.list(&Object::collection(API_VERSION, kind)))
        {
            world.apply(&Change::Put(Object(object)));
        }
        world
    }

    fn churn(&mut self) {
        let (api, world) = (&self.lab.api, self.world());
        for _ in 0..12 {
            let change = self.generator.change(&world, Timestamp::now());
            let (object, old) = (change.object(), world.version_of(change.object()));
            let is_replaced = old
                .is_some_and(|old| old.uid() != object.uid() || object.kind().ends_with("Report"));
            if is_replaced || matches!(change, Change::Delete(_)) {
                let _ = api.request("DELETE", &object.path(), None);
            }
            if let Change::Put(object) = change {
                let owned = [
                    "managedFields",
                    "resourceVersion",
                    "generation",
                    "creationTimestamp",
                    "deletionTimestamp",
                ];
                let object = owned
                    .iter()
                    .fold(object, |it, field| it.without(&format!("/metadata/{field}")));
                // Some of what the generator makes is more than the schema allows.
                let refusal = api
                    .try_apply(&if object.kind().starts_with("VPC") {
                        object
                    } else {
                        object.without("/status")
                    })
                    .err();
                assert!(
                    refusal.as_ref().is_none_or(|it| matches!(it.code, 404 | 409 | 422)),
                    "{refusal:?}"
                );
            }
        }

        let (node, name) =
            (&self.nodes[self.generator.rng.usize(..2)], self.generator.pick(&INTERFACES));
        let exists = node.netns.run("ip link").contains(&format!(" {name}@"));
        node.netns.ip(&if exists {
            format!("link delete {name}")
        } else {
            format!("link add {name} up type veth peer p{name}")
        });
        let policy = &self.revocable.0.policies[0];
        if self.generator.chance(2) && api.request("DELETE", &policy.path(), None).is_err() {
            api.apply(policy);
        }
    }

    /// Returns how many routes the agents hold.
    fn check(&self) -> usize {
        let routes = lab::within(Duration::from_secs(90), || {
            let world = self.world();
            for (agent, node) in self.agents.iter().zip(NODES) {
                let expected = Planner { world: &world, now: Timestamp::now() }.plan(Some(node));
                let actual = Planner::comparable(agent.policies());
                if actual != expected {
                    return Err(
                        json!({"node": node, "actual": actual, "expected": expected}).to_string()
                    );
                }
            }
            let routes: Vec<_> = self.agents.iter().flat_map(Agent::routes).collect();
            match routes.iter().find(|it| {
                it["why"]
                    .as_str()
                    .is_some_and(|why| !EXCUSES.iter().any(|excuse| why.contains(excuse)))
            }) {
                Some(route) => Err(format!("not installed: {route}")),
                None => Ok(routes.len()),
            }
        });
        let (tenant, web) = &self.revocable;
        if self.lab.api.request("GET", &tenant.policies[0].path(), None).is_ok() {
            web.ask(tenant.frontend);
        } else {
            assert!(
                web.try_ask(tenant.frontend).is_err(),
                "withdrawn access outlived the recovery"
            );
        }
        let audits = |agent: &Agent| agent.metric("serviceroute_audits_total");
        for (agent, before) in
            self.agents.iter().map(|agent| (agent, audits(agent))).collect::<Vec<_>>()
        {
            eventually(|| (audits(agent) >= before + 2.0).then_some(()).ok_or("no audit has run"));
            assert_eq!(agent.metric("serviceroute_audit_repairs_total"), 0.0);
        }
        routes
    }
}
