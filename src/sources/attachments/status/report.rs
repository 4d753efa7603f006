//! This node's producer reports, and the removal of those that nobody keeps.

use http::Method;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::api::{API_VERSION, Kind, PlatformKind, ProducerHealth, Time};
use crate::k8s::status::write::path_of;
use crate::k8s::status::{Moment, Need, Write};
use crate::model::Key;
use crate::model::clock::Shift;
use crate::sources::attachments::probes::{Duty, Prober, report_key};
use crate::sources::attachments::store::{Report, ReportEntry, Store};

const RENEWAL: SignedDuration = SignedDuration::from_secs(15);
const ABANDONED: SignedDuration = SignedDuration::from_mins(10);
const SOON: SignedDuration = SignedDuration::from_secs(2);

pub fn review(key: &Key, store: &Store, prober: &Prober, moment: Moment<'_>) -> Need {
    match (prober.duty(key), store.reports().get(key)) {
        (Some(duty), stored) => review_own(key, duty, stored, prober, moment),
        (None, None) => Need::Nothing,
        (None, Some(_)) if !prober.is_planned() || !moment.is_current => {
            Need::Review(moment.now.plus(SOON))
        }
        (None, Some(report))
            if *key == report_key(&report.endpoint, &report.endpoint_uid, moment.node) =>
        {
            Need::Own(delete(report))
        }
        (None, Some(report)) => {
            let renewed =
                report.entries.iter().filter_map(|entry| entry.renewed).max().or(report.created);
            match renewed.map(|time| time.plus(ABANDONED)).filter(|time| moment.now < *time) {
                Some(time) => Need::Review(time),
                None => Need::Contended(delete(report)),
            }
        }
    }
}

fn review_own(
    key: &Key,
    duty: &Duty,
    stored: Option<&Report>,
    prober: &Prober,
    moment: Moment<'_>,
) -> Need {
    let entries = entries(duty, prober, moment);
    let stored = stored.map_or(&[][..], |report| &report.entries);
    let is_true = stored.len() == entries.len()
        && entries.iter().all(|new| stored.iter().any(|old| says_the_same(old, new)));
    let renewed = stored.iter().map(|entry| entry.renewed.unwrap_or(Timestamp::MIN)).min();
    // A renewal in the future was written before this node's clock stepped back.
    let renewal = renewed.filter(|time| *time <= moment.now).map(|time| time.plus(RENEWAL));
    if let Some(time) = renewal.filter(|time| is_true && moment.now < *time) {
        return Need::Review(time);
    }
    let body = json!({
        "apiVersion": API_VERSION,
        "kind": PlatformKind::Report.to_string(),
        "metadata": {
            "name": key.name(),
            "ownerReferences": [{
                "apiVersion": API_VERSION,
                "kind": PlatformKind::Endpoint.to_string(),
                "name": duty.endpoint.name(),
                "uid": duty.endpoint_uid,
            }],
        },
        "spec": {
            "endpointName": duty.endpoint.name(),
            "endpointUID": duty.endpoint_uid,
            "node": moment.node,
            "producers": entries,
        },
    });
    Need::Own(Write::apply(&path_of(Kind::REPORT, key), body))
}

fn entries(duty: &Duty, prober: &Prober, moment: Moment<'_>) -> Vec<ProducerHealth> {
    let decided = duty.probes.iter().filter_map(|probe| Some((probe, prober.decision(probe)?)));
    let entries = decided.map(|(probe, decision)| ProducerHealth {
        namespace: probe.producer.namespace().into(),
        name: probe.producer.name().into(),
        attachment_uid: probe.uid.to_string(),
        node: moment.node.into(),
        port: probe.port,
        state: decision.state,
        reason: <&str>::from(decision.reason).into(),
        message: decision.message.clone(),
        last_transition_time: Time(decision.since.whole_seconds()),
        renew_time: Some(Time(moment.now.whole_seconds())),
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
    Write::new(Method::DELETE, path_of(Kind::REPORT, &report.key), options)
}
