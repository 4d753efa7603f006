//! Keeps this agent's Lease, which tells `status` and `wait` how it is doing.

use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::state::State;
use super::{Agent, Settings};
use crate::api::{Kind, Workloads};
use crate::k8s::lease::{
    Lease, MOST_LISTED, RENEWAL, Report, Tunnel, node_as_owner, policies_digest,
};
use crate::k8s::status::{Notice, Write};
use crate::metrics::{Counters, register};
use crate::model::{Encryption, Name};

/// The least time between two writes.
const GAP: Duration = Duration::from_millis(500);
/// Troubles that no event announces, such as a pod without a veth, are looked for this often.
const SURVEY: Duration = Duration::from_secs(2);
/// However many events call for one, since each reads every route.
const LEAST_SURVEY: Duration = Duration::from_millis(100);
/// A new peer answers, or is found silent, within this time.
const PEER_CHECK: Duration = Duration::from_secs(3);

pub struct Keeper {
    agent: Agent,
    client: Client,
    namespace: String,
    workloads: Vec<Workloads>,
    admin_port: u16,
    tunnel_port: u16,
    encryption: Encryption,
    owner: Option<Value>,
    /// The UIDs of the pods that have their Event.
    announced: HashSet<Name>,
    written: Option<Report>,
    writes: Counters<1>,
}

impl Keeper {
    pub fn new(agent: Agent, client: Client, settings: &Settings, admin_port: u16) -> Self {
        let (namespace, workloads) = (settings.namespace.clone(), settings.workloads.clone());
        let writes: Counters<1> = agent.update(|state, _| {
            register(
                &mut state.registry,
                "serviceroute_lease_writes",
                "Writes of this agent's Lease",
            )
        });
        for result in ["success", "error"] {
            writes.get_or_create(&[("result", result)]).inc_by(0);
        }
        Self {
            agent,
            client,
            namespace,
            workloads,
            admin_port,
            tunnel_port: settings.tunnel_port,
            encryption: settings.encryption,
            owner: None,
            announced: HashSet::new(),
            written: None,
            writes,
        }
    }

    pub async fn keep(&mut self) {
        self.agent.started().await;
        let (mut renewal, mut failures) = (Instant::now(), 0);
        loop {
            let stale = self.agent.until(|state, _| state.lease_is_stale.then_some(()).ok_or(None));
            let _ = timeout(SURVEY.min(renewal - Instant::now()), stale).await;
            let has_news = self.agent.update(|state, _| {
                state.lease_is_stale = false;
                self.has_news(state)
            });
            if !has_news && Instant::now() < renewal {
                sleep(LEAST_SURVEY).await;
                continue;
            }
            // Otherwise `wait` could report success over a path that is about to be found dead.
            let judged =
                self.agent.until(|state, _| state.has_judged_peers().then_some(()).ok_or(None));
            let _ = timeout(PEER_CHECK, judged).await;
            let report = self.agent.update(|state, _| {
                state.lease_is_stale = false;
                self.report(state)
            });
            let result = self.write(report, true).await;
            self.announce_unheld_pods().await;
            match (&result, failures) {
                (Err(cause), 0) => warn!(
                    ?cause,
                    "cannot write this agent's Lease, so `status` and `wait` will not see it"
                ),
                (Ok(()), 1..) => info!("writing this agent's Lease again"),
                _ => {}
            }
            failures = if result.is_ok() { 0 } else { failures + 1 };
            renewal = Instant::now() + if result.is_ok() { RENEWAL } else { Duration::ZERO };
            sleep(crate::model::clock::backoff(failures, GAP, RENEWAL)).await;
        }
    }

    /// Says that the agent has stopped, so that nobody has to wait for the Lease to run out.
    pub async fn release(&mut self) {
        if let Some(report) = self.written.take() {
            let _ = timeout(Duration::from_secs(1), self.write(report, false)).await;
        }
    }

    /// Among thousands of nodes, a write that says nothing new is thousands of writes.
    fn has_news(&self, state: &State) -> bool {
        self.written.as_ref().is_none_or(|written| {
            let report = self.report(state);
            // The cause of a watch's failure changes with every try.
            written.watch_failure.is_some() != report.watch_failure.is_some()
                || *written != Report { watch_failure: written.watch_failure.clone(), ..report }
        })
    }

    fn report(&self, state: &State) -> Report {
        let controller = &state.controller;
        let protection = controller.cx.ledger.dataplane.protection();
        Report {
            version: env!("CARGO_PKG_VERSION").into(),
            workloads: self.workloads.clone(),
            admin_port: self.admin_port,
            routes: format!("{:016x}", controller.sources.pods.routes_stamp()),
            policies: policies_digest(controller.sources.attachments.held_policies()),
            revoked: controller.revoked().map(ToString::to_string).collect(),
            nri: state.has_runtime,
            tunnel: state.has_key.map(|has_key| Tunnel {
                has_key,
                unreachable: controller.silent_nodes().into_iter().take(MOST_LISTED).collect(),
                blocked_ports: controller.silent_ports(self.tunnel_port),
                encrypted: !protection.keys.is_empty(),
                requires_encryption: self.encryption == Encryption::Required,
                unpublished: state.directory.failure.clone(),
            }),
            troubles: controller.troubles().into_iter().take(MOST_LISTED).collect(),
            unheld: controller
                .sources
                .pods
                .unheld()
                .take(MOST_LISTED)
                .map(|(key, _)| key.to_string())
                .collect(),
            unconfined: self.workloads.contains(&Workloads::Pods).then(|| {
                let pods = controller.sources.pods.pods_to_confine(&controller.cx);
                pods.filter_map(|(confined, why)| {
                    Some(format!("pod {} is not confined: {}", confined.pod, why?))
                })
                .take(MOST_LISTED)
                .collect()
            }),
            fence_failure: protection.fence_failure.clone(),
            left_out: state.allowances.describe_left_out().take(MOST_LISTED).collect(),
            watch_failure: state.watches.failure(),
        }
    }

    async fn write(&mut self, report: Report, is_running: bool) -> Result<(), String> {
        let node = self.agent.read(|state| state.node.clone());
        if self.written.is_none() && is_running {
            self.owner = node_as_owner(&self.client, &node).await.ok().flatten();
        }
        let lease = Lease { node, is_running, renewed: Timestamp::now(), report };
        let (path, body) = lease.encode(&self.namespace, self.owner.as_ref());
        let result = Write::apply(&path, body).send(&self.client).await;
        self.writes
            .get_or_create(&[("result", if result.is_ok() { "success" } else { "error" })])
            .inc();
        self.written = result.is_ok().then_some(lease.report);
        result.map(drop).map_err(|failure| failure.to_string())
    }

    async fn announce_unheld_pods(&mut self) {
        let (node, unheld) = self.agent.read(|state| {
            let pods = state.controller.sources.pods.unheld();
            (
                state.node.clone(),
                pods.map(|(key, uid)| (key.clone(), uid.clone())).collect::<Vec<_>>(),
            )
        });
        for (key, uid) in unheld.iter().filter(|(_, uid)| !self.announced.contains(uid)) {
            let note = "It started without waiting for its routes, so its first packets to them may have been dropped";
            let notice = Notice {
                kind: Kind::POD,
                key,
                uid,
                is_warning: true,
                action: "Hold",
                reason: "NotHeld",
                note,
            };
            if let Err(failure) = notice.event(&node, Timestamp::now()).send(&self.client).await {
                warn!(cause = ?failure.to_string(), "cannot post an Event");
            }
        }
        self.announced = unheld.into_iter().map(|(_, uid)| uid).collect();
    }
}
