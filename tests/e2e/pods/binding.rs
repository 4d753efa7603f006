//! Finding a pod's interface, and trusting nothing that the pod says.

use lab::nri::{self, Sandbox};
use lab::objects::Object;
use lab::pods::route;
use lab::{Family, Family::V4, Lab, PATIENCE, Traffic, Wire, dns, until, until_eq};

use super::with_runtime;
use crate::frames::Segment;
use crate::harness::{BINARY, scenarios};
use crate::probes::packets;

scenarios! {
    [Root] =>
        a_new_pods_first_query_is_answered_from_either_node,
        without_nri_a_pod_is_found_by_its_addresses,
        a_recreated_sandbox_is_bound_anew,
        a_status_that_was_out_of_date_leaves_no_pod_on_anothers_veth,
        a_pod_that_takes_anothers_address_gains_nothing_and_takes_nothing_away,
        a_pod_without_a_veth_starts_and_is_explained,
        a_malformed_frame_costs_no_pod_and_no_packet,
        a_pod_is_not_held_for_an_api_server_that_is_down,
        it_needs_none_of_the_platforms_crds_and_writes_nothing_for_a_pod,
        an_attachments_source_is_checked_on_request;
    [Root, Program("tc"), Program("nft")] => a_route_bypasses_filters_that_drop_everything_else;
}

