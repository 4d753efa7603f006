//! Keeps one node's kernel equal to what its sources plan. It knows neither Kubernetes nor any one
//! source, and is synchronous: the agent feeds it events and runs its reconciles, and tests do the
//! same without a server or a kernel.
//!
//! A [`Source`] turns each event into subjects for the [`Queue`], and each subject into routes for
//! the [`Ledger`], which alone writes them to the kernel.
//!
//! Long work is cut into steps of about a millisecond, so that one tenant's large change does not
//! hold up another's new workload. Small urgent subjects are reconciled inline, straight after their
//! event; the caller's scheduler runs the rest. These single steps still grow with their input:
//! naming what one event affects, writing a whole producer set, planning one consumer, applying a new
//! list, the first pass, and the surveys for the metrics, the Lease and the end of an audit.

mod audit;
mod context;
mod ledger;
mod metrics;
mod nodes;
mod queue;
mod shares;
mod source;

use std::time::Instant;

use itertools::Itertools;
use jiff::Timestamp;
use prometheus_client::registry::Registry;

pub use context::{Changes, Context};
pub use ledger::{Hindrance, Ledger, Wanted};
pub use queue::{Item, Lane, Part, Queue, Scope, Subject};
pub use source::{Audited, ProducerSets, Source, SourceId, Sources};

use crate::dataplane::{Dataplane, LinkEvent, NotInstalled, Via};
use crate::model::step::Budget;
use crate::model::{Key, NodeId, SetId, Trouble};
use context::MAX_INLINE;
use metrics::Metrics;
use nodes::Nodes;

/// The cause of a requeue after another tenant has taken room in a full table.
const DISPLACED: &str = "displaced";

pub struct Engine<S> {
    pub sources: S,
    pub cx: Context,
}

/// A reconcile that should be tried again.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Failed(NotInstalled);

impl<S: Sources> Engine<S> {
    pub fn new(
        node: NodeId,
        sources: S,
        dataplane: Box<dyn Dataplane>,
        registry: &mut Registry,
    ) -> Self {
        let cx = Context {
            now: Timestamp::UNIX_EPOCH,
            has_started: false,
            queue: Queue::default(),
            ledger: Ledger::new(dataplane, sources.all().map(|source| source.id()).collect()),
            changes: Changes::default(),
            budget: Budget::AGENT,
            nodes: Nodes::new(node),
            received: Instant::now(),
            inline: Vec::new(),
            revoked: Default::default(),
            metrics: Metrics::new(sources.all().map(|source| source.id()), registry),
        };
        Self { sources, cx }
    }

    /// The first pass, once every store has synced: all routes, and then the removal of leftovers.
    pub fn start(&mut self, now: Timestamp) {
        self.cx.now = now;
        self.write_nodes();
        self.cx.declare_causes([DISPLACED].into_iter());
        self.tell_sources(|source, cx| source.start(cx));
        for subject in self.subjects() {
            let started = Instant::now();
            // No consumer was planned before this pass, so none needs planning twice in it.
            self.update(&subject, Item::new(Scope::Everything, Lane::Bulk, 0));
            let succeeded = self.retry(&subject).is_ok();
            self.cx.metrics.reconciled(&subject, None, started, false, succeeded);
            if !succeeded {
                self.cx.queue.push_retry(&subject);
            }
        }
        self.queue_failures();
        (self.cx.has_started, self.cx.changes.report) = (true, true);
        let unhooked = self.cx.ledger.dataplane.take_over();
        self.follow_links(&unhooked);
    }

    /// Gives a source an event that did not come from the API server.
    pub fn with<T>(&mut self, event: impl FnOnce(&mut S, &mut Context) -> T) -> T {
        self.cx.received = Instant::now();
        event(&mut self.sources, &mut self.cx)
    }

    /// Moves the clock, and requeues what the deadlines on the way concern.
    pub fn advance(&mut self, now: Timestamp) {
        if self.cx.has_started {
            let before = std::mem::replace(&mut self.cx.now, now);
            self.tell_sources(|source, cx| source.advance(before, cx));
        }
    }

    /// Ends a batch of updates.
    pub fn settle(&mut self) {
        if self.cx.has_started {
            self.tell_sources(|source, cx| source.settle(cx));
        }
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        let deadlines = self.sources.all().filter_map(|source| source.next_deadline(self.cx.now));
        deadlines.min().filter(|_| self.cx.has_started)
    }

    pub fn apply_link_event(&mut self, event: LinkEvent) {
        let changed = self.cx.ledger.dataplane.apply_link_event(event);
        self.follow_links(&changed);
    }

    /// Takes note of the interfaces that were being hooked.
    pub fn follow_hooks(&mut self) {
        let [hooked, failed] = self.cx.ledger.dataplane.take_hooked();
        hooked.iter().for_each(|via| self.review_routes_through(via));
        self.follow_links(&failed);
    }

