//! What this node says of its policies: in their status, in its reports, in its Lease and at `/wait`.

pub mod acknowledgment;
pub mod report;

use itertools::Itertools;

use super::plan::digest;
use super::reconcile::HeldRoute;
use super::{AttachmentSource, policy_subject};
use crate::dataplane::NotInstalled;
use crate::engine::Context;
use crate::model::Key;

impl AttachmentSource {
    /// The policies that this node holds anything for.
    pub fn held_policies(&self) -> impl Iterator<Item = &Key> {
        self.held.policies().unique()
    }

    /// The digest of a policy's routes here, if it has any, and whether all are installed.
    fn acknowledge(&self, policy: &Key, cx: &Context) -> Option<(String, bool)> {
        let routes =
            || self.held.slots(policy).filter_map(|(key, slot)| Some((key, slot.route()?)));
        routes().next()?;
        Some((
            digest(routes().map(|(consumer, route)| route.planned(consumer))),
            routes().all(|(_, route)| cx.state(&route.id).is_ok()),
        ))
    }

    /// How many routes a consumer has here, once it is ready and every one that the plan gives it is
    /// installed. Until then, what it is waiting for.
    pub fn check_routes(&self, key: &Key, cx: &Context) -> Result<usize, String> {
        let attachment = self
            .store()
            .attachments()
            .get(key)
            .ok_or_else(|| format!("VPCAttachment {key} does not exist"))?;
        let Some(consumer) = attachment.ready() else {
            return Err(format!(
                "VPCAttachment {key} is not ready: {}",
                attachment.not_ready.iter().join("")
            ));
        };
        if consumer.node != self.node {
            return Err(format!(
                "VPCAttachment {key} is on node {:?}, not this one",
                consumer.node
            ));
        }
        let mut count = 0;
        for (policy, slot) in
            self.plan_consumer(key, cx).iter().flat_map(|(planned, _)| &planned.slots)
        {
            let Some(HeldRoute { id, .. }) = slot.route() else { continue };
            let is_current = self.held.slot(policy, key) == Some(slot)
                && !cx.queue.is_pending(&policy_subject(policy.clone()), key);
            let state = if is_current { cx.state(id) } else { Err(NotInstalled::Pending) };
            state.map_err(|why| format!("its route from {policy} is not installed: {why}"))?;
            count += 1;
        }
        Ok(count)
    }
}
