//! How far a ClusterServiceRoute has got.

use std::collections::BTreeSet;

use anyhow::Context;
use jiff::Timestamp;

use super::{Goal, History, Progress, Watched};
use crate::k8s::lease::{MOST_LISTED, Report};
use crate::model::Key;
use crate::sources::pods::store::ServiceRoute;

pub fn check(
    cluster: &Watched,
    key: &Key,
    goal: Goal,
    history: &mut History,
) -> anyhow::Result<Progress> {
    let (store, now, agents) = (&cluster.stores.pods, Timestamp::now(), cluster.agents()?);
    let stamp = store.routes().fold(0, |stamp, route| stamp ^ route.stamp());
    history.note(store.route(key).map(ServiceRoute::stamp), format!("{stamp:016x}"));
    let plan = store.document(now).into_iter().find(|plan| plan.route == key.name());
    let (routes, unserved) = match (goal, plan) {
        (Goal::Delete, Some(_)) => {
            return Ok(Progress::Waiting(vec!["it has not been deleted".into()]));
        }
        (Goal::Delete, None) => Default::default(),
        (Goal::Installed, plan) => {
            let plan = plan.with_context(|| {
                format!("there is no ClusterServiceRoute {key}; `kubectl get csvcroute` lists them")
            })?;
            if !plan.accepted {
                return Ok(Progress::Refused(vec![format!("{}: {}", plan.reason, plan.message)]));
            }
            (plan.routes, plan.unserved)
        }
    };
    let needed = routes.iter().map(|route| &*route.node);
    // Whom a deleted route selected is unknown, so any node with a pod may still hold it.
    let holders = store.pods().filter(|pod| goal == Goal::Delete && pod.exempt.is_none());
    // A pod that is not scheduled has no node.
    let needed = needed.chain(holders.map(|pod| &*pod.node)).filter(|node| !node.is_empty());
    let nodes: BTreeSet<&str> = agents.keys().copied().chain(needed).collect();
    let behind = nodes.iter().filter_map(|&node| {
        let fault = match agents.get(node) {
            None => "it has no agent for pods".into(),
            Some(lease) => lease.absence(now).map(String::from).or_else(|| {
                let is_current = history.stamps.contains(&lease.report.routes);
                match goal {
                    Goal::Delete if cluster.has_withdrawn(lease, key, is_current) => None,
                    Goal::Delete => Some("it has not confirmed the withdrawal".into()),
                    Goal::Installed if is_current => trouble(&lease.report, key),
                    Goal::Installed => Some("it has not applied this version".into()),
                }
            })?,
        };
        Some(format!("{node}: {fault}"))
    });
    let refused = unserved.iter().filter(|pod| !pod.node.is_empty());
    let refused =
        refused.map(|pod| format!("{} is refused at {}: {}", pod.consumer, pod.dials, pod.message));
    let nobody = agents.is_empty().then(|| cluster.explain_no_agents());
    let missing = nobody.into_iter().chain(behind).chain(refused).collect();
    Ok(Progress::of(missing, nodes.len(), routes.is_empty() && unserved.is_empty()))
}

fn trouble(report: &Report, key: &Key) -> Option<String> {
    match report.troubles.iter().find(|trouble| trouble.route == key.name()) {
        Some(trouble) => {
            Some(format!("{} of its routes carry nothing: {}", trouble.count, trouble.why))
        }
        // Routes are listed before policies, so this one may have been cut off.
        None if report.troubles.len() >= MOST_LISTED
            && report.troubles.iter().all(|trouble| *trouble.route < *key.name()) =>
        {
            Some("more routes carry nothing there than it can list".into())
        }
        None => None,
    }
}
