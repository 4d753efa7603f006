//! Where a ClusterServiceRoute leads, and what it says of itself.

use std::collections::BTreeMap;
use std::io::ErrorKind::ConnectionRefused;

use lab::objects::Object;
use lab::pods::{route, service, slices};
use lab::{Family::V4, Lab, Pod, assets, builtin, run, until, until_eq};
use serde_json::json;

use crate::frames::Segment;
use crate::harness::scenarios;
use crate::hook::{Hook, REDIRECT};
use crate::probes::accepted;
use crate::site::{Site, Source};

scenarios! {
    [] => the_server_and_the_planner_refuse_the_same_routes;
    [Root] =>
        locality_and_state_decide_who_gets_new_flows,
        flows_spread_evenly_over_thousands_of_producers,
        a_crashed_producer_gets_no_query,
        a_terminating_consumer_keeps_its_routes,

        one_address_leads_each_tenant_to_its_own_backend_and_a_tie_refuses_one_pod,
        a_slice_cannot_lead_to_another_namespaces_pod,
        a_route_may_come_before_its_service_and_shows_it_in_kubectl;
}

fn the_server_and_the_planner_refuse_the_same_routes(lab: &Lab) {
    let route = || route("dns", "dns/resolver");
    let addresses = [
        "127.0.0.1",
        "::1",
        "224.0.0.1",
        "ff02::1",
        "0.0.0.0",
        "::",
        "fe80::1",
        "::ffff:1.2.3.4",
        "dns",
    ];
    let expression =
        |operator, values: &[&str]| json!([{"key": "a", "operator": operator, "values": values}]);
    let mut forbidden: Vec<_> =
        addresses.map(|it| ("addresses", route().set("/spec/addresses", [it]))).into();
    forbidden.extend([
        ("addresses", route().set("/spec/addresses", ["10.0.0.1/32"])),
        ("addresses", route().set("/spec/addresses", json!([]))),
        ("namespaceSelector", route().without("/spec/from/namespaceSelector")),
        (
            "matchExpressions",
            route().set("/spec/from/podSelector/matchExpressions", expression("NotIn", &[])),
        ),
        ("matchLabels", route().set("/spec/from/podSelector/matchLabels/a", "has space")),
        ("sameNamespace", route().set("/spec/to/service/sameNamespace", true)),
        ("sameNamespace", route().without("/spec/to/service/namespace")),
        ("name", route().set("/spec/to/service/name", "dns/resolver")),
        ("locality", route().set("/spec/to/locality", "Near")),
        ("protocol", route().set("/spec/ports", json!([{"port": 53, "protocol": "SCTP"}]))),
        ("servicePort", route().set("/spec/ports", json!([{"port": 53, "servicePort": 0}]))),
        ("newFlowsPerSecond", route().set("/spec/limits/newFlowsPerSecond", 0)),
        ("validUntil", route().set("/spec/validUntil", "noon")),
    ]);
    let plan = |object: &Object| {
        let file = lab.path("route.json");
        std::fs::write(&file, object.to_string()).unwrap();
        lab.serviceroute().args(["plan", "-f"]).arg(file).output().unwrap()
    };
    for (word, object) in forbidden {
        let refusal = lab.api.try_apply(&object).expect_err(word);
        assert!(refusal.code == 422 && refusal.message.contains(word), "{word}: {refusal:?}");
        let error = String::from_utf8(plan(&object).stderr).unwrap();
        assert!(
            error.contains(word) && error.contains("ClusterServiceRoute dns"),
            "{word}: {error} for {}",
            *object
        );
    }
    let allowed = route()
        .set("/spec/addresses", ["169.254.53.53", "fd53::53"])
        .set("/spec/ports", json!([{"port": 7000, "servicePort": "redis"}]));
    lab.api.apply(&allowed);
    assert_eq!(String::from_utf8(plan(&allowed).stderr).unwrap(), "");
}

/// How many of 300 queries from new ports each producer answers.
fn shares(web: &Pod) -> BTreeMap<String, usize> {
    let mut shares = BTreeMap::new();
    (0..300).for_each(|_| *shares.entry(web.ask(V4.frontend()).producer).or_default() += 1);
    shares
}

