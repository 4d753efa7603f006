//! A cell on a real API server, with one real node in it.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use itertools::Itertools;
use lab::dns::Resolver;
use lab::objects::{API_VERSION, Object};
use lab::{Agent, Background, Family::V6, Lab, Node, Workload};
use serde_json::{Value, json};

use crate::cell::{self, HERE, Shape};
use crate::report::{Report, Samples, milliseconds};
use crate::{BINARY, churn, first_answer};

const SAMPLES: usize = 500;
/// The new consumers belong to these, half of them Spread.
const TIMED_TENANTS: usize = 10;

pub struct Site {
    pub shape: Shape,
    pub policies: Vec<Object>,
    /// Each new consumer's namespace and interface, which no agent has hooked.
    newcomers: Vec<Workload>,
    /// On our node and first by name, but not ready.
    pub flapper: Object,
    _resolvers: [(Workload, Vec<Resolver>, Background); 2],
    _renewals: Background,
    pub node: Node,
    pub lab: Lab,
}

/// Several at a time, and returned in order.
pub fn apply_all(lab: &Lab, objects: impl Iterator<Item = Object>) -> Vec<Object> {
    let (api, objects) = (&lab.api, objects.collect_vec());
    thread::scope(|scope| {
        let chunks = objects.chunks(objects.len().div_ceil(8));
        let writers = chunks
            .map(|chunk| scope.spawn(move || chunk.iter().map(|it| api.apply(it)).collect_vec()));
        writers.collect_vec().into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    })
}

