//! Turns each event into the policies that it affects. Pure: time is an argument.
//!
//! A mapper applies the event and compares what policies read before and after it. Under `exact`:
//!
//! | Event | Requeues |
//! | --- | --- |
//! | VPCAttachment | where it is or was a consumer, that policy for that consumer only; where a producer, the endpoint's policies |
//! | ServiceEndpoint | its policies, unless only `healthCheck` changed |
//! | VPC | the policies that pin it |
//! | Producer report | the endpoint's policies, if a producer's health changed |
//! | Policy, or its rivals | that policy, unless only its status or metadata changed |
//! | BGPRouter, BGPVRFInstance | the policies with a remote path that has an end whose SID changed |
//! | A deadline | the policies that it changes |
//!
//! A conflict on any node removes a policy from every node, so the whole cell's are tracked. An event's
//! recheck starts in its own step, and what does not fit joins a backlog. While there is one, a consumer
//! is rechecked just before its routes are written, and a policy whose check waits gets no new verdict.

mod conflicts;
mod conservative;
mod mappers;
mod suspects;

#[cfg(test)]
mod tests;

use jiff::Timestamp;

use crate::model::Key;
use crate::model::step::Step;
use crate::sources::attachments::plan::{Service, Verdict};
use crate::sources::attachments::store::{Policy, Store, Update};
use conflicts::Conflicts;
use mappers::Effect;
pub use mappers::behind_bgp_object;
use suspects::Breadth;
pub use suspects::Suspects;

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
}

#[derive(Clone, Debug, PartialEq)]
pub struct Requeue {
    pub policy: Key,
    /// The one consumer to look at again, or `None` for everything.
    pub consumer: Option<Key>,
    pub cause: Cause,
}

/// A store, its conflicts and the time that they were judged at.
pub struct Tracker {
    store: Store,
    conflicts: Conflicts,
    /// The claims that the latest events may have changed.
    fresh: Suspects,
    /// What did not fit in its event's step: the part that is under way, and all that came since.
    backlog: [Suspects; 2],
    mode: Mode,
    now: Timestamp,
}

impl Tracker {
    pub fn new(store: Store, mode: Mode) -> Self {
        let (conflicts, fresh, backlog) = Default::default();
        Self { store, conflicts, fresh, backlog, mode, now: Timestamp::UNIX_EPOCH }
    }

    /// Fills the store before `begin`, without working out any consequence.
    pub fn load(&mut self, update: Update) {
        self.store.apply(update);
    }

    /// Works out every claim.
    pub fn begin(&mut self, now: Timestamp) {
        self.now = now;
        for consumer in self.store.attachments().all_ready() {
            self.conflicts.recheck(&self.store, &consumer.key, now);
        }
        self.conflicts.take_changed();
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.store.boundaries_after(self.now).next().map(|(time, _)| time)
    }

    pub fn is_in_conflict(&self, policy: &Key) -> bool {
        self.conflicts.is_in_conflict(policy)
    }

    /// Whether any claims are still to be checked after their event's step.
    pub fn is_behind(&self) -> bool {
        !self.backlog.iter().all(Suspects::is_done)
    }

    /// Whether this policy's are.
    pub fn is_undecided(&self, policy: &Key) -> bool {
        self.backlog.iter().any(|suspects| suspects.has(policy))
    }

