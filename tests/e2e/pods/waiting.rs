//! `serviceroute wait pod/NAME`

use lab::objects::Object;
use lab::pods::route;
use lab::{Family::V4, Lab, Relay};
use serde_json::json;

use crate::harness::scenarios;
use crate::probes::outcome;

scenarios! {
    [Root] => wait_ends_once_the_node_enforces_a_pods_labels_and_not_before;
}

fn wait_ends_once_the_node_enforces_a_pods_labels_and_not_before(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let (resolver, web) = (lab.pod(&node, "dns/resolver").serving(), lab.pod(&node, "pool/web"));
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    let route =
        route("dns", "dns/resolver").set("/spec/from/podSelector/matchLabels/tenant", "blue");
    lab.api.apply(&route.set(
        "/spec/from/namespaceSelector/matchExpressions",
        json!([{"key": "closed", "operator": "DoesNotExist"}]),
    ));
    let relay = Relay::to(lab.control_plane.address);
    let kubeconfig = lab.control_plane.kubeconfig_with(relay.address, json!({"token": "agent"}));
    let agent = lab.pod_agent(&node).kubeconfig(kubeconfig).start();
    let wait = |arguments: &str| {
        let mut command = lab.serviceroute();
        command.args(["wait", "-n", "pool", "--admin-addr", &agent.admin.address]);
        outcome(command.args(arguments.split(' ')).env("NODE_NAME", "node-a"))
    };
    assert_eq!(
        wait("pod/web"),
        (0, "no route selects pool/web, and its node gives it none\n".into())
    );
    assert_eq!(
        [wait("pod/web --require-routes").0, wait("pod/none").0, wait("pod/web --for delete").0],
        [1, 2, 2]
    );

    let namespace = Object::new("v1", "Namespace", "pool");
    for (object, labels, has_route) in [
        (web.object(), json!({"tenant": "blue"}), true),
        (&namespace, json!({"closed": "true"}), false),
        (&namespace, json!({"closed": null}), true),
        (web.object(), json!({"tenant": "green"}), false),
    ] {
        relay.set_held(true);
        lab.api.patch(object, "", json!({"metadata": {"labels": labels}}));
        let (status, output) = wait("pod/web --timeout 1s");
        assert!(status == 1 && output.contains("node-a: its node has not applied"), "{output}");
        relay.set_held(false);
        assert_eq!(wait("pod/web").0, 0);
        assert_eq!(web.try_ask(V4.frontend()).is_ok(), has_route);
    }
}
