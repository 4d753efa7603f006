//! Time arithmetic that cannot overflow, since objects can hold any time.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use jiff::{SignedDuration, Timestamp};

/// How far apart two nodes' clocks may be.
pub const MAX_SKEW: SignedDuration = SignedDuration::from_secs(5);

/// The longest duration that a setting may have, which keeps every sum of times in range.
pub const YEAR: Duration = Duration::from_hours(366 * 24);

pub trait Shift {
    fn plus(self, duration: SignedDuration) -> Timestamp;
    fn minus(self, duration: SignedDuration) -> Timestamp;
    /// Rounded down to the second, as Kubernetes stores times.
    fn whole_seconds(self) -> Timestamp;
    /// How long until this time; zero once it has passed.
    fn remaining(self, now: Timestamp) -> Duration;
}

impl Shift for Timestamp {
    fn plus(self, duration: SignedDuration) -> Timestamp {
        self.checked_add(duration).unwrap_or(Timestamp::MAX)
    }

    fn minus(self, duration: SignedDuration) -> Timestamp {
        self.checked_sub(duration).unwrap_or(Timestamp::MIN)
    }

    fn whole_seconds(self) -> Timestamp {
        Timestamp::from_second(self.as_second()).unwrap_or(self)
    }

    fn remaining(self, now: Timestamp) -> Duration {
        self.duration_since(now).try_into().unwrap_or_default()
    }
}

/// If nodes' clocks could disagree on whether one of these times has come, when they no longer can.
pub fn disputable_until(
    boundaries: impl IntoIterator<Item = Timestamp>,
    now: Timestamp,
) -> Option<Timestamp> {
    let near = boundaries.into_iter().filter(|time| time.minus(MAX_SKEW) <= now);
    near.map(|time| time.plus(MAX_SKEW)).filter(|end| *end > now).max()
}

pub fn signed(duration: Duration) -> SignedDuration {
    duration.try_into().unwrap_or(SignedDuration::MAX)
}

/// The wait after so many failures in a row: it doubles from `first` up to `longest`, less up to a
/// quarter so that nodes which failed together do not retry together.
pub fn backoff(failures: u32, first: Duration, longest: Duration) -> Duration {
    let waits =
        ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).without_max_times();
    let wait = waits.build().nth(failures.clamp(1, 64) as usize - 1).unwrap_or(longest);
    wait.mul_f64(1.0 - fastrand::f64() / 4.0)
}
