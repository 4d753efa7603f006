//! Decides what to write to the API server, and when. The writes themselves happen in the
//! background, one at a time, so none of this can delay a route.
//!
//! Nothing is queued but the *subject*. What to write is worked out when its turn comes, from the
//! state at that moment, so changes coalesce and a write that another node made is not repeated.

mod acknowledgment;
mod agenda;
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

use crate::clock::{Shift, backoff};
use crate::controller::Controller;
use crate::health::Prober;
use crate::key::{Key, fingerprint};
use crate::server::{Counters, register};
use crate::watch::Failure;
use agenda::{Agenda, Priority};

/// Lets a burst of consumers cost one acknowledgment.
const COALESCE: SignedDuration = SignedDuration::from_millis(100);
/// The longest that a node waits for another to make a write that any of them could.
const STAGGER: Duration = Duration::from_millis(1500);
/// How long to wait for the watch to bring back our own write before looking again regardless.
const ECHO: SignedDuration = SignedDuration::from_secs(5);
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

/// The key is a report's for `Topic::Report`, and otherwise a policy's.
pub type Subject = (Topic, Key);

/// What the reviews read.
pub struct View<'a> {
    pub controller: &'a Controller,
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

#[derive(Default)]
struct Attempts {
    /// The end of the stagger for the contended write now needed.
    turn: Option<Timestamp>,
    /// No review until this time, or until the watch shows this resource version.
    hold: Option<(Timestamp, u64)>,
    failures: u32,
    /// What was last written, and how often in a row someone has made that necessary again.
    last: Option<(u64, u32)>,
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

    pub fn set_stored(&mut self, policy: &Key, stored: Option<StoredStatus>, now: Timestamp) {
        match stored {
            Some(stored) => self.stored.insert(policy.clone(), stored),
            None => self.stored.remove(policy),
        };
        self.touch_policy(policy, now);
    }

    pub fn touch_policy(&mut self, policy: &Key, now: Timestamp) {
        for topic in [Topic::Condition, Topic::Acknowledgment] {
            self.agenda.add((topic, policy.clone()), now.plus(COALESCE), Priority::Change);
        }
    }

    /// Reports move traffic, so they go ahead of every other change.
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
            Topic::Report => {
                view.controller.cell().reports().get(key).map(|report| &report.resource_version)
            }
            _ => stored.map(|stored| &stored.resource_version),
        };
        let version = version.map(|version| version.parse().unwrap_or(0));
        let mut attempts = self.attempts.remove(subject).unwrap_or_default();
        let is_held =
            |&(until, echo): &(Timestamp, u64)| view.now < until && version.unwrap_or(0) < echo;
        let need = match (attempts.hold.filter(is_held), topic, stored) {
            (Some((until, _)), ..) => Need::Review(until),
            (None, Topic::Report, _) => report::review(key, view),
            (None, Topic::Condition, Some(stored)) => condition::review(key, stored, view),
            (None, Topic::Acknowledgment, Some(stored)) => {
                acknowledgment::review(key, stored, self.ack_ttl, view)
            }
            (None, _, None) => Need::Nothing,
        };

        let is_forgotten = version.is_none() && matches!(need, Need::Nothing);
        let turn = attempts.turn.take();
        let write = match need {
            Need::Nothing => None,
            Need::Review(time) => {
                self.agenda.add(subject.clone(), time, Priority::Renewal);
                None
            }
            Need::Own(write) => Some(write),
            Need::Contended(write) => {
                let turn = turn.unwrap_or_else(|| view.now.plus(attempts.stagger(&write)));
                if view.now < turn {
                    attempts.turn = Some(turn);
                    self.agenda.add(subject.clone(), turn, Priority::Change);
                }
                (view.now >= turn).then_some(write)
            }
        };
        if !is_forgotten {
            self.attempts.insert(subject.clone(), attempts);
        }
        write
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
        let (label, hold) = match result {
            Ok(version) => {
                attempts.failures = 0;
                attempts.last = write
                    .content
                    .map(|content| (content, attempts.repeats(write).saturating_add(1)));
                ("success", (now.plus(ECHO), *version))
            }
            Err(failure) => {
                attempts.failures += 1;
                // A failed precondition only means that someone else was quicker.
                let lost_race = matches!(
                    failure,
                    Failure::Refused { code: 409 | 422, .. } | Failure::NotServed
                );
                if lost_race && attempts.failures < 5 {
                    debug!(topic, %object, "a status write met a newer object");
                } else {
                    warn!(topic, %object, cause = ?failure.to_string(), "cannot write status; retrying");
                }
                let pause =
                    backoff(attempts.failures, Duration::from_millis(100), Duration::from_secs(15));
                (if lost_race { "conflict" } else { "error" }, (now.plus(signed(pause)), u64::MAX))
            }
        };
        attempts.hold = Some(hold);
        self.writes.get_or_create(&[("kind", topic), ("result", label)]).inc();
        self.agenda.add(subject, hold.0, Priority::Change);
    }
}

impl Attempts {
    fn repeats(&self, write: &Write) -> u32 {
        self.last
            .filter(|&(content, _)| Some(content) == write.content)
            .map_or(0, |(_, repeats)| repeats)
    }

    /// Waits are drawn so that they thin out exponentially toward zero. However many nodes there
    /// are, up to about a thousand, the first then writes well before the second would.
    ///
    /// Having to write the same thing again means that some node disagrees, and that doubles the wait.
    fn stagger(&self, write: &Write) -> SignedDuration {
        let fraction = (1.0 + fastrand::f64().log(1000.0)).max(0.0);
        let dispute = match self.repeats(write) {
            0 => Duration::ZERO,
            repeats => backoff(repeats, Duration::from_secs(2), Duration::from_secs(300)),
        };
        signed(STAGGER.mul_f64(fraction) + dispute)
    }
}

fn signed(duration: Duration) -> SignedDuration {
    duration.try_into().unwrap_or(SignedDuration::MAX)
}

/// A number from 0 to 1 that differs between nodes but not between reviews.
fn jitter(node: &str, key: &Key) -> f64 {
    fingerprint((node, key)) as f64 / u64::MAX as f64
}
