//! The node agent: one owner of all mutable state, and the tasks at its edges.
//!
//! Everything runs on one thread. A task locks the state only for a synchronous step and never
//! across an await, so nothing between an event and its route can wait for the network.

mod allowance;
mod applier;
mod controller;
#[cfg(target_os = "linux")]
mod events;
#[cfg(target_os = "linux")]
mod flow_log;
mod http;
#[cfg(target_os = "linux")]
mod kernel;
mod lease;
mod nodes;
mod observers;
#[cfg(target_os = "linux")]
mod probes;
#[cfg(feature = "replay")]
pub mod replay;
#[cfg(target_os = "linux")]
mod runtime;
mod services;
mod state;
mod status;
mod tasks;
#[cfg(test)]
mod tests;
#[cfg(target_os = "linux")]
mod tunnel;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::info;

use crate::api::{Kind, Workloads};
use crate::dataplane::{Dataplane, DryRun};
use crate::k8s::watch::Collection;
use crate::model::clock::{Shift, signed};
use crate::model::{Encryption, Name, Transport};
use crate::server::{listen, serve, termination};
use crate::sources::attachments::requeue::Mode;
use state::State;

/// Timers count monotonic time and deadlines are wall-clock times, so a long sleep is cut short to
/// notice a clock that was set.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub struct Settings {
    pub node: String,
    pub workloads: Vec<Workloads>,
    /// Where its Lease and the tunnel's Secret are.
    pub namespace: String,
    pub nri_socket: PathBuf,
    pub transport: Transport,
    pub tunnel_port: u16,
    pub encryption: Encryption,
    pub checks_sources: bool,
    pub has_flow_log: bool,
    pub max_flows: u32,
    pub max_consumer_flows: u32,
    pub mode: Mode,
    pub dry_run: bool,
    pub metrics_addr: SocketAddr,
    pub admin_addr: SocketAddr,
    pub pin_dir: PathBuf,
    pub max_routes: u32,
    pub fabric: Vec<Name>,
    pub bgp_namespace: String,
    pub ack_ttl: Duration,
    pub audit_interval: Duration,
    pub watch_timeout: Duration,
}

impl Settings {
    fn has_tunnel(&self) -> bool {
        self.workloads.contains(&Workloads::Pods) || self.transport == Transport::Vxlan
    }

    /// A dry run writes nothing, and reads the Nodes instead.
    fn has_records(&self) -> bool {
        self.has_tunnel() && !self.dry_run
    }

    fn kinds(&self) -> impl Iterator<Item = Kind> {
        let planned = self.workloads.iter().flat_map(|workloads| workloads.kinds(self.transport));
        planned.chain(self.has_tunnel().then_some(Kind::NODE)).unique()
    }
}

/// Runs until the process is told to stop. The routes stay in the kernel.
pub async fn run(client: Client, settings: Settings) -> anyhow::Result<()> {
    let mut tasks = JoinSet::new();
    let agent = if settings.dry_run {
        Agent::new(&settings, Box::new(DryRun))
    } else {
        start_dataplane(&settings, &client, &mut tasks)?
    };
    let metrics = listen(settings.metrics_addr, "--metrics-addr")?;
    let admin = listen(settings.admin_addr, "--admin-addr")?;
    info!(
        node = settings.node,
        requeue = %settings.mode,
        dry_run = settings.dry_run,
        metrics = %metrics.local_addr()?,
        admin = %admin.local_addr()?,
        "starting"
    );

    for kind in settings.kinds() {
        let (agent, client, all) = (agent.clone(), client.clone(), Collection::of(kind));
        let collection = match kind {
            Kind::NODE if settings.has_records() => {
                tasks.spawn(nodes::follow(agent, client, &settings));
                continue;
            }
            _ if services::KINDS.contains(&kind) => {
                tasks.spawn(services::follow(agent, client, kind, settings.watch_timeout));
                continue;
            }
            Kind::POD => all.with_fields(format!("spec.nodeName={}", settings.node)),
            _ => all,
        };
        tasks.spawn(tasks::follow(agent, client, kind, collection, settings.watch_timeout));
    }
    tasks.spawn(applier::run(agent.clone()));
    tasks.spawn(tasks::cross_deadlines(agent.clone()));
    tasks.spawn(tasks::audit(agent.clone(), settings.audit_interval));
    tasks.spawn(tasks::tick(agent.clone()));
    if !settings.dry_run {
        tasks.spawn(status::keep_writing(agent.clone(), client.clone(), signed(settings.ack_ttl)));
    }
    if settings.workloads.contains(&Workloads::Attachments) {
        tokio::spawn(tasks::warn_of_older_groups(client.clone()));
    }
    let mut lease =
        lease::Keeper::new(agent.clone(), client, &settings, admin.local_addr()?.port());
    let result = tokio::select! {
        result = termination() => Ok(result?),
        () = lease.keep(), if !settings.dry_run => Ok(()),
        never = serve(metrics, http::public(agent.clone())) => match never {},
        never = serve(admin, http::admin(agent)) => match never {},
        // None of them ends by design. An agent that limps on would look healthy.
        ended = tasks.join_next() => anyhow::bail!("a task of the agent ended: {ended:?}"),
    };
    lease.release().await;
    result
}

#[cfg(target_os = "linux")]
use kernel::start_dataplane;

#[cfg(not(target_os = "linux"))]
fn start_dataplane(_: &Settings, _: &Client, _: &mut JoinSet<()>) -> anyhow::Result<Agent> {
    anyhow::bail!("the dataplane needs Linux; pass --dry-run to plan without it")
}

/// A handle on the state.
#[derive(Clone)]
struct Agent {
    state: Arc<Mutex<State>>,
    changes: watch::Sender<()>,
}

impl Agent {
    fn new(settings: &Settings, dataplane: Box<dyn Dataplane>) -> Self {
        Self {
            state: Arc::new(Mutex::new(State::new(settings, dataplane))),
            changes: watch::Sender::new(()),
        }
    }

    fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.state.lock())
    }

    /// Changes the state, and wakes the agent's own few tasks. Clients may be many, so each of those
    /// waits for its own subject, with `State::follow_consumer`.
    fn update<T>(&self, change: impl FnOnce(&mut State, Timestamp) -> T) -> T {
        let (mut state, now) = (self.state.lock(), Timestamp::now());
        let result = change(&mut state, now);
        state.settle(now);
        self.changes.send_replace(());
        result
    }

    /// Tries `poll` after every change until it gives `Ok`. Its `Err` may name a time to try anyway.
    async fn until<T>(
        &self,
        mut poll: impl FnMut(&mut State, Timestamp) -> Result<T, Option<Timestamp>>,
    ) -> T {
        let mut changes = self.changes.subscribe();
        loop {
            let now = Timestamp::now();
            let result = poll(&mut self.state.lock(), now);
            match result {
                Ok(value) => return value,
                Err(None) => drop(changes.changed().await),
                Err(Some(time)) => drop(
                    tokio::time::timeout(time.remaining(now).min(LONGEST_SLEEP), changes.changed())
                        .await,
                ),
            }
        }
    }

    async fn started(&self) {
        self.until(|state, _| state.controller.cx.has_started.then_some(()).ok_or(None)).await;
    }
}
