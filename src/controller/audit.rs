//! A safety net: compares the incremental state with a fresh plan and with the kernel. It takes one
//! step at a time, so that the queue keeps moving.

use std::time::Instant;

use itertools::{Itertools, chain};
use tracing::warn;

use super::policies::Slot;
use super::{Controller, Lane, Scope, Subject};
use crate::Key;
use crate::requeue::{Cause, Suspects};
use crate::step::Step;

/// What is left of one subject's audit.
pub struct Audit {
    subject: Subject,
    claims: Suspects,
    consumers: Vec<Key>,
}

impl Audit {
    pub fn is_done(&self) -> bool {
        self.claims.is_done() && self.consumers.is_empty()
    }
}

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

    pub fn begin_audit(&self, subject: Subject) -> Audit {
        let of_policy = |policy| {
            (
                Suspects::of_policy(policy),
                self.candidates_of(policy).into_iter().sorted().dedup().collect(),
            )
        };
        let (claims, consumers) = subject.policy().map(of_policy).unwrap_or_default();
        Audit { subject, claims, consumers }
    }

    /// Takes one step, queues the repairs, and returns how many differences it found.
    pub fn audit(&mut self, audit: &mut Audit) -> usize {
        let mut step = self.step();
        let misjudged = self.inputs.tracker.audit(&mut audit.claims, &mut step);
        let mut differences = misjudged.len();
        self.requeue_policies(misjudged, |_| Lane::Bulk, Instant::now());

        // What is queued is expected to be behind.
        if differences > 0 || self.queue.contains(&audit.subject) {
            audit.consumers.clear();
        } else {
            differences = self.differences(audit, &mut step);
        }
        if differences > 0 {
            let subject = audit.subject.clone();
            warn!(%subject, differences, "the audit is making a repair");
            self.enqueue(subject, Scope::Everything, Lane::Bulk, Cause::Audit, Instant::now());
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

    fn differences(&mut self, audit: &mut Audit, step: &mut Step) -> usize {
        match &audit.subject {
            Subject::Policy(key) => {
                let mut differences = usize::from(self.is_verdict_behind(key));
                while let Some(consumer) = self.next_concerned(key, &mut audit.consumers, step) {
                    differences += self.differences_in_consumer(key, &consumer);
                }
                differences
            }
            Subject::Route(key) => {
                (self.judge_route(key).as_ref() != self.pods.judged.get(key)).into()
            }
            // A queued route has yet to reach its pods.
            subject @ Subject::Pod(_) if self.queue.depths[subject.controller()] > 0 => 0,
            &Subject::Pod(id) => usize::from(self.is_pod_behind(id)) + self.ledger.verify(id),
            &Subject::Set(id) => {
                (self.ledger.is_behind(id, &self.inputs) && self.ledger.mark_stale(id)).into()
            }
            Subject::Claims => 0,
        }
    }

    fn is_verdict_behind(&self, key: &Key) -> bool {
        let tracker = &self.inputs.tracker;
        let verdict = self.cell().policies().get(key).map(|it| tracker.decide(it).0);
        verdict.as_ref() != self.policies.reconciled.get(key).map(|it| &it.verdict)
            && !tracker.is_undecided(key)
    }

    fn differences_in_consumer(&mut self, key: &Key, consumer: &Key) -> usize {
        let planned = self.plan_consumer(consumer).into_iter().flat_map(|(it, _)| it.slots);
        let planned = planned.filter(|(policy, _)| policy == key).map(|(_, slot)| slot).next();
        let [planned, held] = [planned.as_ref(), self.policies.slot(key, consumer)]
            .map(|slot| slot.filter(|&slot| *slot != Slot::Former));
        let mut differences = usize::from(planned != held);
        if let Some(id) = self.policies.consumers.get(consumer).map(|held| held.id) {
            differences += self.ledger.verify(id);
            // No event says that a former producer has gone for good, and its route does no harm meanwhile.
            if differences == 0 && self.ledger.routes_of(id).any(|it| it.inbound.is_some()) {
                self.sync_consumer(consumer, Lane::Bulk);
            }
        }
        differences
    }
}
