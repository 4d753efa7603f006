//! The source of routes for VPC attachments: ServiceRoutePolicies, and the platform's kinds that they
//! are planned from. A *cell* is the platform's word for one cluster of them.
//!
//! ```text
//!                      ServiceRoutePolicy ---- consumerVPCRef ---> VPC
//!                        |            |
//!        attachmentSelector          serviceRef
//!                        v            v
//!     VPCAttachment (consumer)      ServiceEndpoint <--- ServiceEndpointProducerReport
//!             :                       | attachmentSelector or attachmentRef
//!             :                       v
//!             :                     VPCAttachment (producer)
//!             :                       :
//!             '...> BGPVRFInstance <..'       gives each end of a remote path its SID
//!                        '---> BGPRouter
//! ```
//!
//! [`requeue`] maps each event to the policies that it affects, and tracks the whole cell's conflicts.
//! A policy is then reconciled in a pass over its consumers, and a consumer's routes are planned from
//! all the policies that select it.

mod document;
mod events;
mod metrics;
pub mod plan;
pub mod probes;
pub mod reconcile;
pub mod requeue;
mod sets;
pub mod status;
pub mod store;

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use crate::dataplane::{NotInstalled, Via};
use crate::engine::{Audited, Context, Item, Lane, Part, Source, SourceId, Subject};
use crate::model::{Judgement, Key, Name, SetId, Target, Trouble, WorkloadId, clock};
use metrics::Metrics;
use plan::Health;
use reconcile::{Audit, Held, HeldRoute, Reconciled, entrances_holder};
use requeue::{Cause, Mode, Tracker};
use sets::Set;
use store::{Store, Update};

pub const ID: SourceId = SourceId("serviceroutepolicy");
/// The checks for conflicts that did not fit in their events' steps.
const BACKLOG: Subject = Subject::Of(ID, Part::Backlog);

/// What this node's own probes have found, by endpoint and then producer.
pub type Probed = HashMap<Key, Vec<(Key, Health)>>;

pub struct AttachmentSource {
    node: Name,
    /// Requests are dropped unless they come from one of the attachment's own addresses.
    checks_sources: bool,
    tracker: Tracker,
    probed: Probed,
    held: Held,
    sets: HashMap<SetId, Set>,
    /// When every node will have crossed the deadline that last requeued a policy.
    settles_at: HashMap<Key, Timestamp>,
    /// What the updates so far leave to do once all of them are in.
    to_rebind: BTreeSet<Key>,
    contested: Vec<Key>,
    fan_out: events::FanOut,
    audit: Option<Audit>,
    metrics: Metrics,
}

pub fn policy_subject(key: Key) -> Subject {
    Subject::Of(ID, Part::Grantor(key))
}

impl AttachmentSource {
    pub fn new(
        node: &str,
        store: Store,
        mode: Mode,
        checks_sources: bool,
        registry: &mut Registry,
    ) -> Self {
        let (probed, held, sets, settles_at, to_rebind, contested, audit) = Default::default();
        Self {
            node: node.into(),
            checks_sources,
            tracker: Tracker::new(store, mode),
            probed,
            held,
            sets,
            settles_at,
            to_rebind,
            contested,
            fan_out: Default::default(),
            audit,
            metrics: Metrics::new(registry),
        }
    }

    pub fn node(&self) -> &str {
        &self.node
    }

    pub fn store(&self) -> &Store {
        self.tracker.store()
    }

    #[cfg(test)]
    pub fn held(&self) -> &Held {
        &self.held
    }
}

impl Source for AttachmentSource {
    type Update = Update;

    fn apply(&mut self, update: Update, cx: &mut Context) {
        if cx.has_started { self.follow(update, cx) } else { self.tracker.load(update) }
    }

    fn start(&mut self, cx: &mut Context) {
        cx.declare_causes(Cause::iter());
        self.tracker.begin(cx.now);
        self.bind_attachments(cx);
    }

    fn advance(&mut self, _: Timestamp, cx: &mut Context) {
        let requeues = self.tracker.advance(cx.now);
        self.cross_deadlines(requeues, cx);
    }

    fn next_deadline(&self, _: Timestamp) -> Option<Timestamp> {
        self.tracker.next_deadline()
    }

    fn settle(&mut self, cx: &mut Context) {
        self.settle_policies(cx);
    }

    fn follow_links(&mut self, changed: &[Via], cx: &mut Context) {
        self.requeue_policies_through(changed, cx);
    }

    fn review_routes_through(&self, via: &Via, cx: &mut Context) {
        self.review_policies_through(via, cx);
    }

    fn subjects(&self) -> Vec<Part> {
        let stored = self.store().policies().iter().map(|policy| &policy.key);
        let policies = stored.chain(self.held.reconciled.keys()).cloned().map(Part::Grantor);
        policies.chain(self.held.entrances.values().cloned().map(Part::Entrances)).collect()
    }

