//! This node's producer reports, and the removal of those that nobody keeps.

use http::Method;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::write::path_of;
use super::{Need, View, Write};
use crate::Key;
use crate::api::{API_VERSION, Kind, ProducerHealth, Time};
use crate::cell::{Report, ReportEntry};
use crate::clock::Shift;
use crate::health::{Duty, report_key};

const REPORT: crate::source::Kind = crate::source::Kind::Platform(Kind::Report);
const RENEWAL: SignedDuration = SignedDuration::from_secs(15);
const ABANDONED: SignedDuration = SignedDuration::from_mins(10);
const SOON: SignedDuration = SignedDuration::from_secs(2);

pub(super) fn review(key: &Key, view: &View<'_>) -> Need {
    match (view.health.duty(key), view.cell.reports().get(key)) {
        (Some(duty), stored) => review_own(key, duty, stored, view),
        (None, None) => Need::Nothing,
        (None, Some(_)) if !view.health.is_planned() || !view.is_current => {
            Need::Review(view.now.plus(SOON))
        }
        (None, Some(report))
            if *key == report_key(&report.endpoint, &report.endpoint_uid, view.node) =>
        {
            Need::Own(delete(report))
        }
        (None, Some(report)) => {
            let renewed =
                report.entries.iter().filter_map(|entry| entry.renewed).max().or(report.created);
            match renewed.map(|time| time.plus(ABANDONED)).filter(|time| view.now < *time) {
                Some(time) => Need::Review(time),
                None => Need::Contended(delete(report)),
            }
        }
    }
}

fn review_own(key: &Key, duty: &Duty, stored: Option<&Report>, view: &View<'_>) -> Need {
    let entries = entries(duty, view);
    let stored = stored.map_or(&[][..], |report| &report.entries);
    let is_true = stored.len() == entries.len()
        && entries.iter().all(|new| stored.iter().any(|old| says_the_same(old, new)));
    let renewed = stored.iter().map(|entry| entry.renewed.unwrap_or(Timestamp::MIN)).min();
    // A renewal in the future was written before this node's clock stepped back.
    let renewal = renewed.filter(|time| *time <= view.now).map(|time| time.plus(RENEWAL));
    if let Some(time) = renewal.filter(|time| is_true && view.now < *time) {
        return Need::Review(time);
    }
    let body = json!({
        "apiVersion": API_VERSION,
        "kind": Kind::Report.to_string(),
        "metadata": {
            "name": key.name(),
            "ownerReferences": [{
                "apiVersion": API_VERSION,
                "kind": Kind::Endpoint.to_string(),
                "name": duty.endpoint.name(),
                "uid": duty.endpoint_uid,
            }],
        },
        "spec": {
            "endpointName": duty.endpoint.name(),
            "endpointUID": duty.endpoint_uid,
            "node": view.node,
            "producers": entries,
        },
    });
    Need::Own(Write::apply(&path_of(REPORT, key), body))
}

fn entries(duty: &Duty, view: &View<'_>) -> Vec<ProducerHealth> {
    let decided =
        duty.probes.iter().filter_map(|probe| Some((probe, view.health.decision(probe)?)));
    let entries = decided.map(|(probe, decision)| ProducerHealth {
        namespace: probe.producer.namespace().into(),
        name: probe.producer.name().into(),
        attachment_uid: probe.uid.to_string(),
        node: view.node.into(),
        port: probe.port,
        state: decision.state,
        reason: <&str>::from(decision.reason).into(),
        message: decision.message.clone(),
        last_transition_time: Time(decision.since.whole_seconds()),
        renew_time: Some(Time(view.now.whole_seconds())),
    });
    entries.collect()
}

fn says_the_same(old: &ReportEntry, new: &ProducerHealth) -> bool {
    (old.producer.namespace(), old.producer.name(), &*old.uid, old.port, old.state, &*old.reason)
        == (&new.namespace, &new.name, &new.attachment_uid, new.port, new.state, &new.reason)
}

/// Fails if the report was renewed meanwhile.
fn delete(report: &Report) -> Write {
    let options = json!({"preconditions": {"resourceVersion": report.resource_version}});
    Write::new(Method::DELETE, path_of(REPORT, &report.key), options)
}
