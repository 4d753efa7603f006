//! Turns each event into the policies that it affects. Pure: time is an argument.

mod conflicts;
mod conservative;
mod mappers;

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::Key;
use crate::cell::{Cell, Policy, Update};
use crate::plan::{Service, Verdict};
use conflicts::Conflicts;
use mappers::Effect;
pub use mappers::behind_bgp_object;

/// How much an event requeues. All three end at the same routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    /// Only the policies that read what changed
    Exact,
    /// Every policy that might concern the object, without comparing fields
    Conservative,
    /// Every policy, on every event: the baseline to measure against
    All,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumIter, strum::IntoStaticStr,
)]
#[strum(serialize_all = "lowercase")]
pub enum Cause {
    Attachment,
    Endpoint,
    Report,
    Vpc,
    Policy,
    Bgp,
    Conflict,
    Deadline,
    Interface,
    Audit,
    Route,
    Pod,
    Namespace,
    Service,
    Slice,
    Node,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Requeue {
    pub policy: Key,
    /// The one consumer to look at again, or `None` for everything.
    pub consumer: Option<Key>,
    pub cause: Cause,
}

/// A cell, its conflicts and the time that they were judged at.
pub struct Tracker {
    cell: Cell,
    conflicts: Conflicts,
    mode: Mode,
    now: Timestamp,
}

impl Tracker {
    pub fn new(cell: Cell, mode: Mode) -> Self {
        Self { cell, conflicts: Conflicts::default(), mode, now: Timestamp::UNIX_EPOCH }
    }

    /// Fills the cell before `begin`, without working out any consequence.
    pub fn load(&mut self, update: Update) {
        self.cell.apply(update);
    }

    /// Works out every claim.
    pub fn begin(&mut self, now: Timestamp) {
        self.now = now;
        let consumers = self.cell.attachments().all_ready().map(|consumer| &consumer.get().key);
        self.conflicts.recheck(&self.cell, consumers, now);
    }

    pub fn cell(&self) -> &Cell {
        &self.cell
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.cell.boundaries_after(self.now).next().map(|(time, _)| time)
    }

    pub fn is_in_conflict(&self, policy: &Key) -> bool {
        self.conflicts.rivals(policy).next().is_some()
    }

    pub fn decide<'a>(&'a self, policy: &'a Policy) -> (Verdict, Option<Service<'a>>) {
        Verdict::decide(
            &self.cell,
            policy,
            self.conflicts.rivals(&policy.key).cloned().collect(),
            self.now,
        )
    }

    /// Applies an event. The conflicts are up to date by the time this returns.
    pub fn apply(&mut self, update: Update) -> Vec<Requeue> {
        let related =
            (self.mode == Mode::Conservative).then(|| conservative::related(&self.cell, &update));
        // The exact effects are worked out in every mode, since the conflict tracker follows them.
        let (cause, effects) = mappers::apply(&mut self.cell, update, self.now);
        let conflicts = self.recheck(&effects);
        // A write to status requeues nothing in any mode, or agents would wake each other forever.
        let is_status_write = cause == Cause::Policy && effects.is_empty();
        let mapped: Vec<_> = if self.mode == Mode::Exact || is_status_write {
            requeues(effects, cause).collect()
        } else {
            let suspects = related.flatten().unwrap_or_else(|| {
                // A policy that was just deleted is only among the effects.
                let existing = self.cell.policies().iter().map(|policy| policy.key.clone());
                existing.chain(effects.into_iter().map(|(policy, _)| policy)).collect()
            });
            suspects.into_iter().map(|policy| Requeue { policy, consumer: None, cause }).collect()
        };
        mapped.into_iter().chain(conflicts).collect()
    }

    /// Moves the time, in either direction, across whatever deadlines lie between.
    pub fn advance(&mut self, now: Timestamp) -> Vec<Requeue> {
        let before = std::mem::replace(&mut self.now, now);
        let effects = mappers::time(&self.cell, before, now);
        let conflicts = self.recheck(&effects);
        requeues(effects, Cause::Deadline).chain(conflicts).collect()
    }

    /// Lets reports age up to this time, and no further.
    pub fn set_health_horizon(&mut self, horizon: Timestamp) -> Vec<Requeue> {
        let effects = mappers::horizon(&mut self.cell, horizon, self.now);
        let conflicts = self.recheck(&effects);
        requeues(effects, Cause::Deadline).chain(conflicts).collect()
    }

    /// Works out one policy's claims afresh. Returns the policies whose rivals were wrong.
    pub fn audit(&mut self, policy: &Key) -> Vec<Requeue> {
        self.recheck(&[(policy.clone(), Effect::Whole)])
    }

    /// Rechecks the claims that the effects touch, and requeues the policies whose rivals changed.
    fn recheck(&mut self, effects: &[(Key, Effect)]) -> Vec<Requeue> {
        let mut consumers = BTreeSet::new();
        for (key, effect) in effects {
            match effect {
                Effect::Consumer(consumer) => consumers.extend([consumer.clone()]),
                Effect::Producers | Effect::Whole => {
                    consumers.extend(self.conflicts.contested(key).cloned())
                }
            }
            if let (Effect::Whole, Some(policy)) = (effect, self.cell.policies().get(key)) {
                consumers.extend(self.cell.consumers(policy).map(|consumer| consumer.key.clone()));
            }
        }
        let changed = self.conflicts.recheck(&self.cell, &consumers, self.now);
        changed
            .into_iter()
            .map(|policy| Requeue { policy, consumer: None, cause: Cause::Conflict })
            .collect()
    }
}

fn requeues(effects: Vec<(Key, Effect)>, cause: Cause) -> impl Iterator<Item = Requeue> {
    effects.into_iter().map(move |(policy, effect)| match effect {
        Effect::Consumer(consumer) => Requeue { policy, consumer: Some(consumer), cause },
        Effect::Producers | Effect::Whole => Requeue { policy, consumer: None, cause },
    })
}
