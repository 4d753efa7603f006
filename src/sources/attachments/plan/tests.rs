//! The routing rules, each with a worked case, and against the naive planner.

use jiff::ToSpan;
use lab::Family::{V4, V6};
use lab::model::{self, Generator, for_seeds};
use lab::objects::{Object, endpoint, policy, report, router, vrf};
use serde_json::json;

use super::*;
use crate::testing::{NOW, Tenant, resolver, store};

/// Blue's policy, after `changes` have replaced or joined blue's objects.
fn plan(changes: impl IntoIterator<Item = Object>) -> PolicyPlan {
    let objects = Tenant::new("blue", 1).objects().into_iter().chain(changes).collect_vec();
    let policies = Planner::new(&store(&objects), NOW).document();
    policies.into_iter().find(|plan| plan.policy == Key::new("blue", "dns")).unwrap()
}

fn sids() -> Vec<Object> {
    let on = |(node, id)| {
        [router(node, id), vrf(&Tenant::new("blue", 1).vpc, node), vrf(&lab::resolvers_vpc(), node)]
    };
    [("node-a", 1), ("node-b", 2), ("node-c", 3)].into_iter().flat_map(on).collect()
}

#[test]
fn the_first_fault_gives_the_reason_and_the_message_gives_its_values() {
    let Tenant { vpc, endpoint, policy, .. } = Tenant::new("blue", 1);
    let deleting = |object: &Object| object.clone().set("/metadata/deletionTimestamp", NOW);
    let until = |seconds: i64| policy.clone().valid_until(NOW + seconds.seconds());
    let cases = [
        (
            vec![until(0).set("/spec/serviceRef/name", "gone")],
            Reason::EndpointNotFound,
            "blue/gone",
        ),
        (vec![deleting(&endpoint), deleting(&vpc)], Reason::EndpointDeleting, "blue/dns"),
        (vec![deleting(&vpc), until(0)], Reason::InvalidConsumerVpc, "being deleted"),
        (vec![vpc.clone().set("/metadata/uid", "new")], Reason::InvalidConsumerVpc, "\"new\""),
        (vec![vpc.clone().without("/status/vpc")], Reason::InvalidConsumerVpc, "status.vpc"),
        (vec![until(0).selecting("", "")], Reason::InvalidAuthorization, "has passed"),
        (vec![until(126)], Reason::InvalidAuthorization, "ahead"),
        (vec![until(125)], Reason::Accepted, "[fd53::53]:53/udp"),
        (
            vec![
                policy.clone().set("/spec/region", "a"),
                endpoint.clone().set("/spec/region", "b"),
            ],
            Reason::Invalid,
            "\"b\"",
        ),
        (
            vec![policy.clone().set("/spec/region", "a"), endpoint.clone().set("/spec/region", "")],
            Reason::Accepted,
            "",
        ),
        (vec![endpoint.clone().selecting("role", "a b")], Reason::Invalid, "\"a b\""),
        (vec![policy.clone().frontend(&vpc, V4.frontend())], Reason::Invalid, "IP family"),
        (
            vec![
                policy.clone().set("/spec/protocolPorts", [json!({"protocol": "tcp", "port": 53})]),
            ],
            Reason::Invalid,
            "tcp/53",
        ),
    ];
    for (changes, reason, words) in cases {
        let plan = plan(changes);
        assert!(plan.reason == reason && plan.message.contains(words), "{reason}: {plan:?}");
    }
}

#[test]
fn a_remote_path_has_two_halves_that_carry_each_others_sid() {
    let routes =
        plan([sids(), vec![resolver("b", "node-b"), resolver("c", "node-c")]].concat()).routes;
    let halves = routes
        .iter()
        .map(|route| format!("{} {} {}", route.kind, route.node, route.peer_sid.unwrap()));
    assert_eq!(
        halves.collect_vec(),
        [
            "RemoteConsumer node-a 2001:db8:ff01:2:e00a::",
            "RemoteProducer node-b 2001:db8:ff01:1:e002::"
        ]
    );
}

