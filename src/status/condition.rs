//! The `Accepted` condition and its Event. Every node reaches the same verdict, and one writes it.

use http::Method;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::stored::ACCEPTED;
use super::write::set;
use super::{Need, StoredStatus, View, Write, fingerprint};
use crate::Key;
use crate::api::{API_VERSION, Condition, Kind, Time, Truth};
use crate::clock::Shift;

const MAX_EVENT_NOTE: usize = 1024;

pub(super) fn review(policy: &Key, stored: &StoredStatus, view: &View<'_>) -> Need {
    // Otherwise a reconcile is on its way, and will ask for another review.
    let held = view.controller.reconciled(policy).filter(|held| stored.is_of(held));
    let Some(verdict) = held.map(|held| &held.verdict) else {
        return Need::Nothing;
    };
    let status = if verdict.is_accepted() { Truth::True } else { Truth::False };
    let old = stored.accepted.as_ref().map(|(_, condition)| condition);
    let since = old.filter(|old| old.status == status).map(|old| old.last_transition_time);
    let new = Condition {
        type_: ACCEPTED.into(),
        status,
        reason: verdict.reason.to_string(),
        message: verdict.message.clone(),
        last_transition_time: since.unwrap_or(Time(view.now.whole_seconds())),
        observed_generation: Some(stored.generation),
    };
    if old == Some(&new) && stored.observed_generation == Some(stored.generation) {
        return Need::Nothing;
    }
    if !view.is_current {
        return Need::Review(view.now.plus(SignedDuration::from_secs(2)));
    }
    if let Some(end) = view.controller.disputable_until(policy, view.now) {
        return Need::Review(end);
    }

    let mut operations = stored.if_unchanged();
    operations.push(set("add", "/status/observedGeneration", stored.generation));
    operations.push(match &stored.accepted {
        Some((position, _)) => set("replace", &format!("/status/conditions/{position}"), &new),
        None if stored.has_conditions => set("add", "/status/conditions/-", &new),
        None => set("add", "/status/conditions", [&new]),
    });
    // Extending an authorization changes only the generation, every minute or so. That is no event.
    let is_news = old.is_none_or(|old| (&old.reason, &old.message) != (&new.reason, &new.message));
    Need::Contended(Write {
        content: Some(fingerprint((&stored.uid, stored.generation, &new.message))),
        follow_up: is_news
            .then(|| Box::new(event(policy, stored, &new, view.controller.node(), view.now))),
        ..Write::patch_status(policy, stored, operations)
    })
}

fn event(
    policy: &Key,
    stored: &StoredStatus,
    condition: &Condition,
    node: &str,
    now: Timestamp,
) -> Write {
    let cut = |text: &str, length| text[..text.floor_char_boundary(length)].to_owned();
    let body = json!({
        "apiVersion": "events.k8s.io/v1",
        "kind": "Event",
        "metadata": {"generateName": "serviceroute-"},
        "eventTime": format!("{now:.6}"),
        "type": if condition.status == Truth::True { "Normal" } else { "Warning" },
        "action": "Judge",
        "reason": condition.reason,
        "note": cut(&condition.message, MAX_EVENT_NOTE),
        "reportingController": "serviceroute",
        "reportingInstance": cut(node, 128),
        "regarding": {
            "apiVersion": API_VERSION,
            "kind": Kind::Policy.to_string(),
            "namespace": policy.namespace(),
            "name": policy.name(),
            "uid": stored.uid,
        },
    });
    Write::new(
        Method::POST,
        format!("/apis/events.k8s.io/v1/namespaces/{}/events", policy.namespace()),
        body,
    )
}
