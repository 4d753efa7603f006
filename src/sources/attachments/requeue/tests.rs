//! The event table, a row at a time. `agent::tests` checks it over random cells.

use itertools::Itertools;
use jiff::ToSpan;
use lab::Family::V6;
use lab::model::Change;
use lab::objects::{Object, endpoint, policy, report, router, vrf};
use serde_json::json;

use super::*;
use crate::testing::{NOW, Tenant, attachments_update as update, resolver, store};

const NOTHING: [&str; 0] = [];
const BOTH: [&str; 2] = ["blue/dns", "green/dns"];

/// Two tenants that share a resolver.
struct Scene {
    tracker: Tracker,
    blue: Tenant,
    green: Tenant,
    resolver: Object,
}

fn scene(mode: Mode) -> Scene {
    let (blue, green, resolver) =
        (Tenant::new("blue", 1), Tenant::new("green", 2), resolver("a", "node-a"));
    let objects = [blue.objects(), green.objects(), vec![resolver.clone()]].concat();
    let mut tracker = Tracker::new(store(&objects), mode);
    tracker.begin(NOW);
    Scene { tracker, blue, green, resolver }
}

fn names(requeues: Vec<Requeue>) -> Vec<String> {
    requeues.iter().map(|requeue| requeue.policy.to_string()).sorted().dedup().collect()
}

impl Tracker {
    fn put(&mut self, object: Object) -> Vec<String> {
        self.follow(&Change::Put(object))
    }

    fn delete(&mut self, object: Object) -> Vec<String> {
        self.follow(&Change::Delete(object))
    }

    fn follow(&mut self, change: &Change) -> Vec<String> {
        let mapped = self.apply(update(change));
        names(
            [mapped, self.check_fresh(&mut crate::model::step::Budget::UNBOUNDED.step())].concat(),
        )
    }
}

#[test]
fn a_consumer_requeues_its_own_tenants_policy_for_itself_alone() {
    let Scene { mut tracker, blue, .. } = scene(Mode::Exact);
    let new = blue.web.set("/metadata/name", "new");
    let expected = Requeue {
        policy: Key::new("blue", "dns"),
        consumer: Some(Key::new("blue", "new")),
        cause: Cause::Attachment,
    };
    for change in [Change::Put(new.clone()), Change::Delete(new)] {
        assert_eq!(tracker.apply(update(&change)), std::slice::from_ref(&expected));
    }
}

#[test]
fn a_pinned_policy_ignores_other_vpcs_attachments() {
    let Scene { mut tracker, blue, .. } = scene(Mode::Exact);
    let new = blue.web.set("/metadata/name", "new");
    assert_eq!(tracker.put(new.clone().set("/spec/vpc/name", "other")), NOTHING);
    assert_eq!(tracker.put(new.clone().set("/status/vpc", "7")), NOTHING);
    assert_eq!(tracker.put(new.set("/metadata/namespace", "other")), NOTHING);
}

#[test]
fn a_producer_requeues_the_policies_of_endpoints_that_select_or_name_it() {
    let Scene { mut tracker, green, resolver: first, .. } = scene(Mode::Exact);
    assert_eq!(tracker.put(resolver("b", "node-b")), BOTH);

    let named = resolver("c", "node-a").label("role", "other");
    tracker.put(green.endpoint.naming(&named));
    assert_eq!(tracker.put(named), ["green/dns"]);
    assert_eq!(tracker.delete(first), ["blue/dns"]);
}

#[test]
fn a_label_change_requeues_the_policy_that_it_leaves_and_the_one_that_it_joins() {
    let Scene { mut tracker, blue, .. } = scene(Mode::Exact);
    tracker.put(policy("public", &blue.endpoint).selecting("dns", "public"));
    assert_eq!(tracker.put(blue.web.label("dns", "public")), ["blue/dns", "blue/public"]);
}

#[test]
fn an_attachment_without_the_label_matches_not_in_and_does_not_exist() {
    for expression in
        [json!({"operator": "NotIn", "values": ["a"]}), json!({"operator": "DoesNotExist"})]
    {
        let Scene { mut tracker, blue, .. } = scene(Mode::Exact);
        let selector = json!({"matchExpressions": [Object(expression).set("/key", "tier").0]});
        tracker.put(policy("wide", &blue.endpoint).set("/spec/attachmentSelector", selector));
        let bare = blue.web.set("/metadata", json!({"namespace": "other", "name": "bare"}));
        assert_eq!(tracker.put(bare), ["blue/wide"]);
    }
}

