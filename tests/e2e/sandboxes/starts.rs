//! No container of a pod runs before it is confined.

use lab::objects::Object;
use lab::{Family, Lab, Pod, Process, eventually, until};

use super::{Egress, Escapes, far_away, read_once};
use crate::harness::scenarios;
use crate::pods::with_runtime;

scenarios! {
    [Root, Program("nft")] =>
        a_pod_is_confined_and_named_from_its_first_packet,
        the_gate_waits_and_says_why_until_the_dataplane_answers;
    [Root] =>
        a_start_fails_if_the_pod_cannot_be_confined,
        a_pod_that_requires_the_agent_does_not_start_in_an_unknown_namespace;
}

fn a_pod_is_confined_and_named_from_its_first_packet(lab: &Lab) {
    let egress = Egress::new(lab, None);
    let (node, listener) = (&egress.nodes[0], egress.listen());
    let (_agent, mut plugin, _runtime) =
        with_runtime(lab, node, &[&egress.gateway.sandbox, &egress.resolver.sandbox]);
    for (number, family) in Family::BOTH.into_iter().cycle().take(10).enumerate() {
        let pod = lab.starting_pod(node, &format!("sandboxes/job-{number}"), |pod| pod);
        plugin.run(&pod.sandbox);
        let _client = pod.connect(far_away(family, 443), lab::PATIENCE / 4).unwrap();
        let escapes = Escapes::on(node, &pod.interface);
        pod.try_ask(far_away(family, 123)).unwrap_err();
        let header =
            String::from_utf8_lossy(&read_once(&listener.accept().unwrap().0)).into_owned();
        assert!(
            header.contains(pod.object().name()) && header.contains(&pod.object().uid()),
            "{header}"
        );
        assert_eq!(escapes.count(), 0);
    }
}

fn the_gate_waits_and_says_why_until_the_dataplane_answers(lab: &Lab) {
    let mut egress = Egress::new(lab, None);
    let [confined, free] = ["sandboxes/job", "shop/web"].map(|key| lab.pod(&egress.nodes[1], key));
    let start = |pod: &Pod| {
        pod.netns.enter(|| Process::spawn(lab.serviceroute().arg("gate"), lab.path("gate.log")))
    };
    let mut gates = [&confined, &free].map(start);
    for gate in &gates {
        until(|| gate.log(), |log| log.contains("has not confined this pod"));
    }
    assert_eq!(egress.outsides[1].leaks_to([192, 0, 0, 8].into()), 0);

    egress.restart(&[]);
    assert!(eventually(|| gates[0].exit_status().ok_or("it waits")).success());
    confined.ask(far_away(Family::V6, 53));
    egress.agents.clear();
    let mut again = start(&confined);
    assert!(eventually(|| again.exit_status().ok_or("it waits")).success());
    assert_eq!(gates[1].exit_status(), None);
}

fn a_start_fails_if_the_pod_cannot_be_confined(lab: &Lab) {
    let egress = Egress::new(lab, None);
    let node = &egress.nodes[1];
    let (agent, mut plugin, _runtime) = with_runtime(lab, node, &[]);
    let [confined, free] = ["sandboxes/job", "egress/other"].map(|key| {
        let pod = lab.starting_pod(node, key, |pod| pod);
        node.netns.ip(&format!("link add net1 link eth0 netns {} type macvlan", pod.netns.path()));
        pod
    });
    plugin.run(&free.sandbox);
    let refusal = plugin.try_run(&confined.sandbox).unwrap_err();
    assert!(refusal.contains("cannot be confined") && refusal.contains("net1"), "{refusal}");
    let counts = ["pod_starts_failed_total", "pods_unconfined"]
        .map(|name| agent.metric(&format!("serviceroute_{name}")));
    assert_eq!(counts, [1.0; 2]);
    until(
        || crate::probes::outcome(lab.serviceroute().arg("status")),
        |(status, said)| *status == 1 && said.contains("sandboxes/job") && said.contains("net1"),
    );

    // The kubelet tries again.
    plugin.stop(&confined.sandbox);
    confined.netns.ip("link delete net1");
    plugin.run(&confined.sandbox);
    assert_eq!(agent.metric("serviceroute_pods_confined"), 1.0);
}

fn a_pod_that_requires_the_agent_does_not_start_in_an_unknown_namespace(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let (_agent, mut plugin, _runtime) = with_runtime(lab, &node, &[]);
    let mut sandbox = lab.starting_pod(&node, "shop/web", |pod| pod);
    let namespace = format!("unheard-of-{}", fastrand::u32(..));
    let annotation =
        serde_json::json!({"required-plugins.noderesource.dev": r#"["serviceroute"]"#});
    sandbox.sandbox.pod = sandbox
        .object()
        .clone()
        .set("/metadata/namespace", &namespace)
        .set("/metadata/annotations", annotation);
    let refusal = plugin.try_run(&sandbox.sandbox).unwrap_err();
    assert!(refusal.contains("does not know yet"), "{refusal}");
    lab.api.apply(&Object::new("v1", "Namespace", &namespace));
    eventually(|| plugin.try_run(&sandbox.sandbox));
}
