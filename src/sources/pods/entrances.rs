//! Keeps the entrances to this node's producers in line with the plan, one Service at a time.

use itertools::Itertools;
use jiff::Timestamp;

use super::events::Cause;
use super::plan::Backends;
use super::{ID, PodSource};
use crate::engine::{Context, Lane, Part, Scope, Subject, Wanted};
use crate::model::{Key, TenantId, WorkloadId};

pub fn holder(service: &Key) -> WorkloadId {
    WorkloadId::of_entrances(ID.0, service)
}

fn subject(service: &Key) -> Subject {
    Subject::Of(ID, Part::Entrances(service.clone()))
}

impl PodSource {
    pub(super) fn sync_entrances(&mut self, service: &Key, cx: &mut Context) {
        let (holder, wanted) = (holder(service), self.plan_entrances(service, cx.now));
        let had_failed = cx.ledger.failure(holder).is_some();
        cx.ledger.write(holder, &wanted, self);
        let failure = cx.ledger.failure(holder);
        match wanted.is_empty() && failure.is_none() {
            true => self.entered.remove(&holder),
            false => self.entered.insert(holder, service.clone()),
        };
        if failure.is_some() && !had_failed {
            cx.queue.push_retry(&subject(service));
        }
    }

    pub(super) fn are_entrances_behind(&self, service: &Key, cx: &Context) -> bool {
        !cx.ledger.holds(holder(service), &self.plan_entrances(service, cx.now))
    }

    pub(super) fn requeue_entrances(&self, service: &Key, cause: Cause, cx: &mut Context) {
        if self.are_entrances_behind(service, cx) {
            cx.requeue(subject(service), Scope::Everything, Lane::Urgent, cause);
        }
    }

    /// The Services that a route's `service` stands for, if they may have producers here.
    pub(super) fn services_named(&self, service: &Key) -> Vec<Key> {
        if !service.namespace().is_empty() {
            return vec![service.clone()];
        }
        let namesakes =
            self.store.services().map(|(key, _)| key).filter(|key| key.name() == service.name());
        namesakes.filter(|key| self.store.has_entry_on(key, self.node_id)).cloned().collect()
    }

    /// Its labels decide whether the routes to each namespace's own Service lead into it.
    pub(super) fn requeue_entrances_in(&self, namespace: &str, cx: &mut Context) {
        let names = self
            .store
            .routes()
            .filter(|route| route.is_per_namespace())
            .map(|route| route.service.name());
        for name in names.unique() {
            self.requeue_entrances(&Key::new(namespace, name), Cause::Namespace, cx);
        }
    }

    fn plan_entrances(&self, service: &Key, now: Timestamp) -> Vec<Wanted<Backends>> {
        let (holder, tenant) = (holder(service), TenantId::of(service.namespace()));
        let entrances = self.store.entrances(service, self.node_id, now).into_iter();
        entrances
            .map(|(producer, target)| Wanted::entrance(holder, tenant, producer, target))
            .collect()
    }
}
