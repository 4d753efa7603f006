//! One node's routes, kept equal to its part of the plan. Synchronous: the agent feeds it events and
//! runs its reconciles, and tests do the same without a server or a kernel.

mod audit;
mod kernel_routes;
mod metrics;
mod queue;
mod reconcile;
mod view;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use prometheus_client::registry::Registry;
use tracing::debug;

pub use reconcile::Failed;

use crate::Key;
use crate::api::Name;
use crate::cell::{Attachment, Cell, Update};
use crate::clock::{MAX_SKEW, Shift};
use crate::dataplane::{Dataplane, LinkEvent, Via};
use crate::index::{Edit, Index};
use crate::plan::{Route, UnservedReason, Verdict};
use crate::requeue::{Cause, Mode, Requeue, Tracker};
use kernel_routes::KernelRoutes;
use metrics::Metrics;
use queue::{Lane, Queue};

pub struct Controller {
    node: Name,
    tracker: Tracker,
    queue: Queue,
    policies: HashMap<Key, Reconciled>,
    /// The policy and consumer of each route, by what it runs through.
    by_via: Index<Via, (Key, Key)>,
    /// This node's attachments, ready or not, by the interface that they name.
    by_interface: Index<Name, Key>,
    kernel: KernelRoutes,
    /// When every node will have crossed the deadline that last requeued a policy.
    settles_at: HashMap<Key, Timestamp>,
    /// Policies whose status may need writing.
    changed: BTreeSet<Key>,
    has_started: bool,
    metrics: Metrics,
}

/// A policy as its last reconcile left it.
pub struct Reconciled {
    pub uid: Name,
    pub generation: i64,
    pub verdict: Verdict,
    /// This node's routes, and its unserved consumers, by consumer.
    consumers: BTreeMap<Key, Slot>,
}

type Slot = Result<Arc<Route>, UnservedReason>;

impl Reconciled {
    pub fn routes(&self) -> impl Iterator<Item = &Route> {
        self.consumers.values().filter_map(|slot| slot.as_deref().ok())
    }
}

impl Controller {
    pub fn new(
        node: &str,
        cell: Cell,
        mode: Mode,
        dataplane: Box<dyn Dataplane>,
        registry: &mut Registry,
    ) -> Self {
        Self {
            node: node.into(),
            tracker: Tracker::new(cell, mode),
            queue: Queue::default(),
            policies: HashMap::new(),
            by_via: Index::default(),
            by_interface: Index::default(),
            kernel: KernelRoutes::new(dataplane),
            settles_at: HashMap::new(),
            changed: BTreeSet::new(),
            has_started: false,
            metrics: Metrics::new(registry),
        }
    }

    /// The first pass, once every store has synced: all claims, then all routes, then the sweep.
    pub fn start(&mut self, now: Timestamp) {
        self.has_started = true;
        self.tracker.begin(now);
        let local = self
            .cell()
            .attachments()
            .iter()
            .filter_map(|it| Some((self.interface_of(it)?, it.key.clone())));
        for (interface, attachment) in local.collect::<Vec<_>>() {
            self.name_interface(Edit::Add, &interface, &attachment);
        }
        let policies: Vec<Key> =
            self.cell().policies().iter().map(|policy| policy.key.clone()).collect();
        let failed: Vec<Key> =
            policies.into_iter().filter(|policy| !self.reconcile_now(policy)).collect();
        let unhooked = self.kernel.dataplane.take_over();
        self.requeue_routes_through(unhooked, Instant::now());
        for policy in failed {
            self.queue.push(&policy, None, Lane::Bulk, Instant::now());
        }
    }

    /// Applies one event, or all of a list's at once so that no half-applied state is acted on.
    pub fn apply(&mut self, updates: impl IntoIterator<Item = Update>, now: Timestamp) {
        if !self.has_started {
            return updates.into_iter().for_each(|update| self.tracker.load(update));
        }
        let received = Instant::now();
        self.advance(now);
        let mut contested = Vec::new();
        for update in updates {
            let attachment =
                if let Update::Attachment(key, _) = &update { Some(key.clone()) } else { None };
            let before = attachment.as_ref().and_then(|key| self.placement(key));
            let requeues = self.tracker.apply(update);
            let after = attachment.as_ref().and_then(|key| self.placement(key));
            let is_local = before.is_some() || after.is_some();
            if let Some(key) = attachment.as_ref().filter(|_| before != after) {
                self.move_attachment(key, before, after, received);
            }
            // A producer's fan-out must not hold up a new consumer. Only `exact` tells them apart.
            let is_exact = self.tracker.mode() == Mode::Exact;
            let lane = |requeue: &Requeue| match requeue.cause {
                Cause::Attachment if is_local && (requeue.consumer.is_some() || !is_exact) => {
                    Lane::Urgent
                }
                Cause::Policy if is_exact => Lane::Urgent,
                _ => Lane::Bulk,
            };
            contested.extend(self.enqueue(requeues, lane, received));
        }
        self.withdraw_conflicting(contested);
    }

