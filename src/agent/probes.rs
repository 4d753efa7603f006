//! Runs the probes of this node's producers.

use std::collections::HashMap;
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::Agent;
use super::controller::Controller;
use crate::sources::attachments::probes::Probe;
use crate::sources::attachments::probes::connect::connect;

/// Lets a burst of events cost one new plan of what to probe.
const REPLAN_DELAY: Duration = Duration::from_millis(50);

/// Keeps one task running for each probe.
pub async fn run(agent: Agent) {
    agent.started().await;
    let mut running: HashMap<Probe, AbortHandle> = HashMap::new();
    loop {
        agent.until(|state, _| state.probes_are_stale.then_some(()).ok_or(None)).await;
        sleep(REPLAN_DELAY).await;
        let wanted: Vec<Probe> = agent.update(|state, now| {
            let Controller { sources, cx } = &state.controller;
            let reports = state.prober.replan(&sources.attachments, &*cx.ledger.dataplane, now);
            state.note_health(reports);
            state.probes_are_stale = false;
            state.prober.probes().cloned().collect()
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
            let reports = state.prober.record(&probe, result, now);
            state.note_health(reports);
        });
    }
}
