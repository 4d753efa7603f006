//! A safety net: compares the incremental state with a fresh plan and with the kernel. It takes one
//! subject at a time, so that the queue keeps moving.

use std::collections::BTreeSet;
use std::time::Instant;

use itertools::{Itertools, chain};
use tracing::warn;

use super::policies::Slot;
use super::{Controller, Lane, Scope, Subject};
use crate::Key;
use crate::requeue::Cause;

impl Controller {
    /// All that exists, and anything that is still held although it does not. Pods come before routes.
    pub fn subjects(&self) -> Vec<Subject> {
        let policies =
            self.cell().policies().iter().map(|it| &it.key).chain(self.policies.reconciled.keys());
        let routes = self.inputs.pods.routes().map(|it| &it.key).chain(self.pods.judged.keys());
        let pods = self.local_pods().into_iter().chain(self.pods.held.keys().copied());
        let subjects = chain!(
            policies.cloned().map(Subject::Policy),
            pods.map(Subject::Pod),
            routes.cloned().map(Subject::Route),
            self.ledger.sets().map(Subject::Set),
        );
        subjects.unique().collect()
    }

    /// Queues the repairs, and returns how many differences it found.
    pub fn audit(&mut self, subject: &Subject) -> usize {
        let misjudged =
            subject.policy().map(|it| self.inputs.tracker.audit(it)).unwrap_or_default();
        let mut differences = misjudged.len();
        self.requeue_policies(misjudged, |_| Lane::Bulk, Instant::now());
        // What is queued is expected to be behind.
        if differences == 0 && !self.queue.contains(subject) {
            differences = self.differences(subject);
        }
        if differences > 0 {
            warn!(%subject, differences, "the audit is making a repair");
            self.enqueue(
                subject.clone(),
                Scope::Everything,
                Lane::Bulk,
                Cause::Audit,
                Instant::now(),
            );
        }
        self.settle_policies();
        self.metrics.audit_repairs.inc_by(differences as u64);
        differences
    }

    /// Ends an audit by repairing what no subject accounts for.
    pub fn finish_audit(&mut self) {
        let repairs = self.ledger.dataplane.sweep();
        if repairs > 0 {
            warn!(repairs, "the audit repaired kernel state that no route accounts for");
        }
        self.metrics.audit_repairs.inc_by(repairs as u64);
        self.metrics.audits.inc();
    }

    fn differences(&mut self, subject: &Subject) -> usize {
        match subject {
            Subject::Policy(key) => self.differences_in_policy(key),
            Subject::Route(key) => {
                (self.judge_route(key).as_ref() != self.pods.judged.get(key)).into()
            }
            // A queued route has yet to reach its pods.
            Subject::Pod(_) if self.queue.depths[subject.controller()] > 0 => 0,
            Subject::Pod(id) => usize::from(self.is_pod_behind(*id)) + self.ledger.verify(*id),
            Subject::Set(id) => {
                (self.ledger.is_behind(*id, &self.inputs) && self.ledger.mark_stale(*id)).into()
            }
        }
    }

    fn differences_in_policy(&mut self, key: &Key) -> usize {
        let verdict = self.cell().policies().get(key).map(|it| self.inputs.tracker.decide(it).0);
        let mut differences = usize::from(
            verdict.as_ref() != self.policies.reconciled.get(key).map(|it| &it.verdict),
        );
        let mut with_former_routes = BTreeSet::new();
        for consumer in self.consumers_of(key) {
            let planned = self.plan_consumer(&consumer).into_iter().flat_map(|(it, _)| it.slots);
            let planned = planned.filter(|(policy, _)| policy == key).map(|(_, slot)| slot).next();
            let [planned, held] = [planned.as_ref(), self.policies.slot(key, &consumer)]
                .map(|slot| slot.filter(|&slot| *slot != Slot::Former));
            differences += usize::from(planned != held);
            if let Some(id) = self.policies.consumers.get(&consumer).map(|held| held.id) {
                differences += self.ledger.verify(id);
                let is_inbound = self.ledger.routes_of(id).any(|route| route.inbound.is_some());
                with_former_routes.extend(is_inbound.then_some(consumer));
            }
        }
        // No event says that a former producer has gone for good, and its route does no harm meanwhile.
        for consumer in with_former_routes.iter().filter(|_| differences == 0) {
            self.sync_consumer(consumer, Lane::Bulk);
        }
        differences
    }
}