    fn reconcile(&mut self, subject: &Part, item: Item, cx: &mut Context) -> bool {
        match subject {
            Part::Grantor(policy) => return self.update_policy(policy, item, &mut cx.step(), cx),
            Part::Backlog => self.check_backlog(cx),
            Part::Entrances(policy) => self.sync_entrances(policy, cx),
            // It has lost room, and one of its policies takes up the retries.
            Part::Consumer(id) => {
                if let Some(key) = self.held.names.get(id).cloned() {
                    self.sync_consumer(&key, Lane::Bulk, cx);
                }
            }
        }
        false
    }

    fn reconcile_consumer(&mut self, consumer: &Key, cx: &mut Context) {
        self.sync_consumer(consumer, Lane::Urgent, cx);
    }

    fn subject_of(&self, consumer: WorkloadId) -> Option<Part> {
        let policy = self.held.entrances.get(&consumer).cloned();
        Some(policy.map_or(Part::Consumer(consumer), Part::Entrances))
    }

    fn has_failed(&self, subject: &Part, cx: &Context) -> bool {
        match subject {
            Part::Grantor(policy) => self.held.has_failures(policy),
            Part::Entrances(policy) => cx.ledger.failure(entrances_holder(policy)).is_some(),
            Part::Consumer(_) | Part::Backlog => false,
        }
    }

    fn retry(&mut self, subject: &Part, cx: &mut Context) -> Option<NotInstalled> {
        match subject {
            Part::Grantor(policy) => self.retry_policy(policy, cx),
            Part::Entrances(policy) => {
                self.sync_entrances(policy, cx);
                cx.ledger.failure(entrances_holder(policy))
            }
            Part::Consumer(_) | Part::Backlog => None,
        }
    }

    fn audit(&mut self, subject: &Part, cx: &mut Context) -> Audited {
        match subject {
            Part::Grantor(policy) => self.audit_policy(policy, cx),
            Part::Entrances(policy) => Audited::done(cx.ledger.verify(entrances_holder(policy))),
            Part::Consumer(_) | Part::Backlog => Audited::done(0),
        }
    }

    fn judgement(&self, policy: &Key) -> Option<Judgement<'_>> {
        let Reconciled { uid, generation, verdict } = self.held.reconciled.get(policy)?;
        Some(Judgement {
            uid,
            generation: *generation,
            is_accepted: verdict.is_accepted(),
            reason: verdict.reason.into(),
            message: &verdict.message,
            service: None,
        })
    }

    fn disputable_until(&self, key: &Key, now: Timestamp) -> Option<Timestamp> {
        let rivals =
            self.held.reconciled.get(key).into_iter().flat_map(|held| &held.verdict.rivals);
        let involved = rivals.chain([key]).filter_map(|key| self.store().policies().get(key));
        let near = clock::disputable_until(involved.flat_map(|policy| policy.boundaries()), now);
        near.max(self.settles_at.get(key).copied().filter(|end| *end > now))
    }

    fn troubles(&self, cx: &Context) -> Vec<(&Key, Trouble)> {
        let routes = self.held.all_slots().filter_map(|(key, slot)| Some((key, &slot.route()?.id)));
        cx.troubles(routes).into_iter().collect()
    }

    fn workload_name(&self, id: WorkloadId) -> Option<&Key> {
        self.held.names.get(&id)
    }

    fn attribute(
        &self,
        consumer: WorkloadId,
        target: Target,
        producer: Option<WorkloadId>,
        _: Timestamp,
    ) -> Option<(Key, Option<Key>)> {
        let slots = &self.held.consumers.get(self.workload_name(consumer)?)?.slots;
        let candidates = slots.iter().filter_map(|(key, slot)| {
            let policy = self.store().policies().get(key)?;
            let endpoint = self.store().endpoint(&policy.endpoint);
            let dialled = [policy.frontend, endpoint.map(|endpoint| endpoint.address)];
            let port = endpoint.map(|endpoint| (endpoint.protocol, endpoint.port.get()));
            let is_inexact = port != Some((target.protocol, target.port));
            dialled.contains(&Some(target.address)).then_some((is_inexact, key, slot))
        });
        let (_, policy, slot) = candidates.min_by_key(|(is_inexact, ..)| *is_inexact)?;
        let mut producers = slot.route().into_iter().flat_map(HeldRoute::producers);
        let named = producers
            .find(|peer| producer == Some(WorkloadId::of(peer.key.namespace(), &peer.uid)));
        Some((policy.clone(), named.map(|peer| peer.key.clone())))
    }

    fn refresh_metrics(&mut self, cx: &Context) {
        self.metrics.refresh(&self.held, cx);
    }
}
