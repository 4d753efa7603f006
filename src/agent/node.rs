//! The tasks that touch the node: interface tracking, probes and housekeeping of kernel state.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use tokio::sync::Notify;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::warn;

use super::state::Gate;
use super::{Agent, Settings, runtime, tunnel};
use crate::dataplane::LinkEvent;
use crate::dataplane::kernel::tunnel::{Keys, Peers};
use crate::dataplane::kernel::{Events, Kernel, Options, watch_links};
use crate::health::Probe;
use crate::health::connect::connect;
use crate::route::NodeId;
use crate::source::Workloads;

const HOUSEKEEPING: Duration = Duration::from_secs(30);
/// Lets a burst of events cost one new plan of what to probe.
const REPLAN_DELAY: Duration = Duration::from_millis(50);

/// The same for changes to the routing table, which a fabric makes by the thousand.
const REROUTE_DELAY: Duration = Duration::from_millis(200);
/// Together these bound the share of the agent's thread that listeners can take.
const EVENTS_PER_STEP: usize = 256;
const EVENT_STEP: Duration = Duration::from_millis(10);

pub fn start_dataplane(
    settings: &Settings,
    client: &Client,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<Agent> {
    let hooked = Arc::new(Notify::new());
    let (kernel, events) = Kernel::open(&Options {
        hooked: hooked.clone(),
        node: NodeId::of(&settings.node),
        pin_dir: settings.pin_dir.clone(),
        max_routes: settings.max_routes,
        max_flows: settings.max_flows,
        max_consumer_flows: settings.max_consumer_flows,
        fabric: settings.fabric.clone(),
        tunnel_port: settings.has_tunnel().then_some(settings.tunnel_port),
    })?;
    let maps = kernel.maps();
    let agent = Agent::new(settings, Box::new(kernel));
    agent.update(|state, _| state.gates.insert(Gate::Links));
    tasks.spawn(follow_links(agent.clone(), !settings.fabric.is_empty()));
    tasks.spawn(follow_hooks(agent.clone(), hooked));
    tasks.spawn(keep_house(agent.clone()));
    tasks.spawn(run_probes(agent.clone()));
    tasks.spawn(relay_events(agent.clone(), events));
    if settings.workloads.contains(&Workloads::Pods) {
        tasks.spawn(runtime::follow(agent.clone(), settings.nri_socket.clone()));
    }
    if settings.has_tunnel() {
        tasks.spawn(tunnel::follow_secret(
            agent.clone(),
            client.clone(),
            settings,
            Keys::open(&maps)?,
        ));
        tasks.spawn(tunnel::check_peers(agent.clone(), Peers::open(&maps, settings.tunnel_port)?));
    }
    Ok(agent)
}

async fn follow_links(agent: Agent, has_fabric: bool) {
    let rerouted = Notify::new();
    let links = watch_links(has_fabric, |event| match event {
        LinkEvent::Rerouted => rerouted.notify_one(),
        event => agent.update(|state, _| {
            state.controller.apply_link_event(event);
            state.gates.remove(&Gate::Links);
            state.probes_are_stale = true;
        }),
    });
    let routes = async {
        loop {
            rerouted.notified().await;
            agent.update(|state, _| state.controller.apply_link_event(LinkEvent::Rerouted));
            sleep(REROUTE_DELAY).await;
        }
    };
    tokio::join!(links, routes);
}

async fn follow_hooks(agent: Agent, hooked: Arc<Notify>) {
    loop {
        hooked.notified().await;
        agent.update(|state, _| state.controller.follow_hooks());
    }
}

async fn keep_house(agent: Agent) {
    agent.started().await;
    loop {
        let has_more = agent.update(|state, _| state.controller.tidy());
        sleep(if has_more { Duration::from_millis(5) } else { HOUSEKEEPING }).await;
    }
}

/// The kernel reports only while someone listens.
async fn relay_events(agent: Agent, mut events: Events) {
    let switch = |events: &mut Events, is_live| {
        if let Err(error) = events.set_observed(is_live) {
            warn!(%error, "cannot switch the kernel's events");
        }
        agent.update(|state, _| state.observers.is_live = is_live);
    };
    loop {
        agent.until(|state, _| (!state.observers.is_empty()).then_some(()).ok_or(None)).await;
        switch(&mut events, true);
        while agent.read(|state| !state.observers.is_empty()) {
            let sightings = std::iter::from_fn(|| events.take()).take(EVENTS_PER_STEP).collect();
            agent.update(|state, now| {
                state.observers.publish(sightings, events.take_lost(), &state.controller, now)
            });
            sleep(EVENT_STEP).await;
        }
        switch(&mut events, false);
    }
}

/// Keeps one task running for each probe.
async fn run_probes(agent: Agent) {
    agent.started().await;
    let mut running: HashMap<Probe, AbortHandle> = HashMap::new();
    loop {
        agent.until(|state, _| state.probes_are_stale.then_some(()).ok_or(None)).await;
        sleep(REPLAN_DELAY).await;
        let wanted: Vec<Probe> = agent.update(|state, now| {
            let reports = state.health.replan(&state.controller, now);
            state.note_health(reports);
            state.probes_are_stale = false;
            state.health.probes().cloned().collect()
        });
        let mut earlier = std::mem::take(&mut running);
        for probe in wanted {
            let task = earlier.remove(&probe).unwrap_or_else(|| {
                tokio::spawn(repeat(agent.clone(), probe.clone())).abort_handle()
            });
            running.insert(probe, task);
        }
        earlier.values().for_each(AbortHandle::abort);
    }
}

async fn repeat(agent: Agent, probe: Probe) {
    let Some((device, address)) = probe.destination else { return };
    let mut ticks = interval(probe.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let result = connect(&probe, device.index, address).await;
        agent.update(|state, now| {
            let reports = state.health.record(&probe, result, now);
            state.note_health(reports);
        });
    }
}
