//! One probe's state, which changes only after enough results in a row.

use jiff::Timestamp;

use super::Probe;
use crate::api::ProbeState;
use crate::sources::attachments::store::ReportEntry;

#[derive(Debug)]
pub enum ProbeError {
    /// The producer did not accept the connection.
    Failed(String),
    /// This node could not ask, which says nothing about the producer.
    Unavailable(String),
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum Reason {
    Pending,
    ProbeSucceeded,
    ProbeFailed,
    ProbeUnavailable,
}

#[derive(Clone, Debug)]
pub struct Decision {
    pub state: ProbeState,
    pub reason: Reason,
    pub message: Option<String>,
    pub since: Timestamp,
    successes: i32,
    failures: i32,
}

impl Decision {
    pub(super) fn new(probe: &Probe, reported: Option<&ReportEntry>, now: Timestamp) -> Self {
        let mut decision = Self {
            state: ProbeState::Unknown,
            reason: Reason::Pending,
            message: None,
            since: now,
            successes: 0,
            failures: 0,
        };
        match reported.filter(|entry| entry.port == probe.port && entry.expiry() > Some(now)) {
            _ if probe.destination.is_none() => decision.set(
                Reason::ProbeUnavailable,
                Some("the producer has no interface or no address".into()),
                now,
            ),
            Some(entry) if entry.state == ProbeState::Healthy => {
                decision.set(Reason::ProbeSucceeded, None, entry.since)
            }
            Some(entry) if entry.state == ProbeState::Unhealthy => {
                decision.set(Reason::ProbeFailed, None, entry.since)
            }
            _ => false,
        };
        decision
    }

    /// Returns whether the report must change.
    pub(super) fn record(
        &mut self,
        probe: &Probe,
        result: Result<(), ProbeError>,
        now: Timestamp,
    ) -> bool {
        (self.successes, self.failures) = match result {
            Ok(()) => (self.successes.saturating_add(1), 0),
            Err(ProbeError::Failed(_)) => (0, self.failures.saturating_add(1)),
            Err(ProbeError::Unavailable(_)) => (0, 0),
        };
        match result {
            Err(ProbeError::Unavailable(cause)) => {
                self.set(Reason::ProbeUnavailable, Some(cause), now)
            }
            Err(ProbeError::Failed(cause)) if self.failures >= probe.unhealthy_threshold => {
                self.set(Reason::ProbeFailed, Some(cause), now)
            }
            Ok(()) if self.successes >= probe.healthy_threshold => {
                self.set(Reason::ProbeSucceeded, None, now)
            }
            _ => self.reason == Reason::ProbeUnavailable && self.set(Reason::Pending, None, now),
        }
    }

    fn set(&mut self, reason: Reason, message: Option<String>, now: Timestamp) -> bool {
        let state = match reason {
            Reason::ProbeSucceeded => ProbeState::Healthy,
            Reason::ProbeFailed => ProbeState::Unhealthy,
            Reason::Pending | Reason::ProbeUnavailable => ProbeState::Unknown,
        };
        if std::mem::replace(&mut self.state, state) != state {
            self.since = now;
        }
        self.message = message;
        std::mem::replace(&mut self.reason, reason) != reason
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::dataplane::Device;

    /// The reason after each result: `+` succeeds, `-` fails and `?` is unavailable.
    fn reasons(results: &str) -> Vec<Reason> {
        let probe = Probe {
            producer: "dns/resolver".parse().unwrap(),
            uid: "uid".into(),
            port: serde_json::from_str("53").unwrap(),
            interval: Duration::ZERO,
            timeout: Duration::ZERO,
            unhealthy_threshold: 2,
            healthy_threshold: 3,
            destination: Some((Device { index: 1, id: 1 }, "fd00::1".parse().unwrap())),
        };
        let mut decision = Decision::new(&probe, None, Timestamp::UNIX_EPOCH);
        let record = |symbol| {
            let result = match symbol {
                '+' => Ok(()),
                '-' => Err(ProbeError::Failed("refused".into())),
                _ => Err(ProbeError::Unavailable("no route".into())),
            };
            decision.record(&probe, result, Timestamp::UNIX_EPOCH);
            decision.reason
        };
        results.chars().map(record).collect()
    }

    #[test]
    fn only_consecutive_results_decide() {
        use Reason::*;
        assert_eq!(
            reasons("++-+++"),
            [Pending, Pending, Pending, Pending, Pending, ProbeSucceeded]
        );
        assert_eq!(
            reasons("+++-+--")[3..],
            [ProbeSucceeded, ProbeSucceeded, ProbeSucceeded, ProbeFailed]
        );
        assert_eq!(reasons("--?-"), [Pending, ProbeFailed, ProbeUnavailable, Pending]);
    }
}
