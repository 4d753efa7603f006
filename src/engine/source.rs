//! What the engine asks of a source of routes.

use std::hash::Hash;

use jiff::Timestamp;

use super::{Context, Item, Part};
use crate::dataplane::{NotInstalled, Via};
use crate::model::{Judgement, Key, Member, SetId, Target, Trouble, WorkloadId};

/// Names a source, and is the `controller` label of its queue's metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceId(pub &'static str);

/// The sources of one engine.
pub trait Sources {
    fn all(&self) -> impl Iterator<Item = &dyn Source>;
    fn all_mut(&mut self) -> impl Iterator<Item = &mut dyn Source>;
}

/// Turns one family of objects into routes. It stores their updates and requeues the subjects that
/// each affects, and it reconciles one subject at a time. A *grantor* is an object that grants routes.
pub trait Source: ProducerSets {
    type Update
    where
        Self: Sized;

    /// Stores an update. Once the engine has started, it also requeues what that affects.
    fn apply(&mut self, update: Self::Update, cx: &mut Context)
    where
        Self: Sized;

    /// Prepares the first pass, with every store synced.
    fn start(&mut self, cx: &mut Context);

    /// Requeues what has a deadline between `before` and the context's time, in either direction.
    fn advance(&mut self, before: Timestamp, cx: &mut Context);

    fn next_deadline(&self, now: Timestamp) -> Option<Timestamp>;

    /// Ends a batch of updates, or a reconcile.
    fn settle(&mut self, _cx: &mut Context) {}

    /// Requeues the routes through what has come, gone or been recreated.
    fn follow_links(&mut self, changed: &[Via], cx: &mut Context);

    /// The routes through it may have begun or ceased to count as installed, with nothing to write.
    fn review_routes_through(&self, _via: &Via, _cx: &mut Context) {}

    /// All that exists, and anything that is still held although it does not, in the first pass's order.
    fn subjects(&self) -> Vec<Part>;

    /// Takes one step, and queues the rest. Returns whether a new or changed route went into the kernel.
    fn reconcile(&mut self, subject: &Part, item: Item, cx: &mut Context) -> bool;

    /// Serves one consumer ahead of a long reconcile that would reach it later.
    fn reconcile_consumer(&mut self, _consumer: &Key, _cx: &mut Context) {}

    /// The subject whose reconcile writes this consumer's routes.
    fn subject_of(&self, consumer: WorkloadId) -> Option<Part>;

    fn has_failed(&self, subject: &Part, cx: &Context) -> bool;

    /// Tries again whatever the subject has left failed, and returns a failure that remains.
    fn retry(&mut self, subject: &Part, cx: &mut Context) -> Option<NotInstalled>;

    /// Takes one step of comparing the subject with a fresh plan and with the kernel.
    fn audit(&mut self, subject: &Part, cx: &mut Context) -> Audited;

    /// What the last reconcile made of a grantor.
    fn judgement(&self, grantor: &Key) -> Option<Judgement<'_>>;

    /// If nodes' clocks could disagree on a grantor's verdict right now, when they no longer can.
    fn disputable_until(&self, grantor: &Key, now: Timestamp) -> Option<Timestamp>;

    /// By grantor.
    fn troubles(&self, cx: &Context) -> Vec<(&Key, Trouble)>;

    /// Of one of this node's workloads, or of a consumer of one.
    fn workload_name(&self, id: WorkloadId) -> Option<&Key>;

    /// The grantor that a packet to this target falls under, and what it calls the producer.
    fn attribute(
        &self,
        consumer: WorkloadId,
        target: Target,
        producer: Option<WorkloadId>,
        now: Timestamp,
    ) -> Option<(Key, Option<Key>)>;

    /// Counts what is there now, so that no gauge can drift from the state that it describes.
    fn refresh_metrics(&mut self, cx: &Context);
}

/// The ledger knows a set only by its ID. Its source remembers what that stands for.
pub trait ProducerSets {
    type Set: Hash
    where
        Self: Sized;

    fn id(&self) -> SourceId;

    /// The first route to use the set is going in.
    fn hold_set(&mut self, id: SetId, set: &Self::Set)
    where
        Self: Sized;

    /// The last one has gone.
    fn release_set(&mut self, id: SetId);

    /// Best first.
    fn members(&self, id: SetId) -> Vec<Member>;
}

/// What one step of an audit found.
pub struct Audited {
    pub differences: usize,
    pub is_done: bool,
}

impl Audited {
    pub fn done(differences: usize) -> Self {
        Self { differences, is_done: true }
    }
}
