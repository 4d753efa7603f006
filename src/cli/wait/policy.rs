//! How far a ServiceRoutePolicy has got.

use anyhow::{Context, bail};
use itertools::Itertools;
use jiff::Timestamp;

use super::{History, Progress, Watched};
use crate::api::Acknowledgment;
use crate::k8s::lease::{Lease, policies_digest};
use crate::model::Key;
use crate::sources::attachments::plan::{Planner, digest};
use crate::sources::attachments::store::Policy;

pub fn check_installed(cluster: &Watched, key: &Key) -> anyhow::Result<Progress> {
    let (store, now) = (&cluster.stores.attachments, Timestamp::now());
    let policy = store.policies().get(key).with_context(|| {
        format!("there is no ServiceRoutePolicy {key}; `kubectl get svcroute -A` lists them")
    })?;
    let outcome = Planner::new(store, now).outcome(policy);
    if !outcome.verdict.is_accepted() {
        return Ok(Progress::Refused(vec![format!(
            "{}: {}",
            outcome.verdict.reason, outcome.verdict.message
        )]));
    }
    if !outcome.unserved.is_empty() {
        let describe = |unserved: &crate::sources::attachments::plan::Unserved| {
            format!(
                "{0} is unserved: {1}; try `serviceroute explain {0}`",
                unserved.consumer, unserved.reason
            )
        };
        return Ok(Progress::Refused(outcome.unserved.iter().map(describe).collect()));
    }
    if policy.vpc.is_none() {
        bail!(
            "{key} has no consumerVPCRef, so nodes do not acknowledge it; run `serviceroute routes` on a node instead"
        );
    }
    // An agent need not have a Lease, nor this account the right to read it.
    let agents = cluster.agents().inspect_err(warn_once).unwrap_or_default();
    let by_node = outcome.routes.iter().into_group_map_by(|route| &*route.path.node);
    let missing = by_node.iter().sorted_by_key(|(node, _)| *node).filter_map(|(&node, routes)| {
        if let Some(absence) = agents.get(node).and_then(|lease| lease.absence(now)) {
            return Some(format!("{node}: {absence}"));
        }
        let entry = cluster.acknowledgments.iter().find(|entry| entry.node_name == node);
        Some(format!("{node} {}", fault(entry, policy, &digest(routes.iter().copied()), now)?))
    });
    Ok(Progress::of(missing.collect(), by_node.len(), by_node.is_empty()))
}

fn warn_once(error: &anyhow::Error) {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| tracing::warn!(cause = ?error.to_string(), "a stopped agent's acknowledgment will still count"));
}

fn fault(
    entry: Option<&Acknowledgment>,
    policy: &Policy,
    digest: &str,
    now: Timestamp,
) -> Option<&'static str> {
    match entry {
        None => Some("has not acknowledged it; is the agent running there?"),
        Some(entry) if entry.valid_until.0 <= now => {
            Some("let its acknowledgment expire; is the agent running there?")
        }
        Some(entry)
            if entry.policy_uid != policy.uid || entry.observed_generation != policy.generation =>
        {
            Some("has acknowledged an earlier version")
        }
        Some(entry) if entry.input_digest != digest => {
            Some("has acknowledged other routes than the plan gives it")
        }
        Some(entry) if !entry.ready => {
            Some("has not installed all its routes; `serviceroute routes` there says why")
        }
        Some(_) => None,
    }
}

pub fn check_withdrawn(
    cluster: &Watched,
    key: &Key,
    history: &mut History,
) -> anyhow::Result<Progress> {
    let (policies, agents) = (cluster.stores.attachments.policies(), cluster.agents()?);
    if policies.get(key).is_some() {
        *history = History::default();
        return Ok(Progress::Waiting(vec!["it has not been deleted".into()]));
    }
    history.note(None, policies_digest(policies.iter().map(|policy| &policy.key)));
    let has_withdrawn = |lease: &Lease| {
        cluster.has_withdrawn(lease, key, history.stamps.contains(&lease.report.policies))
    };
    let missing = agents.iter().filter_map(|(node, lease)| {
        let fault = lease.absence(Timestamp::now());
        Some(format!(
            "{node}: {}",
            fault.or((!has_withdrawn(lease)).then_some("it has not confirmed the withdrawal"))?
        ))
    });
    // An agent of the last release has no Lease, and may hold the policy all the same.
    let nodes =
        cluster.stores.attachments.attachments().all_ready().map(|ready| &*ready.get().node);
    let unheard = nodes.filter(|node| !agents.contains_key(node)).unique().sorted();
    let unheard = unheard.map(|node| format!("{node}: it has attachments, but no agent's Lease"));
    let nobody = agents.is_empty().then(|| cluster.explain_no_agents());
    Ok(Progress::of(missing.chain(nobody).chain(unheard).collect(), agents.len(), false))
}
