//! Reads the kernel's events, for as long as someone listens.

use std::time::Duration;

use tokio::time::sleep;
use tracing::warn;

use super::Agent;
use crate::dataplane::kernel::Events;

/// Together these bound the share of the agent's thread that listeners can take.
const EVENTS_PER_STEP: usize = 256;
const EVENT_STEP: Duration = Duration::from_millis(10);

/// The kernel reports only while someone listens.
pub async fn relay(agent: Agent, mut events: Events) {
    let switch = |events: &mut Events, is_live| {
        if let Err(error) = events.set_observed(is_live) {
            warn!(%error, "cannot switch the kernel's events");
        }
        agent.update(|state, _| state.observers.is_live = is_live);
    };
    // Nothing has a name before that.
    agent.started().await;
    loop {
        agent.until(|state, _| (!state.observers.is_empty()).then_some(()).ok_or(None)).await;
        switch(&mut events, true);
        while agent.read(|state| !state.observers.is_empty()) {
            let seen = events.take(EVENTS_PER_STEP);
            agent.update(|state, now| {
                state.observers.publish(seen, events.take_lost(), &state.controller, now)
            });
            sleep(EVENT_STEP).await;
        }
        switch(&mut events, false);
    }
}
