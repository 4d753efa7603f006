//! What agents write back: the `Accepted` condition, its Event and acknowledgments.

use jiff::{Timestamp, ToSpan};
use lab::objects::{Object, policy};
use lab::{Agent, Family::V6, Lab, run, until, until_eq};
use serde_json::{Value, json};

use crate::harness::scenarios;
use crate::probes::{accepted, let_writes_settle};

scenarios! {
    [Root] =>
        the_verdict_is_written_with_an_event_and_other_conditions_stay,
        our_own_write_causes_no_reconcile_and_no_further_write,
        each_node_acknowledges_its_own_routes,
        agents_keep_each_others_entries_in_any_order,
        an_acknowledgment_is_renewed_and_is_not_ready_without_its_routes,
        a_shorter_ttl_shortens_the_entries_of_an_earlier_agent,
        twenty_agents_write_one_verdict_between_them;
}

fn acknowledgments(lab: &Lab, policy: &Object) -> Vec<Value> {
    lab.api.get(policy)["status"]["nodes"].as_array().cloned().unwrap_or_default()
}

fn writes(agents: &[Agent], labels: &str) -> f64 {
    agents
        .iter()
        .map(|it| it.metric(&format!("serviceroute_status_writes_total{{{labels}}}")))
        .sum()
}

