//! A safety net, since correctness needs no periodic requeue: it compares each subject with a fresh
//! plan and with the kernel, a step at a time so that the queue keeps moving. It reads the same
//! stores as a reconcile, since a second copy would double the agent's memory.

use std::time::Instant;

use tracing::warn;

use super::{Audited, Engine, Lane, Scope, Sources, Subject, find};
use crate::model::SetId;

pub(super) const CAUSE: &str = "audit";

impl<S: Sources> Engine<S> {
    /// Takes one step of the subject's audit, and queues a repair for any difference.
    pub fn audit(&mut self, subject: &Subject) -> Audited {
        self.cx.received = Instant::now();
        let audited = match subject {
            Subject::Of(source, part) => find(&mut self.sources, *source).audit(part, &mut self.cx),
            Subject::Set(set) => Audited::done(self.is_set_behind(*set).into()),
        };
        let differences = audited.differences;
        if differences > 0 {
            warn!(%subject, differences, "the audit is making a repair");
            self.cx.requeue(subject.clone(), Scope::Everything, Lane::Bulk, CAUSE);
        }
        self.settle();
        self.cx.metrics.audit_repairs.inc_by(differences as u64);
        audited
    }

    /// Ends an audit by repairing what no subject accounts for.
    pub fn finish_audit(&mut self) {
        let repairs = self.cx.ledger.dataplane.sweep();
        if repairs > 0 {
            warn!(repairs, "the audit repaired kernel state that no route accounts for");
        }
        self.cx.metrics.audit_repairs.inc_by(repairs as u64);
        self.cx.metrics.audits.inc();
    }

    /// One that is queued is expected to be.
    fn is_set_behind(&mut self, set: SetId) -> bool {
        let ledger = &self.cx.ledger;
        !self.cx.queue.contains(&Subject::Set(set))
            && ledger.owner_of(set).is_some_and(|owner| ledger.is_behind(set, self.source(owner)))
            && self.cx.ledger.mark_stale(set)
    }
}
