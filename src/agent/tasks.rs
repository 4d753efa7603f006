//! The tasks that run on every platform.

use std::pin::pin;
use std::time::Duration;

use futures::{Stream, StreamExt};
use kube::Client;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Agent;
use super::state::{Decoded, State};
use crate::api::{GROUP, Kind};
use crate::k8s::status::StoredStatus;
use crate::k8s::watch::{Collection, Event, watch};
use crate::sources::Update;

pub fn events(
    agent: Agent,
    client: Client,
    kind: Kind,
    collection: Collection,
    watch_timeout: Duration,
) -> impl Stream<Item = Event<Decoded>> {
    let node = agent.read(|state| state.node.clone());
    watch(client, collection, watch_timeout, move |key, json| {
        let has_status = matches!(kind, Kind::POLICY | Kind::ROUTE);
        let stored = has_status.then(|| StoredStatus::decode(kind, json, &node).map(Box::new));
        let update = Update::decode(kind, key, json)?;
        agent.state.lock().allowances.admit(kind, key, update.weight(json.len()))?;
        Ok((update, stored.transpose()?))
    })
}

pub async fn follow(
    agent: Agent,
    client: Client,
    kind: Kind,
    collection: Collection,
    watch_timeout: Duration,
) {
    let mut events = pin!(events(agent.clone(), client, kind, collection, watch_timeout));
    while let Some(event) = events.next().await {
        agent.update(|state, now| state.observe(kind, event, now));
        // Events that are already buffered would otherwise keep the reconciles waiting.
        tokio::task::coop::consume_budget().await;
    }
}

/// An agent beside an older Galactic is ready and sees nothing, which needs explaining.
pub async fn warn_of_older_groups(client: Client) {
    const OLDER_GROUPS: [&str; 2] = ["cloud.datumapis.com", "network.datumapis.com"];
    let groups = loop {
        match timeout(Duration::from_secs(30), client.list_api_groups()).await {
            Ok(Ok(list)) => break list.groups,
            _ => sleep(Duration::from_secs(30)).await,
        }
    };
    for group in groups.iter().filter(|group| OLDER_GROUPS.contains(&&*group.name)) {
        warn!(
            found = group.name,
            needed = GROUP,
            "the cluster serves an older API group, whose objects this agent does not see"
        );
    }
}

pub async fn cross_deadlines(agent: Agent) {
    loop {
        let is_due = |state: &mut State, now| match state.controller.next_deadline() {
            Some(deadline) if deadline <= now => Ok(()),
            later => Err(later),
        };
        agent.until(is_due).await;
        agent.update(|state, now| state.controller.advance(now));
    }
}

/// Looks for what no event announces.
pub async fn tick(agent: Agent) {
    agent.started().await;
    loop {
        agent.update(|state, now| {
            state.release_routes(now);
            let routes = state.controller.sources.pods.store().routes();
            state.interest.tidy(routes.map(|route| &route.service));
            let horizon = state.horizon.at(now);
            state.controller.with(|sources, cx| {
                sources.pods.requeue_unbound_pods(cx);
                if let Some(horizon) = horizon {
                    sources.attachments.set_health_horizon(horizon, cx);
                }
            });
        });
        sleep(Duration::from_secs(1)).await;
    }
}

pub async fn audit(agent: Agent, interval: Duration) {
    agent.started().await;
    if interval.is_zero() {
        return std::future::pending().await;
    }
    loop {
        sleep(interval).await;
        for subject in agent.read(|state| state.controller.subjects()) {
            let mut is_done = false;
            while !is_done {
                is_done = agent.update(|state, _| state.controller.audit(&subject).is_done);
                yield_now().await;
            }
        }
        agent.update(|state, _| state.controller.finish_audit());
    }
}