/// Waits until a new agent has written the status that it found missing.
pub fn let_writes_settle(agent: &Agent, kind: &str) {
    let writes = || agent.metric(&format!(r#"serviceroute_status_writes_total{{kind="{kind}"}}"#));
    while (writes(), sleep(Duration::from_secs(3))).0 + 3.0 < writes() {}
}

/// Interfaces with nothing behind them.
pub fn add_interfaces(node: &Node, names: impl Iterator<Item = String>) {
    node.netns.ip(&names.map(|name| format!("link add {name} type veth peer p{name}")).join("\n"));
}

impl Site {
    pub fn build(shape: Shape, report: &Report) -> Self {
        report.progress("  writing the cell");
        let lab = Lab::start(BINARY);
        let node = lab.node(HERE);
        let vpcs = apply_all(&lab, (0..shape.tenants()).map(cell::vpc));
        let endpoints = apply_all(&lab, (0..shape.tenants()).flat_map(cell::endpoints));
        let policies = apply_all(
            &lab,
            endpoints.iter().enumerate().map(|(at, it)| cell::policy(it, &vpcs[at / 2])),
        );
        let resolvers = apply_all(&lab, shape.resolvers());
        apply_all(&lab, shape.consumers().chain(shape.platform()));
        write_other_nodes_status(&lab, shape, &policies);

        let local = shape.consumers().filter(|it| it["status"]["node"] == HERE);
        add_interfaces(&node, local.map(|it| it.host_interface().into()));
        let flapper = cell::resolver("flapper", HERE);
        lab.api.apply(&flapper.clone().not_ready());
        let serve = |attachment: &Object| {
            let workload = node.workload(attachment);
            let servers = (1..=TIMED_TENANTS as u16)
                .map(|it| Resolver::start(&workload, attachment.name(), V6.service(it)))
                .collect();
            let check = workload.pass_check(cell::HEALTH_PORT);
            (workload, servers, check)
        };
        let newcomers =
            (0..report.scaled(SAMPLES)).map(|number| node.workload(&newcomer(number))).collect();
        let reports = apply_all(&lab, cell::reports(&endpoints, &resolvers).into_iter());
        let _renewals = churn::renewals(&lab.api, shape, &reports);
        Self {
            shape,
            policies,
            newcomers,
            _resolvers: [&resolvers[0], &flapper].map(serve),
            flapper,
            _renewals,
            node,
            lab,
        }
    }

    /// On a node that no agent has touched, and once it has written its status.
    pub fn start_agent(&self, mode: &str) -> Agent {
        self.node.netns.enter(|| {
            lab::run(
                self.lab.serviceroute().arg("cleanup").arg("--pin-dir").arg(self.node.pin_dir()),
            )
        });
        let agent =
            self.lab.agent(&self.node).as_shipped().flag(&format!("--requeue={mode}")).start();
        let_writes_settle(&agent, "acknowledgment");
        agent
    }

    /// With the renewals, which never stop.
    pub fn churn(&self) -> [Background; 3] {
        let (api, shape) = (&self.lab.api, self.shape);
        [
            churn::comings_and_goings(api, shape),
            churn::status_touches(api, shape),
            churn::acknowledgments(api, shape, &self.policies),
        ]
    }

    /// The floor, and the first answer. One write gives a consumer its interface and makes it ready.
    pub fn first_answers(&self) -> (Samples, Samples) {
        let api = &self.lab.api;
        let watcher =
            first_answer::bare_watcher(api, &Object::collection(API_VERSION, "VPCAttachment"));
        let times = self.newcomers.iter().enumerate().map(|(number, workload)| {
            let attachment = newcomer(number).set("/status/podName", first_answer::MARK);
            api.apply(&attachment.clone().without("/status"));
            first_answer::pause();
            let times = first_answer::time(&watcher, (workload, V6.frontend(), ""), || {
                api.set_status(&attachment)
            });
            api.delete(&attachment);
            times
        });
        let (floor, answer): (Vec<_>, Vec<_>) = times.unzip();
        (floor.into_iter().collect(), answer.into_iter().collect())
    }

    /// The same writes, with nobody to answer.
    pub fn bare_floor(&self) -> Samples {
        let api = &self.lab.api;
        let watcher =
            first_answer::bare_watcher(api, &Object::collection(API_VERSION, "VPCAttachment"));
        let time = |number| {
            let attachment = newcomer(number).set("/status/podName", first_answer::MARK);
            api.apply(&attachment.clone().without("/status"));
            first_answer::pause();
            let sent = Instant::now();
            api.set_status(&attachment);
            api.delete(&attachment);
            milliseconds(watcher.recv().unwrap() - sent)
        };
        (0..self.newcomers.len() / 2).map(time).collect()
    }

    /// The floor, and the first answer from the resolver that takes over, for a Single tenant.
    pub fn replacements(&self, agent: &Agent) -> (Samples, Samples) {
        let (api, number) = (&self.lab.api, TIMED_TENANTS - 1);
        let consumer = api.apply(&newcomer(number));
        let watcher =
            first_answer::bare_watcher(api, &Object::collection(API_VERSION, "VPCAttachment"));
        let flapper = self.flapper.clone().set("/status/podName", first_answer::MARK);
        let versions = [(flapper.clone(), "flapper"), (flapper.not_ready(), "resolver-0")];
        let time = |(version, producer): &(Object, &str)| {
            // The last change's acknowledgments would otherwise still be loading the server.
            let writes =
                || agent.metric(r#"serviceroute_status_writes_total{kind="acknowledgment"}"#);
            while (writes(), sleep(Duration::from_secs(2))).0 + 10.0 < writes() {}
            first_answer::time(&watcher, (&self.newcomers[number], V6.frontend(), producer), || {
                api.set_status(version)
            })
        };
        let (floor, answer): (Vec<_>, Vec<_>) =
            versions.iter().cycle().take((self.newcomers.len() / 25 * 2).max(16)).map(time).unzip();
        api.delete(&consumer);
        api.set_status(&self.flapper.clone().not_ready());
        (floor.into_iter().collect(), answer.into_iter().collect())
    }
}

fn newcomer(number: usize) -> Object {
    cell::consumer(&format!("new{number}"), &cell::vpc(number % TIMED_TENANTS), HERE)
}

/// As a cell that has been running has it: the verdict, and an entry from each node with a route.
fn write_other_nodes_status(lab: &Lab, shape: Shape, policies: &[Object]) {
    let plan: Value = serde_json::from_str(&lab::run(
        lab.serviceroute().args(["plan", "-ojson", "--node", HERE]),
    ))
    .unwrap();
    let (verdicts, presences) = (plan["policies"].as_array().unwrap(), shape.presences());
    let with_status = policies.iter().enumerate().map(|(at, policy)| {
        let key = policy.key();
        let condition = json!({
            "type": "Accepted", "status": "True", "reason": "Accepted", "observedGeneration": 1,
            "message": verdicts.iter().find(|it| it["policy"] == key).unwrap()["message"],
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        let nodes = presences.range((at / 2, 1)..(at / 2 + 1, 0)).map(|(_, node)| cell::acknowledgment(policy, &cell::node(*node)));
        policy.clone().set("/status", json!({"observedGeneration": 1, "conditions": [condition], "nodes": nodes.collect_vec()}))
    });
    apply_all(lab, with_status);
}
