//! The `Accepted` condition and its Event. Every node reaches the same verdict, and one writes it.

use jiff::{SignedDuration, Timestamp};

use super::stored::ACCEPTED;
use super::write::{add, replace};
use super::{Moment, Need, Notice, StoredStatus, Write};
use crate::api::{Condition, Time, Truth};
use crate::model::clock::Shift;
use crate::model::key::fingerprint;
use crate::model::{Judgement, Key};

/// `disputable_until` is when the nodes' clocks can no longer disagree on the verdict, if they now can.
pub fn review(
    key: &Key,
    stored: &StoredStatus,
    judgement: Option<Judgement<'_>>,
    disputable_until: Option<Timestamp>,
    moment: Moment<'_>,
) -> Need {
    // Otherwise a reconcile is on its way, and will ask for another remoment.
    let Some(verdict) = judgement.filter(|judgement| stored.is_of(judgement)) else {
        return Need::Nothing;
    };
    let status = if verdict.is_accepted { Truth::True } else { Truth::False };
    let old = stored.accepted.as_ref().map(|(_, condition)| condition);
    let since = old.filter(|old| old.status == status).map(|old| old.last_transition_time);
    let new = Condition {
        type_: ACCEPTED.into(),
        status,
        reason: verdict.reason.to_string(),
        message: verdict.message.into(),
        last_transition_time: since.unwrap_or(Time(moment.now.whole_seconds())),
        observed_generation: Some(stored.generation),
    };
    let has_service =
        stored.service.as_ref().map(|(name, ready)| (&**name, *ready)) == verdict.service;
    if old == Some(&new) && stored.observed_generation == Some(stored.generation) && has_service {
        return Need::Nothing;
    }
    if !moment.is_current {
        return Need::Review(moment.now.plus(SignedDuration::from_secs(2)));
    }
    if let Some(end) = disputable_until {
        return Need::Review(end);
    }

    let mut operations = stored.if_unchanged();
    operations.push(add("/status/observedGeneration", stored.generation));
    operations.push(match &stored.accepted {
        Some((position, _)) => replace(&format!("/status/conditions/{position}"), &new),
        None if stored.has_conditions => add("/status/conditions/-", &new),
        None => add("/status/conditions", [&new]),
    });
    if let Some((name, ready)) = verdict.service {
        operations.extend([add("/status/service", name), add("/status/readyProducers", ready)]);
    }
    // Extending an authorization changes only the generation, every minute or so. That is no event.
    let is_news = old.is_none_or(|old| (&old.reason, &old.message) != (&new.reason, &new.message));
    let notice = Notice {
        kind: stored.kind,
        key,
        uid: &stored.uid,
        is_warning: new.status != Truth::True,
        action: "Judge",
        reason: &new.reason,
        note: &new.message,
    };
    Need::Contended(Write {
        content: Some(fingerprint((&stored.uid, stored.generation, &new.message, verdict.service))),
        follow_up: is_news.then(|| Box::new(notice.event(moment.node, moment.now))),
        ..Write::patch_status(key, stored, operations)
    })
}
