//! When to look at each subject next.

use std::collections::{BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};

use super::{Subject, Topic};
use crate::api::Kind;
use crate::model::Key;
use crate::model::clock::Shift;

/// A renewal that has waited this long goes ahead after all, before what it renews expires.
const RENEWAL_PATIENCE: SignedDuration = SignedDuration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Namespaces take turns, and together they get every other turn.
    Urgent,
    Change,
    Renewal,
}

/// Holds each subject once, at the earliest time and the highest priority asked for.
#[derive(Default)]
pub struct Agenda {
    due: HashMap<Subject, (Timestamp, Priority)>,
    /// By `Priority`.
    queues: [BTreeSet<(Timestamp, Subject)>; 3],
    /// The urgent subjects whose time has come.
    ripe: BTreeSet<(Key, Topic)>,
    /// The namespace of the last of them to have had its turn.
    served: String,
    was_urgent: bool,
}

impl Agenda {
    pub fn add(&mut self, subject: Subject, mut time: Timestamp, mut priority: Priority) {
        if self.ripe.contains(&(subject.1.clone(), subject.0)) {
            return;
        }
        if let Some(&(earlier, held)) = self.due.get(&subject) {
            self.queues[held as usize].remove(&(earlier, subject.clone()));
            (time, priority) = (time.min(earlier), priority.min(held));
        }
        self.queues[priority as usize].insert((time, subject.clone()));
        self.due.insert(subject, (time, priority));
    }

    pub fn soonest(&self) -> Option<Timestamp> {
        let times = self.queues.iter().filter_map(BTreeSet::first).map(|(time, _)| *time);
        times.chain(self.ripe.first().map(|_| Timestamp::UNIX_EPOCH)).min()
    }

    pub fn pop_due(&mut self, now: Timestamp) -> Option<Subject> {
        while let Some((topic, key)) = self.pop(Priority::Urgent, now) {
            self.ripe.insert((key, topic));
        }
        if !std::mem::take(&mut self.was_urgent) && !self.ripe.is_empty() {
            return self.pop_ripe();
        }
        self.pop(Priority::Renewal, now.minus(RENEWAL_PATIENCE))
            .or_else(|| self.pop(Priority::Change, now))
            .or_else(|| self.pop(Priority::Renewal, now))
            .or_else(|| self.pop_ripe())
    }

    fn pop(&mut self, priority: Priority, by: Timestamp) -> Option<Subject> {
        let queue = &mut self.queues[priority as usize];
        queue.first().filter(|(time, _)| *time <= by)?;
        let (_, subject) = queue.pop_first()?;
        self.due.remove(&subject);
        Some(subject)
    }

    fn pop_ripe(&mut self) -> Option<Subject> {
        let past_served =
            (Key::new(&format!("{}\x01", self.served), ""), Topic::Condition(Kind::POLICY));
        let next = self.ripe.range(past_served..).next().or(self.ripe.first())?.clone();
        let (key, topic) = self.ripe.take(&next)?;
        (self.served, self.was_urgent) = (key.namespace().into(), true);
        Some((topic, key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order_at(now: i64, entries: &[(&str, i64, Priority)]) -> Vec<String> {
        let (at, mut agenda) =
            (|seconds| Timestamp::from_second(seconds).unwrap(), Agenda::default());
        for &(key, time, priority) in entries {
            agenda.add((Topic::Report, key.parse().unwrap()), at(time), priority);
        }
        std::iter::from_fn(|| agenda.pop_due(at(now))).map(|(_, key)| key.name().into()).collect()
    }

    #[test]
    fn changes_go_ahead_of_renewals_until_those_have_waited_too_long() {
        let entries = [
            ("a/renewal", 0, Priority::Renewal),
            ("a/change", 5, Priority::Change),
            ("a/change", 4, Priority::Change),
            ("a/not-due", 60, Priority::Change),
        ];
        assert_eq!(order_at(14, &entries), ["change", "renewal"]);
        assert_eq!(order_at(15, &entries), ["renewal", "change"]);
    }

    #[test]
    fn an_edit_waits_for_neither_a_backlog_nor_another_tenants_edits() {
        let entries = [
            ("a/bulk-1", 0, Priority::Change),
            ("a/bulk-2", 0, Priority::Change),
            ("busy/edit-1", 1, Priority::Urgent),
            ("busy/edit-2", 1, Priority::Urgent),
            ("quiet/edit", 2, Priority::Urgent),
        ];
        assert_eq!(order_at(2, &entries), ["edit-1", "bulk-1", "edit", "bulk-2", "edit-2"]);
    }
}