fn the_verdict_is_written_with_an_event_and_other_conditions_stay(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let [policy, _] = &blue.policies;
    let theirs = json!({
        "type": "Billed", "status": "True", "reason": "Paid", "message": "",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    lab.api.patch(policy, "/status", json!({"status": {"conditions": [theirs]}}));
    let _agent = lab.agent(&node).start();
    until_eq(|| accepted(lab, policy)["status"].clone(), "True");

    lab.api.delete(&blue.endpoints[0]);
    until_eq(|| accepted(lab, policy)["reason"].clone(), "EndpointNotFound");
    let status = lab.api.get(policy)["status"].take();
    assert_eq!((&status["observedGeneration"], &status["conditions"][0]), (&json!(1), &theirs));
    let events = || lab.api.list("/apis/events.k8s.io/v1/namespaces/blue/events");
    let is_warning =
        |event: &Value| event["regarding"]["uid"] == policy.uid() && event["type"] == "Warning";
    until(events, |events| events.iter().any(is_warning));
}

fn our_own_write_causes_no_reconcile_and_no_further_write(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _workloads = [lab.resolver(&node, "resolver", &[&blue]), lab.consumer(&node, "web", &blue)];
    let agents = [lab.agent(&node).start()];

    until_eq(|| writes(&agents, r#"result="success""#), 4.0);
    let_writes_settle(&agents);
    assert_eq!(writes(&agents, r#"result="success""#), 4.0);
    assert_eq!(agents[0].metric("workqueue_adds_total"), 0.0);
}

fn each_node_acknowledges_its_own_routes(lab: &Lab) {
    let nodes = ["node-a", "node-b", "node-c"].map(|name| lab.node(name));
    let _agents = nodes.each_ref().map(|node| lab.agent(node).start());
    let blue = lab.tenant("blue", 1, V6);
    let [policy, _] = &blue.policies;
    let _resolver = lab.resolver(&nodes[0], "resolver", &[&blue]);
    let web = lab.consumer(&nodes[1], "web", &blue);

    let entries = until(|| acknowledgments(lab, policy), |entries| entries.len() == 2);
    run(lab.serviceroute().args(["wait", &policy.key()]));
    let of_b =
        |entries: &[Value]| entries.iter().find(|it| it["nodeName"] == "node-b").cloned().unwrap();
    assert_eq!(of_b(&entries)["policyUID"], policy.uid());

    // A consumer on a third node costs the second no write.
    let before = of_b(&acknowledgments(lab, policy));
    let _other = lab.consumer(&nodes[2], "other", &blue);
    run(lab.serviceroute().args(["wait", &policy.key()]));
    let entries = acknowledgments(lab, policy);
    assert_eq!((entries.len(), of_b(&entries)), (3, before));

    lab.api.delete(&web.attachment);
    until_eq(|| acknowledgments(lab, policy).len(), 2);
    lab.api.patch(policy, "", json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    lab.api.delete(policy);
    until_eq(|| acknowledgments(lab, policy).len(), 0);
}

fn agents_keep_each_others_entries_in_any_order(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.node(name));
    let blue = lab.tenant("blue", 1, V6);
    let [policy, _] = &blue.policies;
    let _workloads =
        [lab.resolver(&nodes[0], "resolver", &[&blue]), lab.consumer(&nodes[1], "web", &blue)];
    let agents = nodes.each_ref().map(|node| lab.agent(node).start());
    until_eq(|| writes(&agents, r#"kind="acknowledgment",result="success""#), 4.0);

    let mut entries = acknowledgments(lab, policy);
    let foreign = |node, end: Timestamp| {
        Object(entries[0].clone()).set("/nodeName", node).set("/validUntil", end).0
    };
    let [dead, late] = [("dead", 11), ("late", 1)]
        .map(|(node, age)| foreign(node, Timestamp::now() - age.minutes()));
    entries.reverse();
    entries.insert(0, late);
    lab.api.patch(
        policy,
        "/status",
        json!({"status": {"nodes": ([&[dead], &entries[..]].concat())}}),
    );

    until_eq(|| acknowledgments(lab, policy), entries.clone());
    let_writes_settle(&agents);
    assert_eq!(writes(&agents, r#"kind="acknowledgment",result="success""#), 5.0);
}

fn an_acknowledgment_is_renewed_and_is_not_ready_without_its_routes(lab: &Lab) {
    let node = lab.node("node-a");
    let _agent = lab.agent(&node).flag("--ack-ttl=5s").start();
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    let entry = || acknowledgments(lab, &blue.policies[0]).pop().unwrap_or_default();

    let first = until(entry, |entry| entry["ready"] == true);
    let renewed = until(entry, |entry| entry["validUntil"].as_str() > first["validUntil"].as_str());
    assert_eq!(renewed["inputDigest"], first["inputDigest"]);

    web.unplug();
    until(entry, |entry| entry["ready"] == false);
    let wait = lab.serviceroute().args(["wait", "blue/dns-udp", "--timeout=1s"]).output().unwrap();
    let said = String::from_utf8([wait.stdout, wait.stderr].concat()).unwrap();
    assert!(wait.status.code() == Some(1) && said.contains("node-a"), "{said}");
}

fn a_shorter_ttl_shortens_the_entries_of_an_earlier_agent(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _workloads = [lab.resolver(&node, "resolver", &[&blue]), lab.consumer(&node, "web", &blue)];
    let entry = || acknowledgments(lab, &blue.policies[0]).pop().unwrap_or_default();
    let earlier = lab.agent(&node).flag("--ack-ttl=1h").start();
    let long = until(entry, |entry| entry["ready"] == true);
    drop(earlier);

    let _agent = lab.agent(&node).flag("--ack-ttl=5m").start();
    until(entry, |entry| entry["validUntil"].as_str() < long["validUntil"].as_str());
}

fn twenty_agents_write_one_verdict_between_them(lab: &Lab) {
    let nodes: Vec<_> = (1..=20).map(|number| lab.node(&format!("node-{number}"))).collect();
    let agents: Vec<_> = nodes.iter().map(|node| lab.agent(node).start()).collect();
    let endpoint = lab::objects::endpoint("blue/dns", V6.service(1));
    let policy = lab.api.apply(&policy("dns", &endpoint));
    until_eq(|| accepted(lab, &policy)["reason"].clone(), "EndpointNotFound");
    lab.api.apply(&endpoint);
    until_eq(|| accepted(lab, &policy)["reason"].clone(), "Accepted");

    let_writes_settle(&agents);
    assert_eq!(writes(&agents, r#"result="success""#), 2.0);
    let attempts = writes(&agents, r#"kind="condition""#);
    let_writes_settle(&agents);
    assert_eq!(writes(&agents, r#"kind="condition""#), attempts);
}
