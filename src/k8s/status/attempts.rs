//! How the writes for one subject have gone, and so when the next may be made.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::Write;
use crate::model::clock::{Shift, backoff, signed};

/// The longest that a node waits for another to make a write that any of them could.
const STAGGER: Duration = Duration::from_millis(1500);
/// How long to wait for the watch to bring back our own write before looking again regardless.
const ECHO: SignedDuration = SignedDuration::from_secs(5);

#[derive(Default)]
pub struct Attempts {
    /// Someone's edit waits for this write, which therefore goes ahead of any backlog.
    pub is_urgent: bool,
    /// The end of the stagger for the contended write now needed.
    pub turn: Option<Timestamp>,
    /// No review until this time, or until the watch shows this resource version.
    hold: Option<(Timestamp, u64)>,
    pub failures: u32,
    /// What was last written, and how often in a row someone has made that necessary again.
    last: Option<(u64, u32)>,
}

impl Attempts {
    pub fn held_until(&self, version: u64, now: Timestamp) -> Option<Timestamp> {
        self.hold.filter(|&(until, echo)| now < until && version < echo).map(|(until, _)| until)
    }

    /// Returns when to look again.
    pub fn succeed(&mut self, write: &Write, version: u64, now: Timestamp) -> Timestamp {
        self.failures = 0;
        self.last = write.content.map(|content| (content, self.repeats(write).saturating_add(1)));
        self.hold.insert((now.plus(ECHO), version)).0
    }

    /// Returns when to look again.
    pub fn fail(&mut self, now: Timestamp) -> Timestamp {
        self.failures += 1;
        let pause = backoff(self.failures, Duration::from_millis(100), Duration::from_secs(15));
        self.hold.insert((now.plus(signed(pause)), u64::MAX)).0
    }

    fn repeats(&self, write: &Write) -> u32 {
        self.last
            .filter(|&(content, _)| Some(content) == write.content)
            .map_or(0, |(_, repeats)| repeats)
    }

    /// Waits are drawn so that they thin out exponentially toward zero. However many nodes there
    /// are, up to about a thousand, the first then writes well before the second would.
    ///
    /// Having to write the same thing again means that some node disagrees, and that doubles the wait.
    pub fn stagger(&self, write: &Write) -> SignedDuration {
        let fraction = (1.0 + fastrand::f64().log(1000.0)).max(0.0);
        let dispute = match self.repeats(write) {
            0 => Duration::ZERO,
            repeats => backoff(repeats, Duration::from_secs(2), Duration::from_secs(300)),
        };
        signed(STAGGER.mul_f64(fraction) + dispute)
    }
}
