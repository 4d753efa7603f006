//! Random churn and faults for as long as you like, as root:
//! `cargo test --test soak -- --seed 1 --minutes 30`.
//!
//! After each round every agent's routes must equal the naive planner's, with no audit repair. All
//! along, local and remote consumers must lose no query and no connection, while Spread producers
//! drain and pods roll. The attachments' nodes run the last release until half-way.

mod pods;

use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::Parser;
use jiff::Timestamp;
use lab::model::{Change, Generator, INTERFACES, Planner, World};
use lab::objects::{API_VERSION, KINDS, Object, attachment};
use lab::{
    Agent, Api, Family::V4, Instance, Lab, Node, Relay, Signal, Tenant, Traffic, assets, eventually,
};
use pods::Pods;
use serde_json::json;
use strum::VariantArray;

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value = "1")]
    seed: u64,
    #[arg(long, default_value = "30")]
    minutes: u64,
    /// How many changes to compare with kube-proxy first
    #[arg(long, default_value = "1000")]
    comparisons: usize,
}

const BINARY: &str = env!("CARGO_BIN_EXE_serviceroute");
/// The generator puts its objects on the first two. The others' SIDs stay as they are.
const NODES: [&str; 4] = ["node-a", "node-b", "node-x", "node-y"];
const POD_NODES: [&str; 2] = ["node-p", "node-q"];
const HEALTH_PORT: u16 = 8080;

/// Why one of the generator's routes may rightly carry nothing.
const EXCUSES: [&str; 2] = ["interface \"", "no route to SID"];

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
    /// Those of `NODES`, and then those of `POD_NODES`.
    nodes: &'a [Node],
    agents: Vec<Agent>,
    is_upgraded: bool,
    pods: Pods<'a>,
    generator: Generator,
    /// A tenant whose policy comes and goes, and its consumer.
    revocable: (Tenant, Instance),
}

fn main() {
    let Arguments { seed, minutes, comparisons } = Arguments::parse();
    // A lab takes its thread into namespaces of its own.
    let compare = move || lab::differential::compare(&Lab::start(BINARY), seed, comparisons);
    println!("beside kube-proxy: {:#?}", std::thread::spawn(compare).join().unwrap());
    let lab = Lab::start(BINARY);
    let mut nodes = Vec::from(NODES.map(|name| lab.node(name)));
    nodes.extend(POD_NODES.map(|name| lab.pod_node(name)));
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

    let spread =
        lab.tenant_with("spread", 5, V4, |it| it.spread(HEALTH_PORT).selecting("pool", "spread"));
    let draining = ["s0", "s1"].map(|name| lab.resolver(&nodes[2], name, &[&spread]));
    for producer in &draining {
        lab.api.apply(&producer.attachment.clone().label("pool", "spread"));
    }
    let spreading =
        [(2, "near"), (3, "far")].map(|(node, name)| lab.consumer(&nodes[node], name, &spread));
    let relay = Relay::to(lab.control_plane.address);
    let mut soak = Soak {
        lab: &lab,
        relay,
        nodes: &nodes,
        agents: Vec::new(),
        is_upgraded: false,
        pods: Pods::new(&lab, &nodes[NODES.len()..]),
        generator: Generator::new(seed),
        revocable: (revocable, web),
    };
    (0..nodes.len()).for_each(|node| soak.start(node));
    let kinds = [Traffic::udp, Traffic::from_new_ports, Traffic::tcp];
    let mut traffic = soak.pods.traffic();
    traffic.extend(
        steady
            .iter()
            .chain(&spreading[..1])
            .flat_map(|web| kinds.map(|start| start(web, V4.frontend()))),
    );

    traffic.push(Traffic::tcp(&spreading[1], V4.frontend()));
    let (started, length) = (Instant::now(), Duration::from_mins(minutes));
    for round in (1..).take_while(|_| started.elapsed() < length) {
        traffic.iter().for_each(|it| it.set_pause(Duration::from_millis(20)));
        if !soak.is_upgraded && started.elapsed() > length / 2 {
            soak.is_upgraded = true;
            for node in 0..NODES.len() {
                soak.agents.remove(node);
                soak.start(node);
            }
            println!("upgraded from the release");
        }
        let _healthy = draining[round % 2].pass_check(HEALTH_PORT);
        soak.pods.begin_rollout(round, &soak.agents[NODES.len()..]);
        let fault = soak.generator.pick(Fault::VARIANTS);
        soak.suffer(fault);
        let routes = soak.check();
        soak.pods.finish_rollout();
        let felt: f64 =
            soak.agents.iter().map(|it| it.metric("serviceroute_watch_errors_total")).sum();
        let queries: usize = traffic.iter().map(Traffic::check).sum();
        println!(
            "{:>5} s  round {round}: {fault:?}, then {routes} routes as planned; {felt} watch errors; {queries} queries, none lost",
            started.elapsed().as_secs()
        );
    }
}

/// Makes one of the generator's changes, as far as an API server lets it.
fn write(api: &Api, world: &World, change: Change) {
    let (object, old) = (change.object(), world.version_of(change.object()));
    let is_replaced =
        old.is_some_and(|old| old.uid() != object.uid() || object.kind().ends_with("Report"));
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
        let object =
            owned.iter().fold(object, |it, field| it.without(&format!("/metadata/{field}")));
        let object =
            if object.kind().starts_with("VPC") { object } else { object.without("/status") };
        // Some of what the generator makes is more than the schema allows.
        let refusal = api.try_apply(&object).err();
        assert!(
            refusal.as_ref().is_none_or(|it| matches!(it.code, 404 | 409 | 422)),
            "{refusal:?}"
        );
    }
}

impl<'a> Soak<'a> {
    fn start(&mut self, node: usize) {
        let agent = match node == NODES.len() {
            true => {
                self.setup(node).env("SERVICEROUTE_NRI_SOCKET", &self.pods.runtime.socket).spawn()
            }
            false => self.setup(node).spawn(),
        };
        if node == NODES.len() {
            self.pods.connect();
        }
        agent.public.wait_until_ready();
        self.agents.insert(node, agent);
    }
    fn setup(&self, node: usize) -> lab::AgentSetup<'a> {
        let kubeconfig =
            self.lab.control_plane.kubeconfig_with(self.relay.address, json!({"token": "agent"}));
        let setup = match &self.nodes[node] {
            pods if node >= NODES.len() => self.lab.pod_agent(pods),
            attachments if self.is_upgraded => self.lab.agent(attachments),
            attachments => self.lab.agent(attachments).binary(&assets::release()),
        };
        setup
            .kubeconfig(kubeconfig)
            .env("SERVICEROUTE_AUDIT_INTERVAL", "1s")
            .flag("--watch-timeout=3s")
            .flag("--ack-ttl=20s")
    }

    fn suffer(&mut self, fault: Fault) {
        let (server, api) = (&self.lab.control_plane, &self.lab.api);
        let (victim, [role, binding]) =
            (self.generator.rng.usize(..self.nodes.len()), lab::rbac("agent"));
        self.churn();
        match fault {
            Fault::None => {}
            Fault::AgentKilled | Fault::AgentKilledWhileStarting => {
                drop(self.agents.remove(victim));
                self.churn();
                if matches!(fault, Fault::AgentKilledWhileStarting) {
                    let _doomed = self.setup(victim).spawn();
                    sleep(Duration::from_millis(self.generator.rng.u64(..150)));
                }
                self.start(victim);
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
            write(api, &world, self.generator.change(&world, Timestamp::now()));
        }
        self.pods.churn(&mut self.generator);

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
            self.pods.compare(&self.agents[NODES.len()..])?;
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
