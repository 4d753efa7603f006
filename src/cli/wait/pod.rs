//! Whether a pod's node enforces what the pod's labels and its namespace's call for. Nothing is written
//! to the API server for a pod, so this asks the node's agent.

use std::time::Duration;

use anyhow::Context;
use kube::Client;
use tokio::time::{Instant, sleep_until};

use super::{Args, Progress};
use crate::api::PodKind;
use crate::cli::admin::Destination;
use crate::k8s::watch::{Collection, Head, change};
use crate::model::Key;
use crate::sources::pods::store::{Store, Update};

/// How long the agent is given to reach what the cluster said, before that is read again.
const ROUND: Duration = Duration::from_secs(1);
const SHORTEST_ROUND: Duration = Duration::from_millis(200);

pub async fn wait(client: Client, key: &Key, args: &Args) -> anyhow::Result<Progress> {
    let deadline = Instant::now() + args.timeout;
    loop {
        let started = Instant::now();
        let progress = check(&client, key, args, ROUND.min(deadline - started)).await?;
        if !matches!(progress, Progress::Waiting(_)) || Instant::now() >= deadline {
            return Ok(progress);
        }
        sleep_until(started + SHORTEST_ROUND).await;
    }
}

async fn check(
    client: &Client,
    key: &Key,
    args: &Args,
    patience: Duration,
) -> anyhow::Result<Progress> {
    let store = read(client, key).await?;
    let pod = store
        .pod(key)
        .with_context(|| format!("there is no Pod {key}; `kubectl get pods -A` lists them"))?;
    if let Some(exempt) = pod.exempt {
        return Ok(Progress::Refused(vec![exempt.to_string()]));
    }
    if pod.node.is_empty() {
        return Ok(Progress::Waiting(vec!["it has no node yet".into()]));
    }
    let consumer = pod.as_consumer(&[]);
    let stamp = store.stamp_for(&pod.runtime_uid, &consumer);
    let path = format!("/wait/pod/{key}?stamp={stamp}&timeout={}ms", patience.as_millis());
    let agent =
        Destination::on_node(client.clone(), &pod.node, args.admin_addr, &args.agents).await;
    // An agent that is being replaced is worth waiting for.
    Ok(match async { agent?.get(&path).await }.await {
        Ok(_) => Progress::Done {
            nodes: 1,
            selects_nothing: store.routes_selecting(&consumer).is_empty(),
        },
        Err(cause) => Progress::Waiting(vec![format!("{}: {cause:#}", pod.node)]),
    })
}

/// The pod, its namespace and every route.
async fn read(client: &Client, pod: &Key) -> anyhow::Result<Store> {
    let all = |kind: PodKind| Collection::new(kind.resource());
    let named = |kind, name| all(kind).with_fields(format!("metadata.name={name}"));
    let mut store = Store::default();
    for (kind, collection) in [
        (PodKind::Pod, named(PodKind::Pod, pod.name()).in_namespace(pod.namespace())),
        (PodKind::Namespace, named(PodKind::Namespace, pod.namespace())),
        (PodKind::Route, all(PodKind::Route)),
    ] {
        let add = |head: Head<'_>, json: &str| {
            let decoded =
                change(&collection, |key, json| Update::decode(kind, key, json), head.key(), json);
            decoded.object.present().into_iter().for_each(|update| drop(store.apply(update)));
        };
        collection.list(client, add).await.with_context(|| format!("cannot list {kind}"))?;
    }
    Ok(store)
}