    pub fn decide<'a>(&'a self, policy: &'a Policy) -> (Verdict, Option<Service<'a>>) {
        Verdict::decide(&self.store, policy, self.conflicts.rivals(&policy.key), self.now)
    }

    /// Applies an event. Like the two below, it leaves the conflicts to `check_fresh`.
    pub fn apply(&mut self, update: Update) -> Vec<Requeue> {
        let related =
            (self.mode == Mode::Conservative).then(|| conservative::related(&self.store, &update));
        // The exact effects are worked out in every mode, since the conflict tracker follows them.
        let (cause, effects) = mappers::apply(&mut self.store, update, self.now);
        self.suspect(&effects);

        // A write to status requeues nothing in any mode, or agents would wake each other forever.
        let is_status_write = cause == Cause::Policy && effects.is_empty();
        if self.mode == Mode::Exact || is_status_write {
            requeues(effects, cause).collect()
        } else {
            let suspects = related.flatten().unwrap_or_else(|| {
                // A policy that was just deleted is only among the effects.
                let existing = self.store.policies().iter().map(|policy| policy.key.clone());
                existing.chain(effects.into_iter().map(|(policy, _)| policy)).collect()
            });
            suspects.into_iter().map(|policy| Requeue { policy, consumer: None, cause }).collect()
        }
    }

    /// Moves the time, in either direction, across whatever deadlines lie between.
    pub fn advance(&mut self, now: Timestamp) -> Vec<Requeue> {
        let before = std::mem::replace(&mut self.now, now);
        let effects = mappers::time(&self.store, before, now);
        self.suspect(&effects);
        requeues(effects, Cause::Deadline).collect()
    }

    /// Lets reports age up to this time, and no further.
    pub fn set_health_horizon(&mut self, horizon: Timestamp) -> Vec<Requeue> {
        let effects = mappers::horizon(&mut self.store, horizon, self.now);
        self.suspect(&effects);
        requeues(effects, Cause::Deadline).collect()
    }

    fn suspect(&mut self, effects: &[(Key, Effect)]) {
        for (policy, effect) in effects {
            match effect {
                Effect::Consumer(consumer) => self.fresh.add_consumer(consumer.clone()),
                Effect::Whole => self.fresh.add_policy(policy.clone(), Breadth::All),
                Effect::Producers if self.conflicts.is_contender(policy) => {
                    self.fresh.add_policy(policy.clone(), Breadth::Contested);
                }
                Effect::Producers => {}
            }
        }
    }
}

/// Checks of claims. Each returns the policies whose rivals it changed.
impl Tracker {
    /// Those that the latest events touched. What does not fit in the step joins the backlog.
    pub fn check_fresh(&mut self, step: &mut Step) -> Vec<Requeue> {
        let mut fresh = std::mem::take(&mut self.fresh);
        fresh.check(&self.store, &mut self.conflicts, self.now, step);
        if !fresh.is_done() {
            self.backlog[1].absorb(fresh);
        }
        self.take_changed()
    }

    /// Also returns the policies that have been waiting for what it finished.
    pub fn check_backlog(&mut self, step: &mut Step) -> (Vec<Requeue>, Vec<Key>) {
        let [current, next] = &mut self.backlog;
        if current.is_done() {
            std::mem::swap(current, next);
        }
        current.check(&self.store, &mut self.conflicts, self.now, step);
        let decided = if current.is_done() { std::mem::take(current) } else { Suspects::default() };
        (self.take_changed(), decided.into_policies().collect())
    }

    /// One consumer's, ahead of the backlog.
    pub fn check_consumer(&mut self, consumer: &Key) -> Vec<Requeue> {
        self.conflicts.recheck(&self.store, consumer, self.now);
        self.take_changed()
    }

    /// Those that no event has put in doubt. With a backlog, a difference would mean nothing.
    pub fn audit(&mut self, claims: &mut Suspects, step: &mut Step) -> Vec<Requeue> {
        match self.is_behind() {
            true => *claims = Suspects::default(),
            false => claims.check(&self.store, &mut self.conflicts, self.now, step),
        }
        self.take_changed()
    }

    fn take_changed(&mut self) -> Vec<Requeue> {
        let changed = self.conflicts.take_changed().into_iter();
        changed.map(|policy| Requeue { policy, consumer: None, cause: Cause::Conflict }).collect()
    }
}

fn requeues(effects: Vec<(Key, Effect)>, cause: Cause) -> impl Iterator<Item = Requeue> {
    effects.into_iter().map(move |(policy, effect)| match effect {
        Effect::Consumer(consumer) => Requeue { policy, consumer: Some(consumer), cause },
        Effect::Producers | Effect::Whole => Requeue { policy, consumer: None, cause },
    })
}
