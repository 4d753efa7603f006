//! Two lanes of subjects that wait to be reconciled.
//!
//! kube-runtime's scheduler is a plain FIFO, so it is handed only a window from each lane at a time.
//! An urgent subject then waits for one window at most, and the bulk lane never stops moving.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fmt;
use std::time::Instant;

use itertools::Itertools;

use super::SourceId;
use crate::model::{Key, SetId, WorkloadId};

const WINDOW: usize = 64;

/// What one reconcile is of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Subject {
    Of(SourceId, Part),
    Set(SetId),
}

/// One of a source's own subjects.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    Grantor(Key),
    Consumer(WorkloadId),
    /// Where other nodes may open flows to the producers here, for one Service or policy.
    Entrances(Key),
    /// The work that did not fit in its events' steps.
    Backlog,
}

impl Subject {
    pub(super) const SETS: &str = "producerset";

    /// Its `controller` label in the queue's metrics.
    pub(super) fn controller(&self) -> &'static str {
        match self {
            Self::Of(source, _) => source.0,
            Self::Set(_) => Self::SETS,
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.controller())?;
        match self {
            Self::Of(_, Part::Grantor(key)) => write!(f, "{key}"),
            Self::Of(_, Part::Consumer(id)) => write!(f, "consumer {:016x}", id.0),
            Self::Of(_, Part::Entrances(key)) => write!(f, "entrances of {key}"),
            Self::Of(_, Part::Backlog) => write!(f, "(backlog)"),
            Self::Set(id) => write!(f, "{:016x}", id.0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// A consumer on this node changed, or the grantor itself did.
    Urgent,
    Bulk,
}

/// How much of a grantor to look at again, besides its verdict.
#[derive(Debug, PartialEq)]
pub enum Scope {
    Consumers(BTreeSet<Key>),
    Everything,
}

impl Scope {
    pub const VERDICT: Self = Self::Consumers(BTreeSet::new());

    /// Without a consumer, the scope is everything.
    pub fn of(consumer: Option<Key>) -> Self {
        consumer.map_or(Self::Everything, |consumer| Self::Consumers([consumer].into()))
    }

    pub fn only_consumer(&self) -> Option<&Key> {
        if let Self::Consumers(keys) = self { keys.iter().exactly_one().ok() } else { None }
    }

    pub fn is_within(&self, count: usize) -> bool {
        matches!(self, Self::Consumers(keys) if keys.len() <= count)
    }
}

pub struct Item {
    pub scope: Scope,
    pub since: Instant,
    pub lane: Lane,
    /// The queue's `version` when it was last added to. What has been planned since is current.
    pub version: u64,
    /// The lane in whose window it is.
    handed_out_in: Option<Lane>,
}

impl Item {
    pub fn new(scope: Scope, lane: Lane, version: u64) -> Self {
        Self { scope, since: Instant::now(), lane, version, handed_out_in: None }
    }
}

/// A subject is queued at most once.
#[derive(Default)]
pub struct Queue {
    items: HashMap<Subject, Item>,
    /// By `Lane`. A subject that is promoted or run inline leaves a stale entry behind, which is skipped.
    lanes: [VecDeque<Subject>; 2],
    handed_out: [usize; 2],
    /// By `Subject::controller`.
    depths: BTreeMap<&'static str, usize>,
    /// Counts the pushes.
    pub version: u64,
}

impl Queue {
    pub fn contains(&self, subject: &Subject) -> bool {
        self.items.contains_key(subject)
    }

    pub fn scope(&self, subject: &Subject) -> Option<&Scope> {
        self.items.get(subject).map(|item| &item.scope)
    }

    pub fn depth(&self, controller: &str) -> usize {
        self.depths.get(controller).copied().unwrap_or_default()
    }

    /// Whether the subject is queued for this consumer in particular.
    pub fn is_pending(&self, subject: &Subject, consumer: &Key) -> bool {
        matches!(self.scope(subject), Some(Scope::Consumers(keys)) if keys.contains(consumer))
    }

    /// Returns whether the subject was not yet queued.
    pub fn push(&mut self, subject: &Subject, scope: Scope, lane: Lane, at: Instant) -> bool {
        self.version += 1;
        self.put(subject, Item { since: at, ..Item::new(scope, lane, self.version) })
    }

    /// Queues what is left of a reconcile whose step has ended.
    pub fn resume(&mut self, subject: &Subject, rest: Item) {
        self.put(subject, Item { since: Instant::now(), ..rest });
    }

    fn put(&mut self, subject: &Subject, new: Item) -> bool {
        let Item { scope, since, lane, version, .. } = new;
        let is_new = !self.contains(subject);
        *self.depths.entry(subject.controller()).or_default() += usize::from(is_new);
        let empty = || Item { since, ..Item::new(Scope::VERDICT, lane, version) };
        let item = self.items.entry(subject.clone()).or_insert_with(empty);
        item.version = version.max(item.version);
        match (&mut item.scope, scope) {
            (Scope::Consumers(consumers), more) if consumers.is_empty() => item.scope = more,
            (Scope::Consumers(consumers), Scope::Consumers(more)) => consumers.extend(more),
            (scope, _) => *scope = Scope::Everything,
        }
        if is_new || lane < item.lane {
            item.lane = lane;
            self.lanes[lane as usize].push_back(subject.clone());
        }
        is_new
    }

    /// Gives the reconciler a subject that failed elsewhere, to retry.
    pub fn push_retry(&mut self, subject: &Subject) {
        self.push(subject, Scope::VERDICT, Lane::Bulk, Instant::now());
    }

    pub fn hand_out(&mut self) -> Option<Subject> {
        for lane in [Lane::Urgent, Lane::Bulk] {
            while self.handed_out[lane as usize] < WINDOW
                && let Some(subject) = self.lanes[lane as usize].pop_front()
            {
                if let Some(item) = self
                    .items
                    .get_mut(&subject)
                    .filter(|item| item.lane == lane && item.handed_out_in.is_none())
                {
                    item.handed_out_in = Some(lane);
                    self.handed_out[lane as usize] += 1;
                    return Some(subject);
                }
            }
        }
        None
    }

    /// Starts a reconcile. A retry finds nothing, unless the subject was queued again meanwhile.
    pub fn take(&mut self, subject: &Subject) -> Option<Item> {
        let item = self.items.remove(subject)?;
        item.handed_out_in.into_iter().for_each(|lane| self.handed_out[lane as usize] -= 1);
        *self.depths.entry(subject.controller()).or_default() -= 1;
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(name: impl ToString) -> Subject {
        Subject::Of(SourceId("policy"), Part::Grantor(key(name)))
    }

    fn key(name: impl ToString) -> Key {
        Key::new("test", &name.to_string())
    }

    fn backlog(size: usize) -> Queue {
        let mut queue = Queue::default();
        for number in 0..size {
            queue.push(&policy(number), Scope::Everything, Lane::Bulk, Instant::now());
        }
        queue
    }

    #[test]
    fn a_policy_is_queued_once_with_the_consumers_that_changed() {
        let mut queue = Queue::default();
        for consumer in ["a", "b", "a"] {
            queue.push(
                &policy("policy"),
                Scope::of(Some(key(consumer))),
                Lane::Bulk,
                Instant::now(),
            );
        }
        assert_eq!((queue.hand_out(), queue.hand_out()), (Some(policy("policy")), None));
        assert_eq!(
            queue.take(&policy("policy")).unwrap().scope,
            Scope::Consumers([key("a"), key("b")].into())
        );
    }

    #[test]
    fn a_local_consumer_promotes_its_policy_past_a_backlog() {
        let mut queue = backlog(5_000);
        assert_eq!(std::iter::from_fn(|| queue.hand_out()).count(), WINDOW);
        queue.push(&policy(4_000), Scope::of(Some(key("new"))), Lane::Urgent, Instant::now());
        assert_eq!(queue.hand_out(), Some(policy(4_000)));
        assert_eq!(queue.take(&policy(4_000)).unwrap().scope, Scope::Everything);
    }

    #[test]
    fn a_backlog_finishes_under_constant_urgent_work() {
        let mut queue = backlog(5_000);
        for round in 0..5_000_usize.div_ceil(WINDOW) {
            for edit in 0..2 * WINDOW {
                queue.push(
                    &policy(format!("edit-{round}-{edit}")),
                    Scope::Everything,
                    Lane::Urgent,
                    Instant::now(),
                );
            }
            let window: Vec<_> = std::iter::from_fn(|| queue.hand_out()).collect();
            assert!(window[0].to_string().starts_with("policy test/edit-"));
            window.iter().for_each(|policy| drop(queue.take(policy)));
        }
        assert!((0..5_000).all(|number| !queue.contains(&policy(number))));
    }
}
