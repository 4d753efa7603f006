//! Decides what to write to the API server, and when. The writes themselves happen in the
//! background, one at a time, so none of this can delay a route.
//!
//! Nothing is queued but the *subject*. What to write is worked out when its turn comes, from the
//! state at that moment, so changes coalesce and a write that another node made is not repeated.

mod acknowledgment;
mod agenda;
mod attempts;
mod condition;
mod report;
mod stored;
mod write;

use std::collections::HashMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;
use tracing::{debug, warn};

pub use stored::StoredStatus;
pub use write::Write;

use crate::cell::Cell;
use crate::clock::{Shift, signed};
use crate::controller::Findings;
use crate::health::Prober;
use crate::key::{Key, fingerprint};
use crate::server::{Counters, register};
use crate::source::Kind;
use crate::watch::Failure;
use agenda::{Agenda, Priority};
use attempts::Attempts;

/// Lets a burst of consumers cost one acknowledgment.
const COALESCE: SignedDuration = SignedDuration::from_millis(100);

/// Reviews in one turn, so that thousands which need no write do not hold up the agent's thread.
const REVIEWS_PER_TURN: usize = 64;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::EnumIter, strum::IntoStaticStr,
)]
#[strum(serialize_all = "lowercase")]
pub enum Topic {
    Condition,
    Acknowledgment,
    Report,
}

/// The key is a report's for `Topic::Report`, and otherwise a policy's or a route's.
pub type Subject = (Topic, Key);

/// What the reviews read.
pub struct View<'a> {
    pub node: &'a str,
    pub cell: &'a Cell,
    pub findings: Findings<'a>,
    pub health: &'a Prober,
    /// No watch is known to be behind.
    pub is_current: bool,
    pub now: Timestamp,
}

/// What a review finds.
enum Need {
    Nothing,
    /// Nothing before this time.
    Review(Timestamp),
    /// Only this node would make this write.
    Own(Write),
    /// Any node might, so each waits a while and looks again.
    Contended(Write),
}

pub struct Outbox {
    ack_ttl: SignedDuration,
    stored: HashMap<Key, StoredStatus>,
    agenda: Agenda,
    attempts: HashMap<Subject, Attempts>,
    writes: Counters<2>,
}

impl Outbox {
    pub fn new(ack_ttl: Duration, registry: &mut Registry) -> Self {
        let writes: Counters<2> =
            register(registry, "serviceroute_status_writes", "Writes to the API server");
        for topic in Topic::iter() {
            for result in ["success", "conflict", "error"] {
                writes.get_or_create(&[("kind", topic.into()), ("result", result)]).inc_by(0);
            }
        }
        Self {
            ack_ttl: signed(ack_ttl),
            stored: HashMap::new(),
            agenda: Agenda::default(),
            attempts: HashMap::new(),
            writes,
        }
    }

    pub fn set_stored(&mut self, key: &Key, stored: Option<StoredStatus>, now: Timestamp) {
        match stored {
            Some(stored) => self.stored.insert(key.clone(), stored),
            None => self.stored.remove(key),
        };
        self.touch(key, false, now);
    }

    /// Has a policy's or a route's status looked at.
    pub fn touch(&mut self, key: &Key, is_urgent: bool, now: Timestamp) {
        let acknowledgment = (Kind::granting(key) == Kind::POLICY).then_some(Topic::Acknowledgment);
        for topic in [Topic::Condition].into_iter().chain(acknowledgment) {
            let subject = (topic, key.clone());
            if is_urgent {
                self.attempts.entry(subject.clone()).or_default().is_urgent = true;
            }
            self.schedule(subject, now.plus(COALESCE));
        }
    }

    fn schedule(&mut self, subject: Subject, time: Timestamp) {
        let is_urgent = self.attempts.get(&subject).is_some_and(|it| it.is_urgent);
        self.agenda.add(subject, time, if is_urgent { Priority::Urgent } else { Priority::Change });
    }

    /// Reports move traffic, so they go ahead of any backlog.
    pub fn touch_report(&mut self, report: Key) {
        self.agenda.add((Topic::Report, report), Timestamp::UNIX_EPOCH, Priority::Change);
    }

    /// The next write to make, or else when to ask again.
    pub fn next(&mut self, view: &View<'_>) -> Result<(Subject, Write), Option<Timestamp>> {
        for _ in 0..REVIEWS_PER_TURN {
            let Some(subject) = self.agenda.pop_due(view.now) else { break };
            if let Some(write) = self.review(&subject, view) {
                return Ok((subject, write));
            }
        }
        Err(self.agenda.soonest())
    }

    fn review(&mut self, subject: &Subject, view: &View<'_>) -> Option<Write> {
        let (topic, key) = subject;
        let stored = self.stored.get(key);
        let version = match topic {
            Topic::Report => view.cell.reports().get(key).map(|report| &report.resource_version),
            _ => stored.map(|stored| &stored.resource_version),
        };
        let version = version.map(|version| version.parse().unwrap_or(0));
        let attempts = self.attempts.entry(subject.clone()).or_default();
        if let Some(until) = attempts.held_until(version.unwrap_or(0), view.now) {
            self.schedule(subject.clone(), until);
            return None;
        }
        let need = match (topic, stored) {
            (Topic::Report, _) => report::review(key, view),
            (Topic::Condition, Some(stored)) => condition::review(key, stored, view),
            (Topic::Acknowledgment, Some(stored)) => {
                acknowledgment::review(key, stored, self.ack_ttl, view)
            }
            (_, None) => Need::Nothing,
        };
        let turn = attempts.turn.take();
        attempts.is_urgent &= matches!(need, Need::Own(_) | Need::Contended(_));
        match need {
            Need::Nothing if version.is_none() => drop(self.attempts.remove(subject)),
            Need::Nothing => {}
            Need::Review(time) => self.agenda.add(subject.clone(), time, Priority::Renewal),
            Need::Own(write) => return Some(write),
            Need::Contended(write) => {
                let turn = turn.unwrap_or_else(|| view.now.plus(attempts.stagger(&write)));
                if view.now >= turn {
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

/// A number from 0 to 1 that differs between nodes but not between reviews.
fn jitter(node: &str, key: &Key) -> f64 {
    fingerprint((node, key)) as f64 / u64::MAX as f64
}
