//! Decides what to write to the API server, and when. The writes themselves happen in the
//! background, one at a time, so none of this can delay a route.
//!
//! Nothing is queued but the *subject*. What to write is worked out when its turn comes, from the
//! state at that moment, so changes coalesce and a write that another node made is not repeated.

mod agenda;
mod attempts;
pub mod condition;
mod notice;
mod stored;
pub mod write;

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use prometheus_client::registry::Registry;
use tracing::{debug, warn};

pub use notice::Notice;
pub use stored::StoredStatus;
pub use write::Write;

use crate::api::Kind;
use crate::k8s::watch::Failure;
use crate::metrics::{Counters, register};
use crate::model::Key;
use crate::model::clock::Shift;

use agenda::{Agenda, Priority};
use attempts::Attempts;

/// Lets a burst of consumers cost one acknowledgment.
const COALESCE: SignedDuration = SignedDuration::from_millis(100);

/// Reviews in one turn, so that thousands which need no write do not hold up the agent's thread.
const REVIEWS_PER_TURN: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Topic {
    Condition(Kind),
    Acknowledgment,
    Report,
}

impl Topic {
    /// The kind of object that it is written to.
    fn kind(self) -> Kind {
        match self {
            Self::Condition(kind) => kind,
            Self::Acknowledgment => Kind::POLICY,
            Self::Report => Kind::REPORT,
        }
    }
}

pub type Subject = (Topic, Key);

/// Works out what a subject needs, from the state at that moment.
pub trait Reviewer {
    /// For an object whose status is not kept here: its resource version, if it exists.
    fn version(&self, subject: &Subject) -> Option<&str>;

    fn review(&self, subject: &Subject, stored: Option<&StoredStatus>) -> Need;
}

/// What every review reads.
#[derive(Clone, Copy)]
pub struct Moment<'a> {
    pub node: &'a str,
    /// No watch is known to be behind.
    pub is_current: bool,
    pub now: Timestamp,
}

/// What a review finds.
pub enum Need {
    Nothing,
    /// Nothing before this time.
    Review(Timestamp),
    /// Only this node would make this write.
    Own(Write),
    /// Any node might, so each waits a while and looks again.
    Contended(Write),
}

pub struct Outbox {
    stored: HashMap<(Kind, Key), Box<StoredStatus>>,
    agenda: Agenda,
    attempts: HashMap<Subject, Attempts>,
    writes: Counters<2>,
}

impl Outbox {
    pub fn new(registry: &mut Registry) -> Self {
        let writes: Counters<2> =
            register(registry, "serviceroute_status_writes", "Writes to the API server");
        for topic in [Topic::Condition(Kind::POLICY), Topic::Acknowledgment, Topic::Report] {
            for result in ["success", "conflict", "error"] {
                writes.get_or_create(&[("kind", topic.into()), ("result", result)]).inc_by(0);
            }
        }
        Self { stored: HashMap::new(), agenda: Agenda::default(), attempts: HashMap::new(), writes }
    }

    pub fn set_stored(
        &mut self,
        kind: Kind,
        key: &Key,
        stored: Option<Box<StoredStatus>>,
        now: Timestamp,
    ) {
        match stored {
            Some(stored) => self.stored.insert((kind, key.clone()), stored),
            None => self.stored.remove(&(kind, key.clone())),
        };
        self.touch(kind, key, false, now);
    }

    /// Has a policy's or a route's status looked at.
    pub fn touch(&mut self, kind: Kind, key: &Key, is_urgent: bool, now: Timestamp) {
        let acknowledgment = (kind == Kind::POLICY).then_some(Topic::Acknowledgment);
        for topic in [Topic::Condition(kind)].into_iter().chain(acknowledgment) {
            let subject = (topic, key.clone());
            if is_urgent {
                self.attempts.entry(subject.clone()).or_default().is_urgent = true;
            }
            self.schedule(subject, now.plus(COALESCE));
        }
    }

    fn schedule(&mut self, subject: Subject, time: Timestamp) {
        let is_urgent = self.attempts.get(&subject).is_some_and(|attempts| attempts.is_urgent);
        self.agenda.add(subject, time, if is_urgent { Priority::Urgent } else { Priority::Change });
    }

    /// Reports move traffic, so they go ahead of any backlog.
    pub fn touch_report(&mut self, report: Key) {
        self.agenda.add((Topic::Report, report), Timestamp::UNIX_EPOCH, Priority::Change);
    }

    /// The next write to make, or else when to ask again.
    pub fn next(
        &mut self,
        reviewer: &impl Reviewer,
        now: Timestamp,
    ) -> Result<(Subject, Write), Option<Timestamp>> {
        for _ in 0..REVIEWS_PER_TURN {
            let Some(subject) = self.agenda.pop_due(now) else { break };
            if let Some(write) = self.review(&subject, reviewer, now) {
                return Ok((subject, write));
            }
        }
        Err(self.agenda.soonest())
    }

    fn review(
        &mut self,
        subject: &Subject,
        reviewer: &impl Reviewer,
        now: Timestamp,
    ) -> Option<Write> {
        let (topic, key) = subject;
        let stored = self.stored.get(&(topic.kind(), key.clone())).map(Box::as_ref);
        let version = stored.map(|stored| &*stored.resource_version).or(reviewer.version(subject));
        let version = version.map(|version| version.parse().unwrap_or(0));
        let attempts = self.attempts.entry(subject.clone()).or_default();
        if let Some(until) = attempts.held_until(version.unwrap_or(0), now) {
            self.schedule(subject.clone(), until);
            return None;
        }
        let need = reviewer.review(subject, stored);
        let turn = attempts.turn.take();
        attempts.is_urgent &= matches!(need, Need::Own(_) | Need::Contended(_));
        match need {
            Need::Nothing if version.is_none() => drop(self.attempts.remove(subject)),
            Need::Nothing => {}
            Need::Review(time) => self.agenda.add(subject.clone(), time, Priority::Renewal),
            Need::Own(write) => return Some(write),
            Need::Contended(write) => {
                let turn = turn.unwrap_or_else(|| now.plus(attempts.stagger(&write)));
                if now >= turn {
                    return Some(write);
                }
                attempts.turn = Some(turn);
                self.schedule(subject.clone(), turn);
            }
        }
        None
    }

    /// Takes note of how a write went. `Ok` holds the object's new resource version.
    pub fn finish(
        &mut self,
        subject: Subject,
        write: &Write,
        result: &Result<u64, Failure>,
        now: Timestamp,
    ) {
        let attempts = self.attempts.entry(subject.clone()).or_default();
        let (topic, object) = (<&str>::from(subject.0), &subject.1);
        let (label, next) = match result {
            Ok(version) => ("success", attempts.succeed(write, *version, now)),
            Err(failure) => {
                // A failed precondition only means that someone else was quicker.
                let lost_race = matches!(
                    failure,
                    Failure::Refused { code: 409 | 422, .. } | Failure::NotServed
                );
                if lost_race && attempts.failures < 4 {
                    debug!(topic, %object, "a status write met a newer object");
                } else {
                    warn!(topic, %object, cause = ?failure.to_string(), "cannot write status; retrying");
                }
                (if lost_race { "conflict" } else { "error" }, attempts.fail(now))
            }
        };
        self.writes.get_or_create(&[("kind", topic), ("result", label)]).inc();
        self.schedule(subject, next);
    }
}