#[test]
fn a_consumer_without_a_producer_or_a_sid_is_unserved() {
    let reason = |changes| plan(changes).unserved[0].reason;
    let node_local = Tenant::new("blue", 1).endpoint.node_local();
    assert_eq!(reason(vec![resolver("b", "node-b"), node_local]), UnservedReason::NoProducer);
    assert_eq!(reason(vec![resolver("b", "node-b")]), UnservedReason::SidUnavailable);
}

#[test]
fn health_decides_who_drains_and_when_to_leave_the_node() {
    let endpoint = Tenant::new("blue", 1).endpoint.spread(53);
    let producers = [resolver("a1", "node-a"), resolver("a2", "node-a"), resolver("b", "node-b")];
    let cases = [
        (["Healthy", "Healthy", "Healthy"], "a1 a2"),
        (["Healthy", "Unknown", "Healthy"], "a1 (a2)"),
        (["Unhealthy", "Expired", "Healthy"], "(a1) a2"),
        (["Unhealthy", "Unknown", "Unknown"], "b"),
        (["Unhealthy", "Unknown", "Expired"], "(a1) a2"),
        (["Unhealthy", "Unhealthy", "Unhealthy"], "a1 a2"),
    ];
    for (states, expected) in cases {
        let reports = producers.iter().zip(states).map(|(producer, state)| match state {
            "Expired" => {
                report(producer.name(), &endpoint, &[(producer, "Healthy")], NOW - 60.seconds())
            }
            state => report(producer.name(), &endpoint, &[(producer, state)], NOW),
        });
        let plan = plan(
            sids().into_iter().chain(producers.clone()).chain([endpoint.clone()]).chain(reports),
        );
        let name = |producer: &PlannedProducer| match producer.attachment.name() {
            name if producer.draining => format!("({name})"),
            name => name.into(),
        };
        assert_eq!(plan.routes[0].producers.iter().map(name).join(" "), expected, "{states:?}");
    }
}

#[test]
fn only_the_first_sixteen_producers_on_a_node_count() {
    let crowd = (10..30).map(|number| resolver(&format!("r{number}"), "node-a"));
    let plan = plan(crowd.chain([Tenant::new("blue", 1).endpoint.spread(53)]));
    let producers = &plan.routes[0].producers;
    assert_eq!((producers.len(), producers[15].attachment.name()), (16, "r25"));
}

#[test]
fn an_overlap_conflicts_if_it_has_a_frontend_or_other_producers() {
    let blue = Tenant::new("blue", 1);
    let rivals = |changes: &[Object]| {
        plan([&[resolver("a", "node-a"), resolver("b", "node-a")], changes].concat())
            .conflicts_with
            .len()
    };
    let (direct, twin) = (policy("dns", &blue.endpoint), policy("twin", &blue.endpoint));
    let other = endpoint("blue/other", V6.service(1)).naming(&resolver("b", "node-a"));
    assert_eq!(rivals(&[direct.clone(), twin.clone()]), 0);
    assert_eq!(rivals(&[twin.frontend(&blue.vpc, V6.frontend())]), 1);
    assert_eq!(rivals(&[direct.clone(), policy("rival", &other), other.clone()]), 1);
    assert_eq!(rivals(&[direct, policy("rival", &other), other.tcp()]), 0);
}

/// `wait` works a digest out again, and may be of another release than the agents.
#[test]
fn the_digest_never_changes() {
    let store =
        store(&[Tenant::new("blue", 1).objects(), sids(), vec![resolver("b", "node-b")]].concat());
    let routes = Planner::new(&store, NOW).outcome(store.policies().iter().next().unwrap()).routes;
    assert_eq!(digest(&routes), "df023f9d2d0404dce483081726da324a60c227f11e0e0caa2f34d1c89b2f097f");
}

#[test]
fn random_cells_get_the_naive_planners_plan() {
    for_seeds(300, |seed| {
        let world = Generator::new(seed).populate(NOW);
        let ours = Planner::new(&store(world.objects()), NOW).document();
        let ours = model::Planner::comparable(ours.iter().map(|policy| json!(policy)).collect());
        assert_eq!(ours, model::Planner { world: &world, now: NOW }.plan(None));
    });
}
