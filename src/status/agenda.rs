//! When to look at each subject next.

use std::collections::{BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};

use super::Subject;
use crate::clock::Shift;

/// A renewal that has waited this long goes ahead after all, before what it renews expires.
const RENEWAL_PATIENCE: SignedDuration = SignedDuration::from_secs(15);

#[derive(Clone, Copy)]
pub enum Priority {
    Change,
    Renewal,
}

/// Holds each subject once, at the earliest time asked for.
#[derive(Default)]
pub struct Agenda {
    due: HashMap<Subject, (Timestamp, Priority)>,
    /// By `Priority`.
    queues: [BTreeSet<(Timestamp, Subject)>; 2],
}

impl Agenda {
    pub fn add(&mut self, subject: Subject, time: Timestamp, priority: Priority) {
        let time = match self.due.get(&subject) {
            // An overdue renewal that turns into a change moves to that queue.
            Some(&(earlier, Priority::Renewal)) => {
                self.queues[Priority::Renewal as usize].remove(&(earlier, subject.clone()));
                time.min(earlier)
            }
            Some(&(earlier, Priority::Change)) if earlier <= time => return,
            Some(&(later, Priority::Change)) => {
                self.queues[Priority::Change as usize].remove(&(later, subject.clone()));
                time
            }
            None => time,
        };
        self.queues[priority as usize].insert((time, subject.clone()));
        self.due.insert(subject, (time, priority));
    }

    pub fn soonest(&self) -> Option<Timestamp> {
        self.queues.iter().filter_map(BTreeSet::first).map(|(time, _)| *time).min()
    }

    pub fn pop_due(&mut self, now: Timestamp) -> Option<Subject> {
        let order = [
            (Priority::Renewal, now.minus(RENEWAL_PATIENCE)),
            (Priority::Change, now),
            (Priority::Renewal, now),
        ];
        let is_due = |&(priority, by): &(Priority, _)| {
            self.queues[priority as usize].first().is_some_and(|(time, _)| *time <= by)
        };
        let (priority, _) = order.into_iter().find(is_due)?;
        let (_, subject) = self.queues[priority as usize].pop_first()?;
        self.due.remove(&subject);
        Some(subject)
    }
}

#[cfg(test)]
#[test]
fn changes_go_ahead_of_renewals_until_those_have_waited_too_long() {
    let at = |seconds| Timestamp::from_second(seconds).unwrap();
    let order_at = |now| {
        let mut agenda = Agenda::default();
        let entries = [
            ("renewal", 0, Priority::Renewal),
            ("change", 5, Priority::Change),
            ("change", 4, Priority::Change),
            ("not-due", 60, Priority::Change),
        ];
        for (name, time, priority) in entries {
            agenda.add((super::Topic::Report, crate::Key::new("", name)), at(time), priority);
        }
        let due = std::iter::from_fn(|| agenda.pop_due(at(now)));
        due.map(|(_, key)| key.to_string()).collect::<Vec<_>>()
    };
    assert_eq!(order_at(14), ["change", "renewal"]);
    assert_eq!(order_at(15), ["renewal", "change"]);
}