    /// Does a bounded amount of the urgent work at once, which the scheduler's timer would delay.
    pub fn reconcile_inline(&mut self) {
        let mut step = self.cx.step();
        let urgent = std::mem::take(&mut self.cx.inline);
        for (subject, consumer) in urgent.into_iter().take_while(|_| step.take()) {
            let is_small = self.cx.queue.scope(&subject).map(|scope| scope.is_within(MAX_INLINE));
            match (is_small, &subject, consumer) {
                (None, ..) => {}
                (Some(false), &Subject::Of(source, _), Some(consumer)) => {
                    find(&mut self.sources, source).reconcile_consumer(&consumer, &mut self.cx);
                }
                _ if self.reconcile(&subject).is_err() => self.cx.queue.push_retry(&subject),
                _ => {}
            }
        }
        self.queue_failures();
    }

    /// The next subject to give to the scheduler, if its window has room.
    pub fn hand_out(&mut self) -> Option<Subject> {
        self.cx.queue.hand_out()
    }

    /// Reconciles a subject that was handed out, or retries one that failed.
    pub fn reconcile(&mut self, subject: &Subject) -> Result<(), Failed> {
        let started = Instant::now();
        self.cx.received = started;
        let item = self.cx.queue.take(subject);
        let has_failed_before = self.has_failed(subject);
        let queued = item.as_ref().map(|item| item.since);
        let went_in = item.is_some_and(|item| self.update(subject, item));
        let result = self.retry(subject);
        self.settle();
        self.queue_failures();
        // Otherwise it ran inline after it had been handed out.
        if queued.is_some() || has_failed_before {
            self.cx.metrics.reconciled(subject, queued, started, went_in, result.is_ok());
        }
        result.map_err(Failed)
    }

    /// Each source's in its own order, and then the sets.
    pub fn subjects(&self) -> Vec<Subject> {
        let of_source = |source: &dyn Source| {
            let id = source.id();
            source.subjects().into_iter().map(move |part| Subject::Of(id, part))
        };
        let sets = self.cx.ledger.sets().map(Subject::Set);
        self.sources.all().flat_map(of_source).chain(sets).unique().collect()
    }

    /// In order of the grantors' keys.
    pub fn troubles(&self) -> Vec<Trouble> {
        let troubles = self.sources.all().flat_map(|source| source.troubles(&self.cx));
        troubles.sorted_by_key(|(grantor, _)| *grantor).map(|(_, trouble)| trouble).collect()
    }

    /// The grantors that were deleted last, and of which nothing is left here.
    pub fn revoked(&self) -> impl Iterator<Item = &Key> {
        let is_gone = |(source, key): &&(SourceId, Key)| {
            !self.has_failed(&Subject::Of(*source, Part::Grantor(key.clone())))
        };
        self.cx.revoked.iter().filter(is_gone).map(|(_, key)| key)
    }

    pub fn source(&self, id: SourceId) -> &dyn Source {
        self.sources.all().find(|source| source.id() == id).expect(OWN_ID)
    }

    /// Takes one step, and queues the rest. Returns whether a new or changed route went into the kernel.
    fn update(&mut self, subject: &Subject, item: Item) -> bool {
        match subject {
            Subject::Of(source, part) => {
                find(&mut self.sources, *source).reconcile(part, item, &mut self.cx)
            }
            Subject::Set(set) => {
                self.refresh_set(*set);
                false
            }
        }
    }

    fn has_failed(&self, subject: &Subject) -> bool {
        match subject {
            Subject::Of(source, part) => self.source(*source).has_failed(part, &self.cx),
            Subject::Set(set) => self.cx.ledger.set_failure(*set).is_some(),
        }
    }

    fn retry(&mut self, subject: &Subject) -> Result<(), NotInstalled> {
        let failure = match subject {
            _ if !self.has_failed(subject) => None,
            Subject::Of(source, part) => find(&mut self.sources, *source).retry(part, &mut self.cx),
            Subject::Set(set) => {
                self.cx.ledger.mark_stale(*set);
                self.refresh_set(*set);
                self.cx.ledger.set_failure(*set)
            }
        };
        failure.map_or(Ok(()), Err)
    }

    fn refresh_set(&mut self, set: SetId) {
        if let Some(owner) = self.cx.ledger.owner_of(set) {
            self.cx.ledger.refresh(set, find(&mut self.sources, owner));
        }
    }

    fn queue_failures(&mut self) {
        for set in self.cx.ledger.take_newly_failed_sets() {
            self.cx.queue.push_retry(&Subject::Set(set));
        }
        for (source, consumer) in self.cx.ledger.take_displaced() {
            if let Some(part) = self.source(source).subject_of(consumer) {
                self.cx.requeue(
                    Subject::Of(source, part),
                    Scope::Everything,
                    Lane::Bulk,
                    DISPLACED,
                );
            }
        }
    }

    fn follow_links(&mut self, changed: &[Via]) {
        self.tell_sources(|source, cx| source.follow_links(changed, cx));
    }

    fn review_routes_through(&mut self, via: &Via) {
        self.sources.all().for_each(|source| source.review_routes_through(via, &mut self.cx));
    }

    fn tell_sources(&mut self, mut event: impl FnMut(&mut dyn Source, &mut Context)) {
        self.with(|sources, cx| sources.all_mut().for_each(|source| event(source, cx)));
    }
}

const OWN_ID: &str = "subjects and sets carry only the IDs of this engine's sources";

fn find(sources: &mut impl Sources, id: SourceId) -> &mut dyn Source {
    sources.all_mut().find(|source| source.id() == id).expect(OWN_ID)
}
