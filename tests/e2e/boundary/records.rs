//! The ServiceRouteNodes, by which agents know each other.

use lab::objects::{self, Object};
use lab::{Family::V4, Lab, until_eq};
use serde_json::json;

use super::record;
use crate::harness::{BINARY, scenarios};
use crate::probes::let_writes_settle;
use crate::site::{Site, Source};

scenarios! {
    [Root] =>
        an_agent_hears_of_another_node_only_when_its_record_changes,
        a_node_that_replaces_another_gets_its_address,
        an_agent_may_publish_only_its_own_nodes_record;
}

fn an_agent_hears_of_another_node_only_when_its_record_changes(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let events = || {
        ["Node", "ServiceRouteNode"].map(|kind| {
            site.agents[0].metric(&format!(r#"serviceroute_events_total{{kind="{kind}"}}"#))
        })
    };
    until_eq(events, [1.0, 2.0]);
    let other = Object::new("v1", "Node", "node-b");
    lab.api.patch(&other, "/status", json!({"status": {"nodeInfo": {"kubeletVersion": "v2"}}}));
    lab.api.patch(
        &other,
        "",
        json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "east"}}}),
    );
    until_eq(|| lab.api.get(&record("node-b"))["spec"]["zone"].take(), "east");
    let_writes_settle(&site.agents);
    assert_eq!(events(), [1.0, 3.0]);

    lab.api.delete(&record("node-b"));
    let restored = lab::eventually(|| lab.api.request("GET", &record("node-b").path(), None));
    assert_eq!(
        restored["metadata"]["ownerReferences"][0]["uid"],
        lab.api.get(&other)["metadata"]["uid"]
    );
}

/// The old node's record lingers, with a key that nobody has any more.
fn a_node_that_replaces_another_gets_its_address(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    let key = json!({"publicKey": "CQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQk=", "port": 8480});
    let old = lab.api.apply(
        &record("old").set("/spec", json!({"addresses": [site.nodes[0].address], "keys": [key]})),
    );
    // Times are stored in whole seconds.
    std::thread::sleep(std::time::Duration::from_secs(1));
    site.start(&[]);
    let (_producer, web) = (site.producer(0, "resolver"), site.consumer(1, "web"));
    site.settle();
    web.ask(V4.frontend());
    lab.api.delete(&old);
    let_writes_settle(&site.agents);
    web.ask(V4.frontend());
}

fn an_agent_may_publish_only_its_own_nodes_record() {
    let lab = &Lab::start(BINARY);
    let node = lab.pod_node("node-a");
    let account =
        lab.api.apply(&Object::new("v1", "ServiceAccount", "serviceroute-system/serviceroute"));
    let pod = lab::builtin::pod("serviceroute-system/agent", &[])
        .set("/spec/serviceAccountName", account.name());
    let pod = lab.api.apply(&pod.without("/status"));
    lab.api.apply_all(objects::read(&lab::repository().join("config/pods/admission.yaml")));
    let request = json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod.name()}}});
    let answer =
        lab.api.request("POST", &(account.path() + "/token"), Some(("application/json", &request)));
    let token = answer.unwrap()["status"]["token"].as_str().unwrap().to_owned();

    let write = |token: &str, node| {
        let record = record(node).set("/spec/addresses", ["10.0.0.1"]);
        lab.api.as_account(token).try_apply(&record).map(drop).map_err(|refusal| refusal.code)
    };
    // The API server takes a moment to load a policy.
    until_eq(|| write(&token, "node-b"), Err(403));
    assert_eq!([write("agent", "node-a"), write(&token, "node-a")], [Err(403), Ok(())]);

    let kubeconfig = lab.control_plane.kubeconfig(&token);
    let _agent = lab.pod_agent(&node).kubeconfig(kubeconfig).start();
    assert_eq!(lab.api.get(&record("node-a"))["spec"]["addresses"], json!([node.address]));
}
