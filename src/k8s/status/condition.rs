//! The `Accepted` condition and its Event. Every node reaches the same verdict, and one writes it.

use http::Method;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::stored::ACCEPTED;
use super::write::{add, replace};
use super::{Moment, Need, StoredStatus, Write};
use crate::api::{Condition, Time, Truth};
use crate::model::clock::Shift;
use crate::model::key::fingerprint;
use crate::model::{Judgement, Key};

const MAX_EVENT_NOTE: usize = 1024;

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
    Need::Contended(Write {
        content: Some(fingerprint((&stored.uid, stored.generation, &new.message, verdict.service))),
        follow_up: is_news.then(|| Box::new(event(key, stored, &new, moment.node, moment.now))),
        ..Write::patch_status(key, stored, operations)
    })
}

fn event(
    key: &Key,
    stored: &StoredStatus,
    condition: &Condition,
    node: &str,
    now: Timestamp,
) -> Write {
    let cut = |text: &str, length| text[..text.floor_char_boundary(length)].to_owned();
    let kind = stored.kind;
    // Where Kubernetes keeps the Events of cluster-scoped objects.
    let namespace = if kind.is_namespaced() { key.namespace() } else { "default" };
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
            "apiVersion": kind.resource().api_version,
            "kind": kind.name(),
            "namespace": key.namespace(),
            "name": key.name(),
            "uid": stored.uid,
        },
    });
    Write::new(Method::POST, format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events"), body)
}