#[test]
fn an_endpoint_a_vpc_and_a_policy_requeue_only_what_refers_to_them() {
    let Scene { mut tracker, blue, green, .. } = scene(Mode::Exact);
    assert_eq!(tracker.put(blue.endpoint.clone().node_local()), ["blue/dns"]);
    assert_eq!(tracker.delete(blue.endpoint), ["blue/dns"]);
    assert_eq!(tracker.put(green.vpc.clone().set("/metadata/uid", "replaced")), ["green/dns"]);
    assert_eq!(tracker.delete(green.vpc), ["green/dns"]);
    assert_eq!(tracker.put(blue.policy.clone().set("/metadata/uid", "replaced")), ["blue/dns"]);
    assert_eq!(tracker.delete(blue.policy), ["blue/dns"]);
}

#[test]
fn a_report_requeues_when_health_changes_and_a_renewal_moves_its_expiry() {
    let Scene { mut tracker, blue, resolver, .. } = scene(Mode::Exact);
    tracker.put(blue.endpoint.clone().spread(53));
    let renewed = |at| report("a", &blue.endpoint, &[(&resolver, "Healthy")], at);
    assert_eq!(tracker.put(renewed(NOW - 30.seconds())), ["blue/dns"]);
    assert_eq!(tracker.put(renewed(NOW)), NOTHING);

    assert_eq!(tracker.next_deadline(), Some(NOW + 60.seconds()));
    assert_eq!(names(tracker.advance(NOW + 59.seconds())), NOTHING);
    assert_eq!(names(tracker.advance(NOW + 60.seconds())), ["blue/dns"]);
}

#[test]
fn a_sid_requeues_only_the_policies_with_a_remote_path_through_it() {
    let Scene { mut tracker, blue, green, .. } = scene(Mode::Exact);
    tracker.put(blue.web.set("/status/node", "node-b"));
    assert_eq!(tracker.put(router("node-b", 2)), NOTHING);
    assert_eq!(tracker.put(vrf(&blue.vpc, "node-b")), ["blue/dns"]);
    assert_eq!(tracker.put(router("node-b", 3)), ["blue/dns"]);
    tracker.put(router("node-a", 1));
    assert_eq!(tracker.put(vrf(&green.vpc, "node-a")), NOTHING);
}

#[test]
fn what_no_policy_reads_requeues_nothing() {
    let Scene { mut tracker, blue, resolver, .. } = scene(Mode::Exact);
    let waiting = blue.web.clone().set("/metadata/name", "waiting").not_ready();
    for object in [
        blue.web.clone().set("/metadata/annotations/note", "hello"),
        blue.web.clone().set("/status/conditions/0/message", "still fine"),
        blue.web.clone().label("app", "shop"),
        resolver.label("version", "2"),
        waiting.clone(),
        waiting.set("/status/node", "node-b"),
        blue.endpoint.set("/spec/serviceClass", "other"),
        blue.vpc.set("/spec/networks", ["10.0.0.0/8"]),
        blue.policy.set("/status/observedGeneration", 1),
    ] {
        assert_eq!(tracker.put(object.clone()), NOTHING, "{}", object.0);
    }
}

#[test]
fn a_conflict_starts_and_ends_through_the_other_policys_producer() {
    let Scene { mut tracker, blue, .. } = scene(Mode::Exact);
    let spare = resolver("spare", "node-a").label("role", "spare");
    let other = endpoint("blue/other", V6.service(3)).naming(&spare);
    tracker.put(other.clone());
    assert_eq!(
        tracker.put(policy("rival", &other).frontend(&blue.vpc, V6.frontend())),
        ["blue/rival"]
    );

    assert_eq!(tracker.put(spare.clone()), ["blue/dns", "blue/rival"]);
    assert!(tracker.is_in_conflict(&Key::new("blue", "dns")));
    assert_eq!(tracker.delete(spare), ["blue/dns", "blue/rival"]);
    assert!(!tracker.is_in_conflict(&Key::new("blue", "dns")));
    assert_eq!(tracker.next_deadline(), None);
}

#[test]
fn conservative_compares_no_fields_and_adds_the_policies_that_it_cannot_judge() {
    let Scene { mut tracker, blue, resolver, .. } = scene(Mode::Conservative);
    assert_eq!(tracker.put(blue.web.clone()), ["blue/dns"]);
    assert_eq!(tracker.put(resolver.not_ready()), BOTH);
    assert_eq!(tracker.put(blue.endpoint.clone()), ["blue/dns"]);
    assert_eq!(tracker.put(router("node-z", 9)), BOTH);

    tracker.put(policy("orphan", &endpoint("red/missing", V6.service(3))).selecting("no", "match"));
    tracker.put(policy("invalid", &blue.endpoint).selecting("not a key", "x"));
    assert_eq!(tracker.put(blue.web.not_ready()), ["blue/dns", "blue/invalid", "red/orphan"]);
}

#[test]
fn all_requeues_everything_but_a_status_write() {
    let Scene { mut tracker, blue, .. } = scene(Mode::All);
    assert_eq!(tracker.put(blue.web), BOTH);
    assert_eq!(tracker.put(blue.vpc), BOTH);
    assert_eq!(tracker.put(blue.policy.set("/status/observedGeneration", 1)), NOTHING);
}
