//! Two lanes of policies that wait to be reconciled.
//!
//! kube-runtime's scheduler is a plain FIFO, so it is handed only a window from each lane at a time.
//! An urgent policy then waits for one window at most, and the bulk lane never stops moving.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use crate::Key;

const WINDOW: usize = 64;
/// An interface with more routes than this is a producer's, and its changes go to the bulk lane.
pub const URGENT_FAN_OUT: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    /// A consumer on this node changed, or the policy itself did.
    Urgent,
    Bulk,
}

/// How much of a policy to look at again.
#[derive(Debug, PartialEq)]
pub enum Scope {
    Consumers(BTreeSet<Key>),
    Everything,
}

pub struct Item {
    pub scope: Scope,
    pub since: Instant,
    lane: Lane,
    is_handed_out: bool,
}

/// A policy is queued at most once.
#[derive(Default)]
pub struct Queue {
    items: HashMap<Key, Item>,
    /// By `Lane`. A promoted policy leaves a stale entry behind, which is skipped.
    lanes: [VecDeque<Key>; 2],
    handed_out: [usize; 2],
}

impl Queue {
    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn contains(&self, policy: &Key) -> bool {
        self.items.contains_key(policy)
    }

    /// Whether the policy is queued for this consumer in particular.
    pub fn is_pending(&self, policy: &Key, consumer: &Key) -> bool {
        self.items.get(policy).is_some_and(
            |item| matches!(&item.scope, Scope::Consumers(keys) if keys.contains(consumer)),
        )
    }

    /// Without a consumer, the scope is everything. Returns whether the policy was not yet queued.
    pub fn push(&mut self, policy: &Key, consumer: Option<Key>, lane: Lane, at: Instant) -> bool {
        let is_new = !self.contains(policy);
        let item = self.items.entry(policy.clone()).or_insert_with(|| Item {
            scope: Scope::Consumers(BTreeSet::new()),
            since: at,
            lane,
            is_handed_out: false,
        });
        match (&mut item.scope, consumer) {
            (Scope::Consumers(consumers), Some(consumer)) => consumers.extend([consumer]),
            (scope, _) => *scope = Scope::Everything,
        }
        if is_new || (lane, item.lane, item.is_handed_out) == (Lane::Urgent, Lane::Bulk, false) {
            item.lane = lane;
            self.lanes[lane as usize].push_back(policy.clone());
        }
        is_new
    }

    pub fn hand_out(&mut self) -> Option<Key> {
        for lane in [Lane::Urgent, Lane::Bulk] {
            while self.handed_out[lane as usize] < WINDOW
                && let Some(policy) = self.lanes[lane as usize].pop_front()
            {
                if let Some(item) = self
                    .items
                    .get_mut(&policy)
                    .filter(|item| item.lane == lane && !item.is_handed_out)
                {
                    item.is_handed_out = true;
                    self.handed_out[lane as usize] += 1;
                    return Some(policy);
                }
            }
        }
        None
    }

    /// Starts a reconcile. A retry finds nothing, unless the policy was queued again meanwhile.
    pub fn take(&mut self, policy: &Key) -> Option<Item> {
        let item = self.items.remove(policy)?;
        self.handed_out[item.lane as usize] -= usize::from(item.is_handed_out);
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(name: impl ToString) -> Key {
        Key::new("test", &name.to_string())
    }

    fn backlog(size: usize) -> Queue {
        let mut queue = Queue::default();
        for policy in 0..size {
            queue.push(&key(policy), None, Lane::Bulk, Instant::now());
        }
        queue
    }

    #[test]
    fn a_policy_is_queued_once_with_the_consumers_that_changed() {
        let mut queue = Queue::default();
        for consumer in ["a", "b", "a"] {
            queue.push(&key("policy"), Some(key(consumer)), Lane::Bulk, Instant::now());
        }
        assert_eq!((queue.hand_out(), queue.hand_out()), (Some(key("policy")), None));
        assert_eq!(
            queue.take(&key("policy")).unwrap().scope,
            Scope::Consumers([key("a"), key("b")].into())
        );
    }

    #[test]
    fn a_local_consumer_promotes_its_policy_past_a_backlog() {
        let mut queue = backlog(5_000);
        assert_eq!(std::iter::from_fn(|| queue.hand_out()).count(), WINDOW);
        queue.push(&key(4_000), Some(key("new")), Lane::Urgent, Instant::now());
        assert_eq!(queue.hand_out(), Some(key(4_000)));
        assert_eq!(queue.take(&key(4_000)).unwrap().scope, Scope::Everything);
    }

    #[test]
    fn a_backlog_finishes_under_constant_urgent_work() {
        let mut queue = backlog(5_000);
        for round in 0..5_000_usize.div_ceil(WINDOW) {
            for edit in 0..2 * WINDOW {
                queue.push(
                    &key(format!("edit-{round}-{edit}")),
                    None,
                    Lane::Urgent,
                    Instant::now(),
                );
            }
            let window: Vec<_> = std::iter::from_fn(|| queue.hand_out()).collect();
            assert!(window[0].name().starts_with("edit-"));
            window.iter().for_each(|policy| drop(queue.take(policy)));
        }
        assert!((0..5_000).all(|policy| !queue.contains(&key(policy))));
    }
}
