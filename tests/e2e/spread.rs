//! Spread endpoints: probes, reports, draining and failing over.

use jiff::{Timestamp, ToSpan};
use lab::objects::{self, API_VERSION, Object};
use lab::{
    Agent, Background, Family, Family::V6, Instance, Lab, Node, Tenant, Traffic, until, until_eq,
};
use serde_json::{Value, json};

use crate::harness::scenarios;

scenarios! {
    [Root] =>
        a_rollout_loses_no_query_and_no_connection,
        consumers_fail_over_to_another_node_and_back,
        producers_that_share_an_address_are_probed_apart,
        a_producer_without_an_interface_is_skipped,
        ipv4_probes_pass_a_strict_reverse_path_filter,
        an_api_outage_undoes_nothing_known_of_health_and_own_probes_still_steer,
        a_report_that_nobody_renews_is_removed;
}

const HEALTH_PORT: u16 = 8080;

fn spread(lab: &Lab, family: Family) -> Tenant {
    lab.tenant_with("blue", 1, family, |endpoint| endpoint.spread(HEALTH_PORT))
}

fn healthy(lab: &Lab, node: &Node, name: &str, tenant: &Tenant) -> (Instance, Background) {
    let producer = lab.resolver(node, name, &[tenant]);
    let check = producer.pass_check(HEALTH_PORT);
    (producer, check)
}

fn reports(lab: &Lab) -> Vec<Value> {
    lab.api.list(&Object::collection(API_VERSION, "ServiceEndpointProducerReport"))
}

/// Waits until both endpoints' reports give each producer this reason.
#[track_caller]
fn wait_for_reasons(lab: &Lab, expected: &[(&str, &str)]) {
    let reasons = || {
        let entries = reports(lab)
            .into_iter()
            .flat_map(|it| it["spec"]["producers"].as_array().unwrap().clone());
        let mut reasons: Vec<_> =
            entries.map(|it| format!("{} {}", it["name"], it["reason"])).collect();
        reasons.sort();
        reasons
    };
    let twice =
        expected.iter().flat_map(|(name, reason)| [(); 2].map(|()| format!("{name:?} {reason:?}")));
    until_eq(reasons, twice.collect::<Vec<_>>());
}

/// Waits until every route has these producers, each with whether it drains.
#[track_caller]
fn wait_for_producers(agent: &Agent, expected: &[(&str, bool)]) {
    let producer = |(name, draining): &(&str, bool)| json!({"attachment": format!("dns/{name}"), "draining": draining});
    let expected: Value = expected.iter().map(producer).collect();
    let is_so = |route: &Value| route["producers"] == expected && route["installed"] == true;
    until(|| agent.routes(), |routes| !routes.is_empty() && routes.iter().all(is_so));
}

fn a_rollout_loses_no_query_and_no_connection(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = spread(lab, V6);
    let (mut old, old_check) = healthy(lab, &node, "old", &blue);
    let web = lab.consumer(&node, "web", &blue);
    let agent = lab.agent(&node).start();
    let queries = Traffic::udp(&web, blue.frontend);
    let to_old = Traffic::tcp(&web, blue.frontend);

    let _kept = healthy(lab, &node, "kept", &blue);
    wait_for_reasons(lab, &[("kept", "ProbeSucceeded"), ("old", "ProbeSucceeded")]);
    wait_for_producers(&agent, &[("kept", false), ("old", false)]);
    assert_eq!(queries.next(60), ["kept", "old"]);

    drop(old_check);
    wait_for_producers(&agent, &[("kept", false), ("old", true)]);
    let to_kept = Traffic::tcp(&web, blue.frontend);
    assert_eq!(queries.next(60), ["kept"]);
    assert_eq!(to_old.next(5), ["old"]);
    to_old.assert_none_lost();

    old.servers.clear();
    lab.api.delete(&old.attachment);
    old.unplug();
    let _new = healthy(lab, &node, "new", &blue);
    wait_for_producers(&agent, &[("kept", false), ("new", false)]);
    assert_eq!(queries.next(60), ["kept", "new"]);
    assert_eq!(to_kept.next(5), ["kept"]);
    queries.assert_none_lost();
    to_kept.assert_none_lost();
    agent.assert_no_repairs();
}

