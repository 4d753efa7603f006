//! Follows only the Services that routes name, and their slices.

mod interest;
mod scope;

use std::time::Duration;

use futures::StreamExt;
use kube::Client;
use tokio::time::sleep;

pub use interest::Interest;

use super::{Agent, tasks};
use crate::api::Kind;
use crate::k8s::watch::{Event, Group};
use scope::Scope;

pub const KINDS: [Kind; 2] = [Kind::SERVICE, Kind::SLICE];

pub async fn follow(agent: Agent, client: Client, kind: Kind, watch_timeout: Duration) {
    let mut wanted = agent.read(|state| state.interest.subscribe());
    let (mut scope, mut group) = (
        Scope::default(),
        Group::new(|collection| {
            tasks::events(agent.clone(), client.clone(), kind, collection, watch_timeout).boxed()
        }),
    );
    // The first change comes with the routes' list.
    while wanted.changed().await.is_ok() {
        let services = wanted.borrow_and_update().clone();
        scope.cover(&services);
        group.follow(scope.collections(kind));
        let mut is_complete = false;
        loop {
            let is_idle = group.is_empty();
            let event = tokio::select! {
                biased;
                _ = wanted.changed() => break wanted.mark_changed(),
                event = group.next() => event,
                // With nothing to watch, nothing is stale.
                () = sleep(watch_timeout), if is_idle => Event::Contact,
            };
            agent.update(|state, now| {
                state.watches.set_partly_down(kind.name(), group.is_failing());
                state.observe(kind, event, now);
                if !is_complete && group.is_complete() {
                    is_complete = true;
                    state.interest.note_listed(kind, services.clone());
                    state.release_routes(now);
                }
            });
            tokio::task::coop::consume_budget().await;
        }
    }
}
