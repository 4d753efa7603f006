//! The plan document, cut to this node.

use itertools::Itertools;

use super::Controller;
use super::policies::Slot;
use crate::Key;
use crate::plan::{Installation, Packets, Plan, PlannedRoute, PolicyPlan, Unserved};
use crate::pods::Writer;
use crate::route::RouteId;

/// A document that is written a step at a time, since a producer's node has a route for each
/// consumer in the cell.
pub struct Draft {
    pub plan: Plan,
    /// Last first.
    unwritten: Vec<Key>,
    /// While the plan's last policy is unfinished, its consumer that was written last.
    written: Option<Key>,
}

impl Controller {
    pub fn begin_document(&self) -> Draft {
        Draft {
            plan: Plan { policies: Vec::new(), cluster_service_routes: self.write_pods().finish() },
            unwritten: self.policies.reconciled.keys().cloned().sorted().rev().collect(),
            written: None,
        }
    }

    /// Takes one step, and returns whether the document is whole.
    pub fn write_document(&self, draft: &mut Draft) -> bool {
        let mut step = self.step();
        while step.take() {
            if draft.written.is_none() {
                let Some(key) = draft.unwritten.pop() else { return true };
                let Some(held) = self.policies.reconciled.get(&key) else { continue };
                draft.plan.policies.push(PolicyPlan::new(
                    &key,
                    &held.verdict,
                    Vec::new(),
                    Vec::new(),
                ));
            }
            if let Some(policy) = draft.plan.policies.last_mut() {
                draft.written = self.write_slot_after(draft.written.as_ref(), policy);
            }
        }
        false
    }

    /// Returns the slot's consumer, unless the policy has no more.
    fn write_slot_after(&self, written: Option<&Key>, policy: &mut PolicyPlan) -> Option<Key> {
        let (consumer, slot) = self.policies.slot_after(&policy.policy, written)?;
        match slot {
            Slot::Route(it) => policy.routes.push(PlannedRoute {
                installation: Some(self.installation(&it.id)),
                ..PlannedRoute::new(&it.planned(consumer))
            }),
            &Slot::Unserved(reason) => {
                policy.unserved.push(Unserved { consumer: consumer.clone(), reason })
            }
            Slot::Refused | Slot::Former => {}
        }
        Some(consumer.clone())
    }

    pub(super) fn write_pods(&self) -> Writer<'_> {
        let mut writer = Writer::new(&self.inputs.pods, self.inputs.tracker.now());
        for (&consumer, held) in self.pods.held.iter().sorted_by_key(|(_, held)| &held.pod.key) {
            let installation =
                |target| Some(self.installation(&RouteId { consumer, target, inbound: None }));
            writer.add(&held.pod.key, self.node(), &held.pod.as_consumer(), installation);
        }
        writer
    }

    fn installation(&self, id: &RouteId) -> Installation {
        let why = self.state(id).err().map(|why| why.to_string());
        let counts = self.ledger.dataplane.counts(id).filter(|_| why.is_none());
        let packets = counts.map(|it| Packets {
            requests: it.requests,
            replies: it.replies,
            drops: it.drops,
        });
        Installation { installed: why.is_none(), why, packets }
    }
}
