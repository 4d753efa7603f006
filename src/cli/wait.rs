//! `serviceroute wait`

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::StreamExt;
use futures::stream::select_all;
use jiff::Timestamp;
use prometheus_client::registry::Registry;
use serde::de::IgnoredAny;
use strum::IntoEnumIterator;
use tokio::time::{Instant, timeout_at};

use super::Exit;
use super::options::{Bgp, Cluster, duration, namespace, qualify};
use super::output::{BAD, GOOD, Table, print_tables};
use crate::Key;
use crate::api::{Acknowledgment, Kind, Object, PolicyStatus, parse};
use crate::cell::{Cell, Policy, Update};
use crate::plan::{Planner, Route, digest};
use crate::watch::{Change, Collection, DEFAULT_WATCH_TIMEOUT, Standings, watch};

/// Events are gathered for this long between two plans.
const BATCH: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// The ServiceRoutePolicy, which must have a consumerVPCRef
    #[arg(value_name = "NAMESPACE/POLICY")]
    policy: String,
    /// How long to wait
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = duration)]
    timeout: Duration,
    /// The namespace of a bare policy name
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    #[command(flatten)]
    bgp: Bgp,
}

enum Progress {
    Done(usize),
    /// Waiting cannot help.
    Refused(Vec<String>),
    Waiting(Vec<String>),
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let client = cluster.connect().await?;
    let key =
        qualify(&args.policy, args.namespace.as_deref().unwrap_or(client.default_namespace()))?;
    let mut events = select_all(Kind::iter().map(|kind| {
        let key = &key;
        let decode = move |at: &Key, json: &str| {
            let acknowledgments =
                (kind == Kind::Policy && at == key).then(|| acknowledgments(json)).transpose()?;
            Ok((Update::decode(kind, at, json)?, acknowledgments))
        };
        let events =
            watch(client.clone(), Collection::new(kind.resource()), DEFAULT_WATCH_TIMEOUT, decode);
        Box::pin(events.map(move |event| (kind, event)))
    }));

    let mut standings = Standings::new(Kind::iter().map(Kind::into), &mut Registry::default());
    let (mut cell, mut entries) = (Cell::new(&args.bgp.bgp_namespace), Vec::new());
    let deadline = Instant::now() + args.timeout;
    // Even a timeout of zero gets its one look at the cluster.
    let first_look = deadline.max(Instant::now() + Duration::from_secs(10));
    let progress = loop {
        let batch_end = Instant::now() + BATCH;
        while let Ok(Some((kind, event))) = timeout_at(batch_end, events.next()).await {
            for Change { key, object } in standings.observe(kind.into(), event, Timestamp::now()) {
                let (update, found) =
                    object.present().unwrap_or((Update::removal(kind, key), None));
                entries = found.unwrap_or(entries);
                cell.apply(update);
            }
        }
        match standings.are_synced().then(|| check(&cell, &key, &entries)).transpose()? {
            None if Instant::now() >= first_look => {
                bail!(
                    "cannot read the cluster: {}",
                    standings.explain_unsynced().replace('\n', "; ")
                )
            }
            None => {}
            Some(Progress::Waiting(_)) if Instant::now() < deadline => {}
            Some(progress) => break progress,
        }
    };
    report(&key, progress)
}

fn acknowledgments(json: &str) -> Result<Vec<Acknowledgment>, String> {
    Ok(parse::<Object<IgnoredAny, PolicyStatus>>(json)?
        .status
        .and_then(|status| status.nodes)
        .unwrap_or_default())
}

fn check(cell: &Cell, key: &Key, entries: &[Acknowledgment]) -> anyhow::Result<Progress> {
    let policy = cell.policies().get(key);
    let policy = policy.with_context(|| {
        format!("there is no ServiceRoutePolicy {key}; `kubectl get svcroute -A` lists them")
    })?;
    let now = Timestamp::now();
    let outcome = Planner::new(cell, now).outcome(policy);
    if !outcome.verdict.is_accepted() {
        return Ok(Progress::Refused(vec![format!(
            "{}: {}",
            outcome.verdict.reason, outcome.verdict.message
        )]));
    }
    if !outcome.unserved.is_empty() {
        let describe = |it: &crate::Unserved| {
            format!("{0} is unserved: {1}; try `serviceroute explain {0}`", it.consumer, it.reason)
        };
        return Ok(Progress::Refused(outcome.unserved.iter().map(describe).collect()));
    }
    if policy.vpc.is_none() {
        bail!(
            "{key} has no consumerVPCRef, so nodes do not acknowledge it; run `serviceroute routes` on a node instead"
        );
    }
    let mut by_node: BTreeMap<&str, Vec<&Route>> = BTreeMap::new();
    outcome
        .routes
        .iter()
        .for_each(|route| by_node.entry(&route.path.node).or_default().push(route));
    let missing = by_node.iter().filter_map(|(&node, routes)| {
        let entry = entries.iter().find(|entry| entry.node_name == node);
        Some(format!("{node} {}", fault(entry, policy, &digest(routes.iter().copied()), now)?))
    });
    Ok(match missing.collect::<Vec<_>>() {
        missing if missing.is_empty() => Progress::Done(by_node.len()),
        missing => Progress::Waiting(missing),
    })
}

fn fault(
    entry: Option<&Acknowledgment>,
    policy: &Policy,
    digest: &str,
    now: Timestamp,
) -> Option<&'static str> {
    match entry {
        None => Some("has not acknowledged it; is the agent running there?"),
        Some(it) if it.valid_until.0 <= now => {
            Some("let its acknowledgment expire; is the agent running there?")
        }
        Some(it) if it.policy_uid != policy.uid || it.observed_generation != policy.generation => {
            Some("has acknowledged an earlier version")
        }
        Some(it) if it.input_digest != digest => {
            Some("has acknowledged other routes than the plan gives it")
        }
        Some(it) if !it.ready => {
            Some("has not installed all its routes; `serviceroute routes` there says why")
        }
        Some(_) => None,
    }
}

fn report(key: &Key, progress: Progress) -> anyhow::Result<Exit> {
    let (answer, headline, details) = match progress {
        Progress::Done(nodes) => (
            Exit::Yes,
            format!("{key} is installed on every node that needs it ({nodes})"),
            Vec::new(),
        ),
        Progress::Refused(causes) => {
            (Exit::No, format!("{key} does not serve all its consumers:"), causes)
        }
        Progress::Waiting(nodes) => (Exit::No, format!("timed out waiting for {key}:"), nodes),
    };
    let mut lines = Table::new(&[]);
    lines.row(if answer == Exit::Yes { GOOD } else { BAD }, [&headline]);
    details.iter().for_each(|detail| lines.row(super::output::PLAIN, [&format!("  {detail}")]));
    print_tables(&[lines], "").map(|()| answer)
}
