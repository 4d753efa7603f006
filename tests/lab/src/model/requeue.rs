//! The `exact` column of the event table: which policies read what an event changed.

use std::collections::BTreeSet;

use jiff::ToSpan;
use serde_json::{Value, json};

use super::Planner;
use super::planner::{is_deleting, node, time};
use crate::objects::Object;

/// The policies to requeue when `object` changes between two worlds.
pub fn affected_by_change(
    before: Planner<'_>,
    after: Planner<'_>,
    object: &Object,
) -> BTreeSet<String> {
    let view = |planner: Planner<'_>, policy: &Object| match object.kind() {
        "VPCAttachment" => attachment_view(planner, policy, object),
        "ServiceEndpoint" => planner.endpoint(policy).map_or(Value::Null, |it| {
            let read = it.clone().without("/spec/serviceClass").without("/spec/healthCheck");
            json!([it.uid(), is_deleting(it), read["spec"]])
        }),
        "VPC"
            if policy.namespace() == object.namespace()
                && policy["spec"]["consumerVPCRef"]["name"] == object.name() =>
        {
            json!(planner.world.version_of(object).map(|it| json!([
                it.uid(),
                is_deleting(it),
                it["status"]["vpc"]
            ])))
        }
        "VPC" => Value::Null,
        "ServiceRoutePolicy" => json!(
            planner
                .policies()
                .find(|it| it.key() == policy.key())
                .map(|it| json!([it.uid(), it["spec"]]))
        ),
        "ServiceEndpointProducerReport" => health_view(planner, policy),
        _ => sid_view(planner, policy),
    };
    let policies = before.policies().chain(after.policies());
    let readers = policies.filter(|policy| view(before, policy) != view(after, policy));
    readers.map(Object::key).chain(with_other_rivals(before, after)).collect()
}

/// The policies to requeue when the clock moves, in either direction.
pub fn affected_by_time(before: Planner<'_>, after: Planner<'_>) -> BTreeSet<String> {
    let phase = |planner: Planner<'_>, policy: &Object| {
        let end = time(&policy["spec"]["authorization"]["validUntil"])?;
        Some((planner.now + 125.seconds() >= end, planner.now >= end))
    };
    let view = |planner, policy| (phase(planner, policy), health_view(planner, policy));
    let readers = before.policies().filter(|policy| view(before, policy) != view(after, policy));
    readers.map(Object::key).chain(with_other_rivals(before, after)).collect()
}

fn with_other_rivals(before: Planner<'_>, after: Planner<'_>) -> Vec<String> {
    let (old, new) = (before.rivals(), after.rivals());
    old.keys()
        .chain(new.keys())
        .filter(|&policy| old.get(policy) != new.get(policy))
        .cloned()
        .collect()
}

/// What the policy reads of the attachment, as its consumer and as its producer.
fn attachment_view(planner: Planner<'_>, policy: &Object, attachment: &Object) -> Value {
    let find =
        |group: Vec<&Object>| group.into_iter().find(|it| it.key() == attachment.key()).cloned();
    let placement =
        |it: &Object| json!([it.uid(), node(it), it.host_interface(), it["status"]["vpc"]]);
    let consumer = find(planner.consumers(policy));
    let producer = planner.endpoint(policy).and_then(|endpoint| find(planner.producers(endpoint)));
    json!([
        consumer.map(|it| placement(&it)),
        producer.map(|it| json!([placement(&it), it["spec"]["interface"]]))
    ])
}

fn health_view(planner: Planner<'_>, policy: &Object) -> Value {
    let spread = planner.endpoint(policy).filter(|it| it["spec"]["distribution"] == "Spread");
    let healths = |endpoint| {
        planner.producers(endpoint).iter().map(|it| planner.health(endpoint, it)).collect()
    };
    spread.map_or(Value::Null, healths)
}

/// The SIDs at both ends of each remote path, served or not.
fn sid_view(planner: Planner<'_>, policy: &Object) -> Value {
    let mut sids = Vec::new();
    for consumer in
        planner.consumers(policy).into_iter().filter(|_| planner.check(policy) == "Accepted")
    {
        let chosen = planner.choose(planner.endpoint(policy).unwrap(), consumer);
        let remote = chosen.iter().filter(|(producer, _)| node(producer) != node(consumer));
        sids.extend(remote.map(|(producer, _)| [planner.sid(consumer), planner.sid(producer)]));
    }
    json!(sids)
}
