//! A pod has its own routes, and never another's or those that it has lost.

use lab::dns::{self, WHOAMI};
use lab::objects::Object;
use lab::pods::route;
use lab::{Agent, Family, Family::V4, Lab, Node, PATIENCE, Pod, until};
use serde_json::json;

use super::with_runtime;
use crate::harness::scenarios;

scenarios! {
    [Root] =>
        a_relabelled_and_deleted_pod_regains_nothing_at_a_restart,
        a_static_pod_needs_no_mirror,
        a_claim_to_be_a_mirror_changes_no_other_pods_routes,
        a_terminating_pods_routes_do_not_pass_to_the_heir_of_its_address;
}

/// One node with a resolver, and a route to it for pods labelled `dns=yes`.
fn labelled(lab: &Lab) -> (Node, Pod) {
    let node = lab.pod_node("node-a");
    let resolver = lab.pod(&node, "dns/resolver").serving();
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    let route = route("dns", "dns/resolver").set("/spec/from/podSelector/matchLabels/dns", "yes");
    lab.api.apply_all([route, Object::new("v1", "Namespace", "shop")]);
    (node, resolver)
}

fn running(lab: &Lab, node: &Node, key: &str, adjust: impl FnOnce(Object) -> Object) -> Pod {
    let pod = lab.starting_pod(node, key, adjust);
    lab.api.set_status(pod.object());
    pod
}

fn selected(pod: Object) -> Object {
    pod.label("dns", "yes")
}

/// Makes a change to pods, and waits until the agent has applied that many events.
fn apply(agent: &Agent, events: f64, change: impl FnOnce()) {
    let seen = || agent.metric(r#"serviceroute_events_total{kind="Pod"}"#);
    let before = seen();
    change();
    until(seen, |&now| now >= before + events);
    lab::until_eq(|| agent.metric("workqueue_depth"), 0.0);
}

fn a_relabelled_and_deleted_pod_regains_nothing_at_a_restart(lab: &Lab) {
    let (node, resolver) = labelled(lab);
    let [web, kept] = ["shop/web", "shop/kept"].map(|key| running(lab, &node, key, selected));
    let sandboxes = [&resolver.sandbox, &web.sandbox, &kept.sandbox];
    let (agent, plugin, runtime) = with_runtime(lab, &node, &sandboxes);
    web.ask(V4.frontend());
    apply(&agent, 2.0, || {
        lab.api.patch(web.object(), "", json!({"metadata": {"labels": {"dns": null}}}));
        lab.api.delete(web.object());
    });
    let check = |agent: &Agent| {
        crate::probes::let_writes_settle(std::slice::from_ref(agent));
        kept.ask(V4.frontend());
        assert!(web.try_ask(V4.frontend()).is_err());
    };
    check(&agent);

    drop(plugin);
    let _plugin = runtime.accept(&sandboxes);
    check(&agent);

    drop(agent);
    let (agent, _plugin, _runtime) = with_runtime(lab, &node, &sandboxes);
    check(&agent);
}

fn a_static_pod_needs_no_mirror(lab: &Lab) {
    let (node, resolver) = labelled(lab);
    let mut web = running(lab, &node, "shop/web", selected);
    lab.api.delete(web.object());
    let source = json!({"kubernetes.io/config.source": "file"});
    web.sandbox.pod = web.sandbox.pod.clone().set("/metadata/annotations", source);
    let _agent = with_runtime(lab, &node, &[&resolver.sandbox, &web.sandbox]);
    web.ask(V4.frontend());
}

fn a_claim_to_be_a_mirror_changes_no_other_pods_routes(lab: &Lab) {
    let (node, resolver) = labelled(lab);
    let web = running(lab, &node, "shop/web", selected);
    let stranger = running(lab, &node, "shop/stranger", |pod| pod);
    let mirror = |name: &str, of: &Pod| {
        let pod = lab::builtin::pod(&format!("shop/{name}"), &[]).without("/status");
        pod.set("/metadata/annotations", json!({"kubernetes.io/config.mirror": of.object().uid()}))
    };
    let impostors = [mirror("x", &web), selected(mirror("y", &stranger))];
    let check = |agent: &Agent| {
        let assert_unchanged = || {
            web.ask(V4.frontend());
            assert!(stranger.try_ask(V4.frontend()).is_err());
        };
        assert_unchanged();
        apply(agent, 2.0, || impostors.iter().for_each(|pod| lab.api.delete(pod)));
        assert_unchanged();
        apply(agent, 2.0, || lab.api.apply_all(impostors.clone()));
        assert_unchanged();
    };
    lab.api.apply_all(impostors.clone());
    check(&lab.pod_agent(&node).start());
    check(&with_runtime(lab, &node, &[&resolver.sandbox, &web.sandbox, &stranger.sandbox]).0);
}

fn a_terminating_pods_routes_do_not_pass_to_the_heir_of_its_address(lab: &Lab) {
    let (node, _resolver) = labelled(lab);
    let web = running(lab, &node, "shop/web", selected);
    let agent = lab.pod_agent(&node).start();
    apply(&agent, 1.0, || _ = lab.api.request("DELETE", &web.object().path(), None).unwrap());
    web.ask(V4.frontend());
    web.unplug();

    let heir = lab.starting_pod(&node, "other/heir", |pod| pod);
    for address in Family::BOTH.map(|family| web.address(family)) {
        heir.netns.ip(&format!("address add {address} dev eth0"));
        node.netns.ip(&format!("route add {address} dev {}", heir.interface));
    }
    let ask = || {
        let socket = heir.bind((web.address(V4), 0).into());
        socket.connect(V4.frontend()).and_then(|()| dns::ask(&socket, WHOAMI, PATIENCE / 100))
    };
    let relabel = |pod: &Pod, labels| {
        apply(&agent, 1.0, || {
            lab.api.patch(pod.object(), "", json!({"metadata": {"labels": labels}}))
        });
    };
    relabel(&web, json!({"touched": "yes"}));
    assert!(ask().is_err());

    lab.api.set_status(&heir.object().clone().set("/status", &web.object()["status"]));
    relabel(&heir, json!({"dns": "yes"}));
    lab::eventually(ask);
}
