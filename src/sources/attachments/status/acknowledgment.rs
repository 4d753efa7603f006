//! This node's entry in a policy's `status.nodes`.

use jiff::{SignedDuration, Timestamp};
use json_patch::PatchOperation;
use serde_json::json;

use crate::api::{Acknowledgment, Time};
use crate::engine::{Context, Source};
use crate::k8s::status::write::{add, remove, replace, test};
use crate::k8s::status::{Moment, Need, StoredStatus, Write};
use crate::model::Key;
use crate::model::clock::{MAX_SKEW, Shift};
use crate::model::key::fingerprint;
use crate::sources::attachments::AttachmentSource;

/// How long after its end another node's entry is taken for abandoned.
const ABANDONED: SignedDuration = SignedDuration::from_mins(10);

pub fn review(
    key: &Key,
    stored: &StoredStatus,
    ttl: SignedDuration,
    source: &AttachmentSource,
    cx: &Context,
    moment: Moment<'_>,
) -> Need {
    let (node, store) = (moment.node, source.store());
    let patch = |operations: Vec<PatchOperation>| Write::patch_status(key, stored, operations);
    let without_entry = || match &stored.own {
        Some((position, _)) => Need::Own(patch(withdraw(*position, node))),
        None => review_others(key, stored, None, moment),
    };
    // Stored but absent means that only a finalizer holds it.
    let Some(policy) = store.policies().get(key) else { return without_entry() };
    if !source.judgement(key).is_some_and(|judgement| stored.is_of(&judgement)) {
        return Need::Nothing;
    }
    let is_due = !ttl.is_zero() && policy.vpc.is_some();
    let Some((input_digest, ready)) = is_due.then(|| source.acknowledge(key, cx)).flatten() else {
        return without_entry();
    };

    let deadline = policy.valid_until.unwrap_or(Timestamp::MAX);
    let new = Acknowledgment {
        node_name: node.into(),
        policy_uid: stored.uid.to_string(),
        observed_generation: stored.generation,
        input_digest,
        ready,
        valid_until: Time(moment.now.plus(ttl).whole_seconds().min(deadline)),
    };
    match &stored.own {
        Some((position, old)) => {
            let is_true = *old == Acknowledgment { valid_until: old.valid_until, ..new.clone() };
            // Renewed with a quarter to a half of its life left, unless it already ends at the deadline.
            let margin = ttl.mul_f64(0.25 + 0.25 * jitter(node, key));
            let renewal = (old.valid_until.0 != deadline).then(|| old.valid_until.0.minus(margin));
            // An entry from an agent with a longer --ack-ttl promises more than this one would.
            let latest_end = new.valid_until.0.plus(MAX_SKEW).min(deadline);
            if is_true
                && old.valid_until.0 <= latest_end
                && renewal.is_none_or(|time| moment.now < time)
            {
                return review_others(key, stored, renewal, moment);
            }
            let entry = format!("/status/nodes/{position}");
            Need::Own(patch(vec![test(&format!("{entry}/nodeName"), node), replace(&entry, &new)]))
        }
        // Appending commutes with the other nodes' writes, and the schema refuses a duplicate.
        None if stored.has_nodes => Need::Own(patch(vec![add("/status/nodes/-", &new)])),
        // Testing for null passes where the field is absent, so only the first node makes the list.
        None if stored.has_status => {
            Need::Own(patch(vec![test("/status/nodes", ()), add("/status/nodes", [&new])]))
        }
        None => {
            Need::Own(patch(vec![test("/status", ()), add("/status", json!({"nodes": [new]}))]))
        }
    }
}

/// With this node's entry in order, the only thing left to do is to clear up after dead nodes.
fn review_others(
    key: &Key,
    stored: &StoredStatus,
    renewal: Option<Timestamp>,
    moment: Moment<'_>,
) -> Need {
    let abandonment = stored.oldest_other.as_ref().map(|(_, _, end)| end.plus(ABANDONED));
    match &stored.oldest_other {
        Some((position, node, _)) if abandonment <= Some(moment.now) && moment.is_current => {
            // Its node may be renewing it at this moment.
            let operations = [stored.if_unchanged(), withdraw(*position, node)].concat();
            Need::Contended(Write::patch_status(key, stored, operations))
        }
        _ => {
            let later =
                abandonment.map(|time| time.max(moment.now.plus(SignedDuration::from_secs(5))));
            renewal.into_iter().chain(later).min().map_or(Need::Nothing, Need::Review)
        }
    }
}

/// The test keeps the patch off another node's entry if the list has shifted.
fn withdraw(position: usize, node: &str) -> Vec<PatchOperation> {
    let entry = format!("/status/nodes/{position}");
    vec![test(&format!("{entry}/nodeName"), node), remove(&entry)]
}

/// A number from 0 to 1 that differs between nodes but not between reviews.
fn jitter(node: &str, key: &Key) -> f64 {
    fingerprint((node, key)) as f64 / u64::MAX as f64
}