    /// Moves the clock, and requeues what the deadlines on the way concern.
    pub fn advance(&mut self, now: Timestamp) {
        let requeues = self.tracker.advance(now);
        if requeues.is_empty() {
            return;
        }
        self.settles_at.retain(|_, settled| *settled > now);
        self.settles_at
            .extend(requeues.iter().map(|requeue| (requeue.policy.clone(), now.plus(MAX_SKEW))));
        let contested = self.enqueue(requeues, |_| Lane::Bulk, Instant::now());
        self.withdraw_conflicting(contested);
    }

    pub fn apply_link_event(&mut self, event: LinkEvent) {
        let received = Instant::now();
        let changed = self.kernel.dataplane.apply_link_event(event);
        self.requeue_routes_through(changed, received);
    }

    /// The next policy to give to the reconciler, if its window has room.
    pub fn hand_out(&mut self) -> Option<Key> {
        self.queue.hand_out()
    }

    pub fn take_changed(&mut self) -> BTreeSet<Key> {
        self.changed.append(&mut self.kernel.take_changed());
        std::mem::take(&mut self.changed)
    }

    pub fn tidy(&mut self) {
        self.kernel.dataplane.tidy();
    }

    /// Returns the policies whose rivals changed.
    fn enqueue(
        &mut self,
        requeues: Vec<Requeue>,
        lane: impl Fn(&Requeue) -> Lane,
        at: Instant,
    ) -> Vec<Key> {
        for requeue in &requeues {
            let Requeue { policy, consumer, cause } = requeue;
            debug!(%policy, consumer = consumer.as_ref().map(tracing::field::display), %cause, "requeued");
            let is_new = self.queue.push(policy, consumer.clone(), lane(requeue), at);
            self.metrics.requeued(*cause, is_new);
        }
        requeues
            .into_iter()
            .filter(|requeue| requeue.cause == Cause::Conflict)
            .map(|requeue| requeue.policy)
            .collect()
    }

    fn requeue_routes_through(&mut self, changed: Vec<Via>, at: Instant) {
        let routes = changed.iter().flat_map(|via| self.by_via.get(via)).cloned();
        let requeues = routes.map(|(policy, consumer)| Requeue {
            policy,
            consumer: Some(consumer),
            cause: Cause::Interface,
        });
        let requeues: Vec<_> = requeues.collect();
        // A consumer's interface has a route or two. A producer's has one for every consumer.
        let lane = if requeues.len() <= queue::URGENT_FAN_OUT { Lane::Urgent } else { Lane::Bulk };
        self.enqueue(requeues, |_| lane, at);
    }

    /// The interface that an attachment names on this node, and whether the attachment is ready.
    fn placement(&self, key: &Key) -> Option<(Name, bool)> {
        let attachment = self.cell().attachments().get(key)?;
        Some((self.interface_of(attachment)?, attachment.ready().is_some()))
    }

    fn interface_of(&self, attachment: &Attachment) -> Option<Name> {
        (attachment.node == self.node && !attachment.interface.is_empty())
            .then(|| attachment.interface.clone())
    }

    fn move_attachment(
        &mut self,
        key: &Key,
        before: Option<(Name, bool)>,
        after: Option<(Name, bool)>,
        at: Instant,
    ) {
        for (edit, placement) in [(Edit::Remove, before), (Edit::Add, after)] {
            let Some((interface, is_ready)) = placement else { continue };
            self.name_interface(edit, &interface, key);
            // Its coming or going starts or ends another attachment's sharing of the interface.
            let sharers = ready_on(self.cell(), &self.by_interface, &interface);
            if is_ready && sharers.filter(|&other| other != key).count() == 1 {
                self.requeue_routes_through(vec![Via::Interface(interface)], at);
            }
        }
    }

    fn name_interface(&mut self, edit: Edit, interface: &Name, attachment: &Key) {
        self.by_interface.edit(edit, interface, attachment);
        let is_named = self.by_interface.get(interface).next().is_some();
        self.kernel.dataplane.set_named(interface, is_named);
    }
}

/// The ready attachments that name an interface. It is no method, so that the kernel's routes can be
/// changed while it is asked.
fn ready_on<'a>(
    cell: &'a Cell,
    by_interface: &'a Index<Name, Key>,
    interface: &Name,
) -> impl Iterator<Item = &'a Key> + use<'a> {
    by_interface.get(interface).filter(|key| cell.attachments().ready(key).is_some())
}
