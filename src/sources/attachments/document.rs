//! The policies' part of the plan document, cut to this node.

use itertools::Itertools;

use super::AttachmentSource;
use super::plan::{PlannedRoute, PolicyPlan, Unserved};
use super::reconcile::Slot;
use crate::engine::Context;
use crate::model::Key;

/// A document that is written a step at a time, since a producer's node has a route for each
/// consumer in the cell.
pub struct Draft {
    pub policies: Vec<PolicyPlan>,
    /// Last first.
    unwritten: Vec<Key>,
    /// While the last policy is unfinished, its consumer that was written last.
    written: Option<Key>,
}

impl AttachmentSource {
    pub fn begin_document(&self) -> Draft {
        Draft {
            policies: Vec::new(),
            unwritten: self.held.reconciled.keys().cloned().sorted().rev().collect(),
            written: None,
        }
    }

    /// Takes one step, and returns whether the document is whole.
    pub fn write_document(&self, draft: &mut Draft, cx: &Context) -> bool {
        let mut step = cx.step();
        while step.take() {
            if draft.written.is_none() {
                let Some(key) = draft.unwritten.pop() else { return true };
                let Some(held) = self.held.reconciled.get(&key) else { continue };
                draft.policies.push(PolicyPlan::new(&key, &held.verdict, Vec::new(), Vec::new()));
            }
            if let Some(policy) = draft.policies.last_mut() {
                draft.written = self.write_slot_after(draft.written.as_ref(), policy, cx);
            }
        }
        false
    }

    /// Returns the slot's consumer, unless the policy has no more.
    fn write_slot_after(
        &self,
        written: Option<&Key>,
        policy: &mut PolicyPlan,
        cx: &Context,
    ) -> Option<Key> {
        let (consumer, slot) = self.held.slot_after(&policy.policy, written)?;
        match slot {
            Slot::Route(route) => policy.routes.push(PlannedRoute {
                installation: Some(cx.installation(&route.id)),
                ..PlannedRoute::new(&route.planned(consumer))
            }),
            &Slot::Unserved(reason) => {
                policy.unserved.push(Unserved { consumer: consumer.clone(), reason })
            }
            Slot::Refused | Slot::Former => {}
        }
        Some(consumer.clone())
    }
}
