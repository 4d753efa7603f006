//! A safety net: compares the incremental state with a fresh plan and with the kernel. It takes one
//! policy at a time, so that the queue keeps moving.

use std::collections::BTreeSet;
use std::time::Instant;

use tracing::warn;

use super::Controller;
use super::queue::{Lane, Scope};
use crate::Key;
use crate::dataplane::{NotInstalled, RouteId};
use crate::requeue::{Cause, Requeue};

impl Controller {
    /// The policies that exist, and any that are still held although they do not.
    pub fn policies_to_audit(&self) -> BTreeSet<Key> {
        self.cell()
            .policies()
            .iter()
            .map(|policy| &policy.key)
            .chain(self.policies.keys())
            .cloned()
            .collect()
    }

    /// Queues the repairs, and returns how many differences it found.
    pub fn audit(&mut self, policy: &Key) -> usize {
        let mut requeues = self.tracker.audit(policy);
        let mut differences = requeues.len();
        // A queued policy is expected to be behind.
        if differences == 0 && !self.queue.contains(policy) {
            differences = self.differences_from_plan(policy) + self.differences_from_kernel(policy);
            if differences > 0 {
                requeues.push(Requeue {
                    policy: policy.clone(),
                    consumer: None,
                    cause: Cause::Audit,
                });
            }
        }
        if differences > 0 {
            warn!(%policy, differences, "the audit is repairing a policy");
        }
        let contested = self.enqueue(requeues, |_| Lane::Bulk, Instant::now());
        self.withdraw_conflicting(contested);
        self.metrics.audit_repairs.inc_by(differences as u64);
        differences
    }

    /// Ends an audit by repairing what no policy accounts for.
    pub fn finish_audit(&mut self) {
        let repairs = self.kernel.dataplane.sweep();
        if repairs > 0 {
            warn!(repairs, "the audit repaired kernel state that no route accounts for");
        }
        self.metrics.audit_repairs.inc_by(repairs as u64);
        self.metrics.audits.inc();
    }

    fn differences_from_plan(&self, key: &Key) -> usize {
        let (policy, held) = match (self.cell().policies().get(key), self.policies.get(key)) {
            (Some(policy), Some(held)) => (policy, held),
            (policy, held) => return usize::from(policy.is_some() != held.is_some()),
        };
        let (verdict, slots) = self.plan(policy, &Scope::Everything);
        let consumers: BTreeSet<&Key> = slots.keys().chain(held.consumers.keys()).collect();
        let wrong = consumers
            .into_iter()
            .filter(|&consumer| slots.get(consumer) != held.consumers.get(consumer));
        wrong.count() + usize::from(verdict != held.verdict)
    }

    fn differences_from_kernel(&mut self, key: &Key) -> usize {
        let routes = self.policies.get(key).into_iter().flat_map(|held| held.routes());
        let wrong = routes.filter(|route| match self.kernel.state(key, route) {
            Ok(()) => !self.kernel.dataplane.verify(&RouteId::of(&route.path)),
            Err(why) => why == NotInstalled::Pending,
        });
        wrong.count()
    }
}
