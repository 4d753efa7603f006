//! All that a source gets of the engine: the time, the queue and the ledger.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use jiff::Timestamp;
use tracing::debug;

use super::metrics::Metrics;
use super::{Hindrance, Lane, Ledger, Nodes, Part, Queue, Scope, SourceId, Subject};
use crate::dataplane::NotInstalled;
use crate::model::step::{Budget, Step};
use crate::model::{
    Installation, Key, Member, Packets, RouteId, SetId, Target, Trouble, WorkloadId,
};

/// How many reconciles one event may run inline, and how many consumers each may cover.
pub(super) const MAX_INLINE: usize = 16;
const REMEMBERED_REVOCATIONS: usize = 16;

pub struct Context {
    pub now: Timestamp,
    pub has_started: bool,
    pub queue: Queue,
    pub ledger: Ledger,
    pub changes: Changes,
    pub budget: Budget,
    pub(super) nodes: Nodes,
    /// When the event in hand arrived.
    pub(super) received: Instant,
    /// The last event's urgent work, each with the consumer that made it so.
    pub(super) inline: Vec<(Subject, Option<Key>)>,
    /// The grantors that were deleted last, latest first.
    pub(super) revoked: VecDeque<(SourceId, Key)>,
    pub(super) metrics: Metrics,
}

/// What changed that the rest of the agent waits for.
#[derive(Default)]
pub struct Changes {
    /// Grantors whose status may need writing, and how soon.
    pub statuses: BTreeMap<(SourceId, Key), Lane>,
    /// Consumers whose routes may have changed.
    pub consumers: Vec<Key>,
    pub every_consumer: bool,
    /// What the agent reports of itself.
    pub report: bool,
}

impl Changes {
    pub fn note_status(&mut self, source: SourceId, grantor: &Key, lane: Lane) {
        let noted = self.statuses.entry((source, grantor.clone())).or_insert(lane);
        *noted = lane.min(*noted);
    }
}

impl Context {
    /// The first pass has the thread to itself.
    pub fn step(&self) -> Step {
        if self.has_started { self.budget } else { Budget::UNBOUNDED }.step()
    }

    pub fn requeue(
        &mut self,
        subject: Subject,
        scope: Scope,
        lane: Lane,
        cause: impl Into<&'static str>,
    ) {
        let cause = cause.into();
        let consumer = scope.only_consumer().map(tracing::field::display);
        debug!(%subject, consumer, cause, "requeued");
        self.count_requeue(cause);
        self.push(subject, scope, lane);
    }

    /// Has a set written again, if any route here uses it.
    pub fn requeue_set(&mut self, set: SetId) {
        if self.ledger.mark_stale(set) {
            self.push(Subject::Set(set), Scope::Everything, Lane::Urgent);
        }
    }

    /// The same where only these members have changed, from `old` to `new`.
    pub fn requeue_members(&mut self, set: SetId, old: &[Member], new: &[Member]) {
        if self.ledger.note_changes(set, old, new) {
            self.push(Subject::Set(set), Scope::Everything, Lane::Urgent);
        }
    }

    pub fn count_requeue(&self, cause: impl Into<&'static str>) {
        self.metrics.count_requeues(cause.into(), 1);
    }

    /// Has these causes exported before they first occur.
    pub fn declare_causes(&self, causes: impl Iterator<Item = impl Into<&'static str>>) {
        causes.for_each(|cause| self.metrics.count_requeues(cause.into(), 0));
    }

    pub(super) fn push(&mut self, subject: Subject, scope: Scope, lane: Lane) {
        let consumer = scope.only_consumer().cloned();
        if self.queue.push(&subject, scope, lane, self.received) {
            self.metrics.added(&subject);
        }
        let is_small = consumer.is_some()
            || matches!(
                subject,
                Subject::Of(_, Part::Consumer(_) | Part::Entrances(_)) | Subject::Set(_)
            );
        if lane == Lane::Urgent && is_small && self.inline.len() < MAX_INLINE {
            self.inline.push((subject, consumer));
        }
    }

    /// Keeps the list of revocations true, as a grantor's reconcile ends.
    pub fn note_presence(&mut self, source: SourceId, key: &Key, was_held: bool, is_held: bool) {
        let place = self.revoked.iter().position(|(of, revoked)| (*of, revoked) == (source, key));
        if let Some(place) = place.filter(|_| is_held) {
            self.revoked.remove(place);
            self.changes.report = true;
        } else if was_held && !is_held {
            self.revoked.push_front((source, key.clone()));
            self.revoked.truncate(REMEMBERED_REVOCATIONS);
            self.changes.report = true;
        }
    }

    /// Whether the route is in the kernel and leads somewhere, even if its interface is not yet hooked.
    pub fn is_written(&self, id: &RouteId) -> bool {
        self.ledger.state(id, &self.nodes).is_ok()
    }

    /// Whether the route carries new flows.
    pub fn state(&self, id: &RouteId) -> Result<(), NotInstalled> {
        self.ledger.state(id, &self.nodes)?;
        let is_hooking = id.inbound.is_none() && self.ledger.dataplane.is_hooking(id.consumer);
        if is_hooking { Err(NotInstalled::Pending) } else { Ok(()) }
    }

    /// Finds, for any consumer, the routes of which `state` would complain, and those without a producer.
    pub fn hindered(&self) -> impl Fn(WorkloadId) -> Vec<(Target, Hindrance)> {
        let hindered = self.ledger.hindered(&self.nodes);
        move |consumer| {
            let mut found = hindered(consumer);
            if self.ledger.dataplane.is_hooking(consumer) {
                found.extend(
                    self.ledger.routes_of(consumer).map(|id| (id.target, Hindrance::NotInstalled)),
                );
            }
            found
        }
    }

    pub fn installation(&self, id: &RouteId) -> Installation {
        let why = self.state(id).err().map(|why| why.to_string());
        let counts = self.ledger.dataplane.counts(id).filter(|_| why.is_none());
        let packets = counts.map(|counts| Packets {
            requests: counts.requests,
            replies: counts.replies,
            drops: counts.drops,
        });
        Installation { installed: why.is_none(), why, packets }
    }

    /// Those of these routes that carry nothing, by grantor.
    pub fn troubles<'a, 'b>(
        &self,
        routes: impl Iterator<Item = (&'a Key, &'b RouteId)>,
    ) -> BTreeMap<&'a Key, Trouble> {
        let mut troubles = BTreeMap::new();
        for (grantor, id) in routes {
            let Err(why) = self.state(id) else { continue };
            let first = || Trouble::new(grantor, 0, why);
            troubles.entry(grantor).or_insert_with(first).count += 1;
        }
        troubles
    }
}