fn locality_and_state_decide_who_gets_new_flows(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
    let producers = [(0, "dns/near"), (1, "dns/far-1"), (1, "dns/far-2")]
        .map(|(node, key)| lab.pod(&nodes[node], key).serving());
    let web = lab.pod(&nodes[0], "shop/web");
    let agents = nodes.each_ref().map(|node| lab.pod_agent(node).start());
    // Each case has another number of producers than the last, by which it is waited for.
    for (locality, states, expected) in [
        ("PreferSameNode", ["ready", "ready", "ready"], &["near"][..]),
        ("PreferSameNode", ["terminating", "ready", "ready"], &["far-1", "far-2"]),
        ("Any", ["ready", "ready", "ready"], &["far-1", "far-2", "near"]),
        ("Any", ["unready", "terminating", "terminating"], &["far-1", "far-2"]),
        ("SameNode", ["terminating", "ready", "ready"], &["near"]),
    ] {
        lab.serve("dns/resolver", &producers.iter().zip(states).collect::<Vec<_>>());
        lab.api.apply(&route("dns", "dns/resolver").set("/spec/to/locality", locality));
        agents[0].wait_for_pod(&web, expected.len());
        lab::eventually(|| {
            Some(shares(&web)).filter(|it| it.keys().eq(expected)).ok_or("others answer")
        });
        let shares = shares(&web);
        assert!(
            shares.keys().eq(expected)
                && shares.values().all(|&share| share > 150 / expected.len()),
            "{shares:?}"
        );
    }
    lab.serve("dns/resolver", &[(&producers[0], "unready"), (&producers[1], "ready")]);
    until_eq(
        || web.try_ask(V4.frontend()).err().map(|error| error.kind()),
        Some(ConnectionRefused),
    );
}

/// The producers are only entries on the other node, so the packets are run through the program by hand.
fn flows_spread_evenly_over_thousands_of_producers(lab: &Lab) {
    const PRODUCERS: usize = 2_000;
    const FLOWS_EACH: usize = 15;
    let mut site = Site::new(lab, Source::Pods);
    let service = lab.api.apply(&service("dns/resolver"));
    let pod = |n| {
        builtin::pod(&format!("dns/resolver-{n}"), &[&format!("10.9.{}.{}", n / 250, n % 250 + 1)])
            .set("/metadata/uid", format!("uid-{n}"))
            .set("/spec/nodeName", "node-b")
    };
    for (number, pods) in (0..PRODUCERS).map(pod).collect::<Vec<_>>().chunks(1_000).enumerate() {
        let [slice, _] = slices(&service, &pods.iter().map(|it| (it, "ready")).collect::<Vec<_>>());
        lab.api.apply(&slice.set("/metadata/name", format!("many-{number}")));
    }
    site.start(&[]);
    let web = site.consumer(0, "web");
    site.settle();

    let (hook, mut shares) = (Hook::on(&site.nodes[0], &web.interface), BTreeMap::new());
    for port in (20_000..).take(PRODUCERS * FLOWS_EACH) {
        let client = (web.backend(V4).ip(), port).into();
        let (verdict, frame) = hook.run(&Segment::Udp.frame([client, V4.frontend()], &[])).unwrap();
        assert_eq!(verdict, REDIRECT);
        // In the tunnel, these bytes name the producer.
        *shares.entry(frame[..8].to_vec()).or_insert(0) += 1;
    }
    // Chance alone breaks either bound less than once in a million runs.
    assert!((PRODUCERS - 2..=PRODUCERS).contains(&shares.len()), "{}", shares.len());
    assert!(shares.values().all(|&share| share <= 3 * FLOWS_EACH));
}