fn consumers_fail_over_to_another_node_and_back(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.node(name));
    let blue = spread(lab, Family::V4);
    let (near, near_check) = healthy(lab, &nodes[0], "near", &blue);
    let _far = healthy(lab, &nodes[1], "far", &blue);
    let web = lab.consumer(&nodes[0], "web", &blue);
    let agents = nodes.each_ref().map(|node| lab.agent(node).start());
    wait_for_reasons(lab, &[("far", "ProbeSucceeded"), ("near", "ProbeSucceeded")]);
    assert_eq!(web.ask(blue.frontend).producer, "near");

    drop(near_check);
    agents.iter().for_each(|agent| wait_for_producers(agent, &[("far", false)]));
    assert_eq!(web.ask(blue.frontend).producer, "far");
    assert_eq!(agents[0].metric(r#"serviceroute_producers{state="Unhealthy"}"#), 1.0);

    let _near_check = near.pass_check(HEALTH_PORT);
    wait_for_producers(&agents[0], &[("near", false)]);
    agents[1].wait_for_routes(0);
    assert_eq!(web.ask(blue.frontend).producer, "near");
}

fn producers_that_share_an_address_are_probed_apart(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = spread(lab, V6);
    let up = healthy(lab, &node, "up", &blue);
    let down = lab.resolver(&node, "down", &[&blue]);
    let _agent = lab.agent(&node).start();

    wait_for_reasons(lab, &[("down", "ProbeFailed"), ("up", "ProbeSucceeded")]);
    let owners: Vec<_> =
        reports(lab).iter().map(|it| it["metadata"]["ownerReferences"][0]["uid"].clone()).collect();
    assert!(blue.endpoints.iter().all(|endpoint| owners.contains(&endpoint.uid().into())));

    lab.api.delete(&up.0.attachment);
    lab.api.delete(&down.attachment);
    until_eq(|| reports(lab).len(), 0);
}

fn ipv4_probes_pass_a_strict_reverse_path_filter(lab: &Lab) {
    let node = lab.node("node-a");
    node.netns.sysctl("ipv4/conf/all/rp_filter", "1");
    let (blue, rules) = (spread(lab, Family::V4), || node.netns.run("ip -4 rule"));
    let (_producers, untouched) =
        (["one", "two"].map(|name| healthy(lab, &node, name, &blue)), rules());
    let _down = lab.resolver(&node, "down", &[&blue]);
    let _agent = lab.agent(&node).start();
    wait_for_reasons(
        lab,
        &[("down", "ProbeFailed"), ("one", "ProbeSucceeded"), ("two", "ProbeSucceeded")],
    );
    until_eq(rules, untouched);
}

fn an_api_outage_undoes_nothing_known_of_health_and_own_probes_still_steer() {
    let lab = &Lab::start(crate::harness::BINARY);
    let nodes = ["node-a", "node-b"].map(|name| lab.node(name));
    let blue = spread(lab, V6);
    let (sick, (_well, check)) =
        (lab.resolver(&nodes[0], "sick", &[&blue]), healthy(lab, &nodes[0], "well", &blue));
    let near = lab.consumer(&nodes[0], "near", &blue);
    // So many that some would draw the sick one, if both were alike.
    let far: Vec<_> =
        (0..8).map(|number| lab.consumer(&nodes[1], &format!("far{number}"), &blue)).collect();
    let agents = nodes.each_ref().map(|node| lab.agent(node).start());
    wait_for_reasons(lab, &[("sick", "ProbeFailed"), ("well", "ProbeSucceeded")]);
    wait_for_producers(&agents[1], &[("well", false)]);

    lab.control_plane.kill();
    // A report counts for a minute.
    std::thread::sleep(std::time::Duration::from_secs(65));
    let queries = Traffic::from_new_ports(&near, blue.frontend);
    assert_eq!(queries.next(40), ["well"]);
    far.iter().for_each(|web| assert_eq!(web.ask(blue.frontend).producer, "well"));

    drop(check);
    let _check = sick.pass_check(HEALTH_PORT);
    until_eq(|| queries.next(40), ["sick"]);
    queries.assert_none_lost();
}

fn a_producer_without_an_interface_is_skipped(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = spread(lab, V6);
    let (gone, _check) = healthy(lab, &node, "gone", &blue);
    let _draining = lab.resolver(&node, "draining", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    let agent = lab.agent(&node).start();
    wait_for_producers(&agent, &[("draining", true), ("gone", false)]);

    // The kernel does this alone.
    drop(agent);
    gone.unplug();
    assert_eq!(Traffic::udp(&web, blue.frontend).next(20), ["draining"]);

    let _agent = lab.agent(&node).start();
    wait_for_reasons(lab, &[("draining", "ProbeFailed"), ("gone", "ProbeUnavailable")]);
    assert_eq!(web.ask(blue.frontend).producer, "draining");
}

fn a_report_that_nobody_renews_is_removed(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = spread(lab, V6);
    let elsewhere = objects::attachment("resolver", &lab::resolvers_vpc(), "node-z");
    for (name, age) in [("abandoned", 11), ("late", 2)] {
        let renewed = Timestamp::now() - age.minutes();
        lab.api.apply(&objects::report(
            name,
            &blue.endpoints[0],
            &[(&elsewhere, "Healthy")],
            renewed,
        ));
    }
    let _agent = lab.agent(&node).start();
    until_eq(
        || reports(lab).iter().map(|it| it["metadata"]["name"].clone()).collect::<Vec<_>>(),
        ["late"],
    );
}
