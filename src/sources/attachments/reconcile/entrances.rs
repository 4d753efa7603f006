//! Lets other nodes reach this node's producers through the tunnel. It goes by policies rather than by
//! their consumers, so that a new consumer's first packet does not wait for this node to hear of it.

use crate::engine::{Context, Lane, Part, Scope, Subject, Wanted};
use crate::model::{Key, Target, TenantId, Transport, WorkloadId};
use crate::sources::attachments::requeue::Cause;
use crate::sources::attachments::sets::Set;
use crate::sources::attachments::store::Selection;
use crate::sources::attachments::{AttachmentSource, ID};

pub fn entrances_holder(policy: &Key) -> WorkloadId {
    WorkloadId::of_entrances(ID.0, policy)
}

fn subject(policy: &Key) -> Subject {
    Subject::Of(ID, Part::Entrances(policy.clone()))
}

impl AttachmentSource {
    pub fn sync_entrances(&mut self, policy: &Key, cx: &mut Context) {
        if self.store().transport() != Transport::Vxlan {
            return;
        }
        let (holder, wanted) = (entrances_holder(policy), self.plan_entrances(policy));
        let had_failed = cx.ledger.failure(holder).is_some();
        cx.ledger.write(holder, &wanted, self);
        let failure = cx.ledger.failure(holder);
        match wanted.is_empty() && failure.is_none() {
            true => self.held.entrances.remove(&holder),
            false => self.held.entrances.insert(holder, policy.clone()),
        };
        if failure.is_some() && !had_failed {
            cx.queue.push_retry(&subject(policy));
        }
    }

    /// For when one of this node's attachments has joined or left a pool.
    pub fn requeue_entrances(&self, selection: &Selection, cx: &mut Context) {
        let store = self.store();
        let pool = store.pool_of(selection).filter(|_| store.transport() == Transport::Vxlan);
        let endpoints = pool.into_iter().flat_map(|pool| pool.endpoints());
        for policy in endpoints.flat_map(|endpoint| store.policies().of_endpoint(endpoint)) {
            cx.requeue(subject(policy), Scope::Everything, Lane::Urgent, Cause::Attachment);
        }
    }

    fn plan_entrances(&self, key: &Key) -> Vec<Wanted<Set>> {
        let store = self.store();
        let service = store.policies().get(key).and_then(|policy| self.accepted(policy));
        let Some(service) = service.filter(|service| service.endpoint.crosses_nodes()) else {
            return Vec::new();
        };
        let target = Target { address: service.endpoint.address, ..service.target() };
        let (holder, tenant) = (entrances_holder(key), TenantId::of(key.namespace()));
        let producers = service.pool.belonging_on(&self.node, store.attachments());
        producers.map(|producer| Wanted::entrance(holder, tenant, producer.id(), target)).collect()
    }
}