fn a_terminating_consumer_keeps_its_routes(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let (_producer, web) = (site.producer(0, "resolver"), site.consumer(1, "web"));
    site.settle();
    let events = || site.agents[1].metric(r#"serviceroute_events_total{kind="Pod"}"#);
    let before = events();
    site.terminate(&web);
    until(events, |count| *count >= before + 2.0);
    site.settle();
    assert_eq!(web.ask(V4.frontend()).producer, "resolver");
}

fn a_crashed_producer_gets_no_query(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
    let [mut near, far] =
        [(0, "dns/near"), (1, "dns/far")].map(|(node, key)| lab.pod(&nodes[node], key).serving());
    let web = lab.pod(&nodes[0], "shop/web");
    lab.serve("dns/resolver", &[(&near, "ready"), (&far, "ready")]);
    lab.api.apply(&route("dns", "dns/resolver"));
    // The other way round, a slow second agent would count as silent for a moment.
    let [_far_agent, agent] = [1, 0].map(|node| lab.pod_agent(&nodes[node]).start());
    assert_eq!(web.ask(V4.frontend()).producer, "near");
    assert_eq!(agent.metric("serviceroute_tunnel_peers"), 1.0, "the fallback is not checked");
    // Its slice still says that it is ready.
    near.servers.clear();
    assert_eq!(shares(&web), [("far".into(), 300)].into());
}

fn one_address_leads_each_tenant_to_its_own_backend_and_a_tie_refuses_one_pod(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let [shared, own] = ["dns/shared", "shop/own"].map(|key| lab.pod(&node, key).serving());
    lab.serve("dns/resolver", &[(&shared, "ready")]);
    lab.serve("shop/resolver", &[(&own, "ready")]);
    let pod = |key, label| {
        let pod = lab.starting_pod(&node, key, |pod| pod.label(label, "true"));
        lab.api.set_status(pod.object());
        pod
    };
    let [plain, with_own, lacking, torn] = [
        pod("shop/plain", "none"),
        pod("shop/web", "own"),
        pod("other/web", "own"),
        pod("shop/torn", "tie"),
    ];
    let narrowed = |name| {
        route(name, "*/resolver").set(&format!("/spec/from/podSelector/matchLabels/{name}"), "true")
    };
    lab.api.apply_all([
        route("dns", "dns/resolver"),
        narrowed("own").set("/spec/priority", 10),
        narrowed("tie"),
    ]);
    let agent = lab.pod_agent(&node).start();

    let outcome =
        |web: &Pod| web.try_ask(V4.frontend()).map(|it| it.producer).map_err(|error| error.kind());
    let expected =
        [Ok("shared".into()), Ok("own".into()), Err(ConnectionRefused), Err(ConnectionRefused)];
    assert_eq!([&plain, &with_own, &lacking, &torn].map(outcome), expected);
    assert_eq!(agent.metric(r#"serviceroute_pods_unserved{route="dns",reason="Tie"}"#), 1.0);
    assert!(!agent.public.metrics().0.contains("torn"), "a pod's name is in a label");
    let explained =
        lab.serviceroute().args(["explain", "pod/torn", "-n", "shop"]).output().unwrap();
    assert!(
        String::from_utf8(explained.stdout).unwrap().contains("route tie has the same priority")
    );

    lab.api.patch(torn.object(), "", json!({"metadata": {"labels": {"tie": null}}}));
    until_eq(|| outcome(&torn), Ok("shared".to_owned()));
}

fn a_slice_cannot_lead_to_another_namespaces_pod(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
    let victims =
        [(0, "bank/near"), (1, "bank/far")].map(|(node, key)| lab.pod(&nodes[node], key).serving());
    let web = lab.pod(&nodes[0], "shop/web");
    lab.api.apply(&route("dns", "*/resolver").set("/spec/to/locality", "Any"));
    let service = lab.api.apply(&service("shop/resolver"));
    // Their real UIDs, addresses and nodes, under the tenant's own namespace.
    let disguised =
        victims.each_ref().map(|pod| pod.object().clone().set("/metadata/namespace", "shop"));
    lab.api.apply_all(slices(&service, &disguised.each_ref().map(|pod| (pod, "ready"))));
    let agents = nodes.each_ref().map(|node| lab.pod_agent(node).start());
    (0..4).for_each(|_| assert!(web.try_ask(V4.frontend()).is_err()));
    assert_eq!(
        crate::probes::packets(&agents[1], "request") + crate::probes::packets(&agents[0], "reply"),
        0.0
    );
    let wait = lab.serviceroute().args(["wait", "csvcroute/dns", "--timeout=0s"]).output().unwrap();
    assert!(String::from_utf8(wait.stdout).unwrap().contains("names no pod of this node"));
}

fn a_route_may_come_before_its_service_and_shows_it_in_kubectl(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let agent = lab.pod_agent(&node).start();
    let ports = json!([{"protocol": "UDP", "port": 7000, "servicePort": "udp"}]);
    let route = lab.api.apply(&route("dns", "later/resolver").set("/spec/ports", ports));
    until_eq(|| accepted(lab, &route)["reason"].clone(), "ServiceNotFound");

    let [resolver, web] = [lab.pod(&node, "later/resolver").serving(), lab.pod(&node, "shop/web")];
    lab.serve("later/resolver", &[(&resolver, "ready")]);
    let mut kubectl = std::process::Command::new(assets::program("kubectl"));
    kubectl
        .env("KUBECONFIG", lab.control_plane.kubeconfig("admin"))
        .env("KUBECACHEDIR", lab.path("cache"))
        .args(["get", "csvcroute"]);
    let row = || run(&mut kubectl).split_whitespace().collect::<Vec<_>>().join(" ");
    until(row, |row| {
        row.contains(r#"dns ["fd53::53","198.18.0.53"] later/resolver 1 True Accepted"#)
    });
    web.ask((V4.frontend().ip(), 7000).into());
    assert_eq!(web.try_ask(V4.frontend()).unwrap_err().kind(), ConnectionRefused);
    until(
        || lab.api.list("/apis/events.k8s.io/v1/namespaces/default/events"),
        |all| all.iter().any(|it| it["regarding"]["uid"] == route.uid()),
    );
    assert_eq!(agent.metric(r#"serviceroute_cluster_service_routes{reason="Accepted"}"#), 1.0);
}
