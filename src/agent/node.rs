//! The tasks that touch the node: interface tracking, probes and housekeeping of kernel state.

use std::collections::HashMap;
use std::time::Duration;

use tokio::task::{AbortHandle, JoinSet, spawn_blocking};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::state::State;
use super::{Agent, Settings};
use crate::dataplane::kernel::{FlowSweeper, Kernel, watch_links};
use crate::health::Probe;
use crate::health::connect::connect;

const HOUSEKEEPING: Duration = Duration::from_secs(30);
/// Lets a burst of events cost one new plan of what to probe.
const REPLAN_DELAY: Duration = Duration::from_millis(50);

pub fn start_dataplane(settings: &Settings, tasks: &mut JoinSet<()>) -> anyhow::Result<Agent> {
    let (kernel, sweeper) =
        Kernel::open(&settings.pin_dir, settings.max_routes, settings.fabric.clone())?;
    let agent = Agent::new(settings, Box::new(kernel));
    tasks.spawn(follow_links(agent.clone()));
    tasks.spawn(keep_house(agent.clone(), sweeper));
    tasks.spawn(run_probes(agent.clone()));
    Ok(agent)
}

async fn follow_links(agent: Agent) {
    watch_links(|event| {
        agent.update(|state, _| {
            state.controller.apply_link_event(event);
            (state.has_listed_links, state.probes_are_stale) = (true, true);
        });
    })
    .await;
}

async fn keep_house(agent: Agent, mut sweeper: FlowSweeper) {
    agent.started().await;
    while let Ok((flows, returned)) = spawn_blocking(move || (sweeper.sweep(), sweeper)).await {
        sweeper = returned;
        agent.update(|state, _| {
            state.controller.note_map_use("flows", flows, FlowSweeper::CAPACITY);
            state.controller.tidy();
        });
        sleep(HOUSEKEEPING).await;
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
            let State { health, controller, outbox, .. } = state;
            health
                .replan(controller, now)
                .into_iter()
                .for_each(|report| outbox.touch_report(report));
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
            state
                .health
                .record(&probe, result, now)
                .into_iter()
                .for_each(|report| state.outbox.touch_report(report));
        });
    }
}
