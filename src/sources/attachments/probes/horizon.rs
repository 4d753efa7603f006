//! Reports expire when their nodes stop renewing them, but not when it is the API server that stops.

use jiff::{SignedDuration, Timestamp};

use crate::model::clock::Shift;

/// A report that is renewed on time outlives the last news of it by more than this.
const BLIND: SignedDuration = SignedDuration::from_secs(40);
/// How long the other nodes get to renew theirs after a silence.
const RECOVERY: SignedDuration = SignedDuration::from_secs(30);

/// The time up to which reports may age.
#[derive(Default)]
pub struct Horizon {
    last_contact: Option<Timestamp>,
    /// The horizon at the last silence, and when it may move on.
    held: Option<(Timestamp, Timestamp)>,
}

impl Horizon {
    pub fn note_contact(&mut self, now: Timestamp) {
        if self.last_contact.is_some_and(|last| last.plus(BLIND) < now) {
            self.held = self.at(now).map(|horizon| (horizon, now.plus(RECOVERY)));
        }
        self.last_contact = Some(now);
    }

    pub fn at(&self, now: Timestamp) -> Option<Timestamp> {
        match self.held {
            Some((horizon, until)) if now < until => Some(horizon),
            _ => self.last_contact.map(|last| last.plus(BLIND)),
        }
    }
}

#[cfg(test)]
#[test]
fn it_stands_still_through_an_outage_and_for_a_while_after() {
    let at = |seconds| Timestamp::from_second(seconds).unwrap();
    let mut horizon = Horizon::default();
    horizon.note_contact(at(0));
    assert_eq!(horizon.at(at(300)), Some(at(40)));
    horizon.note_contact(at(300));
    horizon.note_contact(at(310));
    assert_eq!([329, 330].map(|now| horizon.at(at(now))), [40, 350].map(|second| Some(at(second))));
}
