//! The planner: verdicts, producer choice, SIDs, claims and routes, as pure functions of a store and
//! a time. The agent and every command share it.

mod choice;
mod claims;
mod document;
mod explain;
mod route;
mod sid;
mod verdict;

#[cfg(test)]
mod tests;

pub use choice::{Choice, Health, draining, health};
pub use claims::{Contest, contests};
pub use document::{PlannedProducer, PlannedRoute, PolicyPlan, Unserved};
pub use route::{Path, Peer, Producer, Reach, Route, RouteKind, UnservedReason, digest};
pub use sid::{sid, vrf_name};

pub use verdict::{Reason, Service, Verdict, judge};

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use jiff::Timestamp;

use crate::model::Key;
use crate::sources::attachments::store::{Policy, Store};

/// A whole cell's plan at one moment, worked out from scratch.
pub struct Planner<'a> {
    pub store: &'a Store,
    pub now: Timestamp,
    rivals: HashMap<Key, BTreeSet<Key>>,
}

/// What one policy comes to across the cell.
pub struct Outcome {
    pub verdict: Verdict,
    /// By consumer, with the consumer's half of a remote path first.
    pub routes: Vec<Route>,
    pub unserved: Vec<Unserved>,
}

impl<'a> Planner<'a> {
    pub fn new(store: &'a Store, now: Timestamp) -> Self {
        let mut rivals: HashMap<Key, BTreeSet<Key>> = HashMap::new();
        let contests =
            store.attachments().all_ready().flat_map(|consumer| contests(store, consumer, now));
        for contest in contests.unique() {
            for (policy, rival) in contest.rivalries() {
                rivals.entry(policy.clone()).or_default().insert(rival.clone());
            }
        }
        Self { store, now, rivals }
    }

    pub fn decide(&self, policy: &'a Policy) -> (Verdict, Option<Service<'a>>) {
        let rivals = self.rivals.get(&policy.key).into_iter().flatten().cloned().collect();
        Verdict::decide(self.store, policy, rivals, self.now)
    }

    pub fn outcome(&self, policy: &'a Policy) -> Outcome {
        let (verdict, service) = self.decide(policy);
        let mut outcome = Outcome { verdict, routes: Vec::new(), unserved: Vec::new() };
        let Some(service) = service else { return outcome };
        for consumer in self.store.consumers(policy).sorted_by(|a, b| a.key.cmp(&b.key)) {
            match service.routes(consumer) {
                Ok(routes) => outcome.routes.extend(routes),
                Err(reason) => {
                    outcome.unserved.push(Unserved { consumer: consumer.key.clone(), reason })
                }
            }
        }
        outcome
    }

    pub fn document(&self) -> Vec<PolicyPlan> {
        let policies =
            self.store.policies().iter().sorted_by_key(|policy| &policy.key).map(|policy| {
                let Outcome { verdict, routes, unserved } = self.outcome(policy);
                PolicyPlan::new(
                    &policy.key,
                    &verdict,
                    routes.iter().map(PlannedRoute::new).collect(),
                    unserved,
                )
            });
        policies.collect()
    }
}
