//! The `watch` source: keeps the catalog equal to the cluster.

use std::sync::Arc;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::Client;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;
use tokio::time::Instant;

use super::catalog::{Resource, Trimmer};
use super::{Answer, Glance, Query, Settings, Shared};
use crate::k8s::watch::{Change, DEFAULT_WATCH_TIMEOUT, Event, Failure, WatchHealth, watch};

pub fn glance(shared: &Shared, query: &Query) -> Glance {
    let catalog = shared.catalog.read();
    let answer = catalog.answer(query, Instant::now());
    Glance { is_coming: answer == Answer::Unknown && catalog.is_loading(), answer }
}

pub fn follow(
    shared: Arc<Shared>,
    client: Client,
    settings: &Settings,
    registry: &mut Registry,
) -> impl Future<Output = ()> + use<> {
    let mut watches = WatchHealth::new(Resource::iter().map(Resource::into), registry);
    let mut events = stream::select_all(Resource::iter().map(|resource| {
        let trimmer = Trimmer(settings.clone());
        let trim = move |key: &_, json: &_| trimmer.trim(resource, key, json);
        let events = watch(client.clone(), resource.collection(), DEFAULT_WATCH_TIMEOUT, trim);
        events.map(move |event| (resource, event)).boxed()
    }));
    async move {
        while let Some((resource, event)) = events.next().await {
            let (result, event) = match event {
                // Most clusters lack Istio, and that is nothing to report.
                Event::Failed(Failure::NotServed) if resource.is_optional() => {
                    (Ok(()), Event::Contact)
                }
                Event::Failed(failure) => (Err(failure.clone()), Event::Failed(failure)),
                event => (Ok(()), event),
            };
            let changes = watches.observe(resource.into(), event, Timestamp::now());
            {
                let (mut catalog, now) = (shared.catalog.write(), Instant::now());
                for Change { key, object } in changes {
                    catalog.set(resource, key, object.present(), now);
                }
                catalog.note_read(resource, result);
            }
            shared.progress.notify_waiters();
            tokio::task::coop::consume_budget().await;
        }
    }
}
