//! How far a ClusterServiceRoute has got.

use std::collections::BTreeSet;

use anyhow::Context;
use jiff::Timestamp;

use super::{Goal, History, Progress, Watched};
use crate::Key;
use crate::lease::Report;
use crate::pods::ServiceRoute;

pub fn check(
    cluster: &Watched,
    key: &Key,
    goal: Goal,
    history: &mut History,
) -> anyhow::Result<Progress> {
    let (cell, now, agents) = (&cluster.cells.pods, Timestamp::now(), cluster.agents()?);
    let stamp = cell.routes().fold(0, |stamp, route| stamp ^ route.stamp());
    history.note(cell.route(key).map(ServiceRoute::stamp), format!("{stamp:016x}"));
    let plan = cell.document(now).into_iter().find(|plan| plan.route == key.name());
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
    // A pod that is not scheduled has no node.
    let needed = routes.iter().map(|route| &*route.node).filter(|node| !node.is_empty());
    let nodes: BTreeSet<&str> = agents.keys().copied().chain(needed).collect();
    let behind = nodes.iter().filter_map(|&node| {
        let fault = match agents.get(node) {
            None => "it has no agent for pods".into(),
            Some(lease) => lease
                .absence(now)
                .map(String::from)
                .or_else(|| fault(&lease.report, key, history))?,
        };
        Some(format!("{node}: {fault}"))
    });
    let refused = unserved.iter().filter(|it| !it.node.is_empty());
    let refused =
        refused.map(|it| format!("{} is refused at {}: {}", it.consumer, it.dials, it.message));
    let nobody = agents.is_empty().then(|| cluster.explain_no_agents());
    let missing = nobody.into_iter().chain(behind).chain(refused).collect();
    Ok(Progress::of(missing, nodes.len(), routes.is_empty() && unserved.is_empty()))
}

fn fault(report: &Report, key: &Key, history: &History) -> Option<String> {
    if !history.stamps.contains(&report.routes) {
        return Some("it has not applied this version".into());
    }
    let trouble = report.troubles.iter().find(|trouble| trouble.route == key.name())?;
    Some(format!("{} of its routes carry nothing: {}", trouble.count, trouble.why))
}