fn a_new_pods_first_query_is_answered_from_either_node(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
    let resolver = lab.pod(&nodes[0], "dns/resolver").serving();
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    lab.api.apply_all([route("dns", "dns/resolver"), Object::new("v1", "Namespace", "shop")]);
    let mut agents = nodes.each_ref().map(|node| with_runtime(lab, node, &[]));
    for (number, family) in Family::BOTH.repeat(2).into_iter().enumerate() {
        let web = lab.starting_pod(&nodes[number / 2], &format!("shop/web-{number}"), |pod| pod);
        agents[number / 2].1.run(&web.sandbox);
        let answer = web.ask(family.frontend());
        assert_eq!(
            (answer.service, answer.client.ip()),
            (resolver.backend(family), web.address(family))
        );
    }
    assert_eq!(agents[1].0.metric("serviceroute_pod_start_held_seconds_count"), 2.0);
    assert_eq!(agents[1].0.metric(r#"serviceroute_pods_served{route="dns"}"#), 2.0);
    assert_eq!(agents[1].0.metric(r#"serviceroute_route_flows_total{route="dns"}"#), 2.0);
    for direction in ["request", "reply"] {
        let packets = format!(r#"serviceroute_route_packets_total{{direction="{direction}"}}"#);
        assert_eq!(agents[1].0.metric(&packets), 2.0);
    }
}

/// One node with a resolver, and a route to it for the namespace `shop`.
fn shop(lab: &Lab) -> (lab::Node, lab::Pod) {
    let node = lab.pod_node("node-a");
    let resolver = lab.pod(&node, "dns/resolver").serving();
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    let route = route("dns", "dns/resolver")
        .set("/spec/from/namespaceSelector/matchLabels/kubernetes.io~1metadata.name", "shop");
    lab.api.apply_all([route, Object::new("v1", "Namespace", "shop")]);
    (node, resolver)
}

fn without_nri_a_pod_is_found_by_its_addresses(lab: &Lab) {
    let (node, _resolver) = shop(lab);
    let agent = lab.pod_agent(&node).start();
    assert_eq!(agent.metric("serviceroute_nri_connected"), 0.0);
    assert!(agent.process.log().contains("first packets may come before its routes"));
    let [routed, bridged] =
        ["shop/routed", "shop/bridged"].map(|key| lab.starting_pod(&node, key, |pod| pod));
    bridged.join_bridge("cni0");
    for web in [&routed, &bridged] {
        lab.api.set_status(web.object());
        agent.wait_for_pod(web, 1);
        Family::BOTH.into_iter().for_each(|family| drop(web.ask(family.frontend())));
    }
}

fn a_status_that_was_out_of_date_leaves_no_pod_on_anothers_veth(lab: &Lab) {
    let (node, _resolver) = shop(lab);
    let [web, heir] = ["shop/web", "other/heir"].map(|key| lab.starting_pod(&node, key, |pod| pod));
    lab.api.set_status(&web.object().clone().set("/status", &heir.object()["status"]));
    let _agent = lab.pod_agent(&node).start();
    [&web, &heir].into_iter().for_each(|pod| lab.api.set_status(pod.object()));
    lab::eventually(|| web.try_ask(V4.frontend()));
    assert!(heir.try_ask(V4.frontend()).is_err());
}

fn a_recreated_sandbox_is_bound_anew(lab: &Lab) {
    let (node, _resolver) = shop(lab);
    let old = lab.pod(&node, "shop/web");
    let (_agent, mut plugin, _runtime) = with_runtime(lab, &node, &[&old.sandbox]);
    old.ask(V4.frontend());
    plugin.stop(&old.sandbox);
    assert!(old.try_ask(V4.frontend()).is_err());
    let new = lab.starting_pod(&node, "shop/web", |pod| pod);
    plugin.run(&new.sandbox);
    plugin.stop(&old.sandbox);
    assert_eq!(new.ask(V4.frontend()).client.ip(), new.address(V4));
    assert!(old.try_ask(V4.frontend()).is_err());
}

fn a_pod_that_takes_anothers_address_gains_nothing_and_takes_nothing_away(lab: &Lab) {
    let (node, resolver) = shop(lab);
    let [web, liar, stranger] =
        ["shop/web", "shop/liar", "other/stranger"].map(|key| lab.pod(&node, key));
    let agent = lab.pod_agent(&node).start();
    for family in Family::BOTH {
        let forged = Segment::Udp.frame(
            [(web.address(family), 4000).into(), family.frontend()],
            &dns::question(dns::WHOAMI),
        );
        [&liar, &stranger].into_iter().for_each(|pod| Wire::open(&pod.netns, "eth0").send(&forged));
        for victim in [&web, &resolver] {
            stranger.netns.ip(&format!("address add {} dev eth0", victim.address(family)));
        }
    }
    until_eq(|| packets(&agent, "bad_source"), 2.0);
    assert_eq!(packets(&agent, "request"), 0.0);

    // Nor does it fool an agent that has never seen these pods.
    drop(agent);
    node.netns
        .enter(|| lab::run(lab.serviceroute().args(["cleanup", "--pin-dir"]).arg(node.pin_dir())));
    let _agent = lab.pod_agent(&node).start();
    for family in Family::BOTH {
        assert_eq!(web.ask(family.frontend()).producer, "resolver");
        assert!(stranger.try_ask(family.frontend()).is_err());
    }
}

fn a_pod_without_a_veth_starts_and_is_explained(lab: &Lab) {
    let (node, _resolver) = shop(lab);
    let (agent, mut plugin, _runtime) = with_runtime(lab, &node, &[]);
    let web = lab.starting_pod(&node, "shop/web", |pod| pod);
    web.unplug();
    web.netns
        .ip(&format!("link add eth0 up type bridge\naddress add {} dev eth0", web.address(V4)));
    plugin.run(&web.sandbox);
    let own = agent.pod_routes().into_iter().find(|it| it["consumer"] == "shop/web").unwrap();
    assert!(own["why"].as_str().unwrap().contains("macvlan, ipvlan and SR-IOV"), "{own}");
    assert_eq!(
        agent.metric(r#"serviceroute_pods_unserved{route="dns",reason="NotInstalled"}"#),
        1.0
    );
    let status =
        || String::from_utf8(lab.serviceroute().arg("status").output().unwrap().stdout).unwrap();
    until(status, |text| text.contains("routes of dns carry nothing: no veth"));
}

fn a_malformed_frame_costs_no_pod_and_no_packet(lab: &Lab) {
    let (node, _resolver) = shop(lab);
    let web = lab.pod(&node, "shop/web");
    let (agent, mut plugin, runtime) = with_runtime(lab, &node, &[&web.sandbox]);
    let traffic = Traffic::from_new_ports(&web, V4.frontend());
    plugin.call("StateChange", &[0xff; 9]);
    plugin.call("NotInventedYet", b"anything");
    plugin.send(&nri::piece(&[0xff; 16]));
    let mut plugin = runtime.accept(&[&web.sandbox]);
    assert_eq!(agent.metric("serviceroute_nri_malformed_frames_total"), 2.0);
    let new = lab.starting_pod(&node, "shop/new", |pod| pod);
    plugin.run(&new.sandbox);
    new.ask(V4.frontend());
    traffic.assert_none_lost();
}

fn a_pod_is_not_held_for_an_api_server_that_is_down() {
    let lab = &Lab::start(BINARY);
    let (node, _resolver) = shop(lab);
    let (agent, mut plugin, _runtime) = with_runtime(lab, &node, &[]);
    let web = lab.starting_pod(&node, "shop/web", |pod| pod);
    lab.control_plane.kill();
    plugin.run(&web.sandbox);
    web.ask(V4.frontend());
    // Of this one's namespace the agent has never heard.
    plugin.run(&Sandbox {
        pod: web.object().clone().set("/metadata/namespace", "new"),
        namespace_file: "/absent".into(),
        id: "new".into(),
    });
    assert_eq!(agent.process.logged("a pod starts before the agent knows its routes").len(), 1);
}

fn it_needs_none_of_the_platforms_crds_and_writes_nothing_for_a_pod() {
    let lab = &Lab::without_crds(BINARY);
    let crds = lab::objects::read(&lab::repository().join("crds/owned.yaml"));
    lab.install(crds.into_iter().filter(|crd| crd["spec"]["group"] == "serviceroute.dev"));
    let (node, _resolver) = shop(lab);
    let (agent, mut plugin, _runtime) = with_runtime(lab, &node, &[]);
    lab::run(lab.serviceroute().args(["wait", "csvcroute/dns"]));
    until_eq(|| agent.metric(r#"serviceroute_status_writes_total{kind="condition"}"#), 1.0);
    let leases = || agent.metric("serviceroute_lease_writes_total");
    let (before, started) = (leases(), std::time::Instant::now());

    let events = || agent.metric(r#"serviceroute_events_total{kind="Pod"}"#);
    let seen = events();
    lab.api
        .apply(&lab::builtin::pod("shop/elsewhere", &["10.9.0.2"]).set("/spec/nodeName", "node-b"));
    let web = lab.starting_pod(&node, "shop/web", |pod| pod);
    plugin.run(&web.sandbox);
    web.ask(V4.frontend());
    crate::probes::let_writes_settle(std::slice::from_ref(&agent));
    assert_eq!(events(), seen + 1.0, "it watches another node's pods");
    assert_eq!(agent.metric("serviceroute_status_writes_total"), 1.0);
    assert!(leases() - before <= (started.elapsed().as_secs_f64() / 25.0).round());
    assert!(lab::run(lab.serviceroute().arg("plan")).contains("shop/elsewhere"));
}

fn an_attachments_source_is_checked_on_request(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V4);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    for (flags, outcome, port) in
        [("--requeue=exact", "request", 4000), ("--check-sources", "bad_source", 4001)]
    {
        let agent = lab.agent(&node).flag(flags).start();
        let forged = Segment::Udp.frame([([10, 0, 0, 9], port).into(), blue.frontend], b"");
        Wire::open(&web.netns, "eth0").send(&forged);
        until_eq(|| packets(&agent, outcome), 1.0);
        web.ask(blue.frontend);
    }
}

fn a_route_bypasses_filters_that_drop_everything_else(lab: &Lab) {
    let (node, resolver) = shop(lab);
    let web = lab.pod(&node, "shop/web");
    // A CNI's program is there before the agent hooks a pod.
    let guarded = lab.pod(&node, "shop/guarded");
    let _dropper = node.netns.enter(|| crate::hook::drop_everything(&guarded.interface, true));
    let _agent = lab.pod_agent(&node).start();
    guarded.ask(V4.frontend());
    let check = || {
        for family in Family::BOTH {
            web.ask(family.frontend());
            dns::ask_over(&mut web.connect(family.frontend(), PATIENCE).unwrap()).unwrap();
            assert!(web.try_ask(resolver.backend(family)).is_err());
        }
    };
    let is_open =
        || Family::BOTH.map(|family| lab::eventually(|| web.try_ask(resolver.backend(family))));
    is_open();
    node.netns.run("nft add table inet deny ; add chain inet deny routed { type filter hook forward priority 0 ; policy drop ; }");
    check();
    node.netns.run("nft delete table inet deny");

    is_open();
    let sides = || {
        [&web, &resolver]
            .into_iter()
            .flat_map(|pod| ["ingress", "egress"].map(|side| (&pod.interface, side)))
    };
    for (interface, side) in sides() {
        node.netns.run(&format!("tc qdisc replace dev {interface} clsact"));
        let mut tc = std::process::Command::new("tc");
        // Classic BPF for "return TC_ACT_SHOT".
        node.netns.enter(|| {
            lab::run(tc.args([
                "filter",
                "add",
                "dev",
                interface,
                side,
                "bpf",
                "da",
                "bytecode",
                "1,6 0 0 2",
            ]))
        });
    }
    check();
    [&web, &resolver].into_iter().for_each(|pod| {
        drop(node.netns.run(&format!("tc qdisc delete dev {} clsact", pod.interface)))
    });

    is_open();
    let _droppers: Vec<_> = sides()
        .map(|(interface, side)| {
            node.netns.enter(|| crate::hook::drop_everything(interface, side == "ingress"))
        })
        .collect();
    check();
}
