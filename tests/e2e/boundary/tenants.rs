//! A namespace is one tenant, however many pods and objects it has.

use itertools::Itertools;
use lab::pods::{route, service, slices};
use lab::{Family::V4, Lab, PATIENCE, Pod, dns, until_eq};
use serde_json::json;

use crate::harness::{BINARY, scenarios};
use crate::probes::outcome;
use crate::site::{Site, Source};

scenarios! {
    [Root] =>
        a_tenant_that_fills_the_routes_costs_anothers_new_pod_nothing,
        a_tenants_many_pods_cost_another_no_idle_connection,
        no_objects_of_one_namespace_exhaust_the_agent;
}

fn a_tenant_that_fills_the_routes_costs_anothers_new_pod_nothing(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    let _resolver = site.producer(0, "resolver");
    let own = route("own", "*/own").set("/spec/addresses", ["198.18.0.80"]);
    let own =
        own.set("/spec/from/namespaceSelector/matchLabels/kubernetes.io~1metadata.name", "wide");
    let ports =
        (1..=64).map(|port| json!({"name": format!("p{port}"), "port": port})).collect_vec();
    lab.api.apply_all([own, service("wide/own").set("/spec/ports", ports)]);
    let _pods: Vec<_> =
        (0..4).map(|number| lab.pod(&site.nodes[0], &format!("wide/pod-{number}"))).collect();
    site.start(&["--max-routes=200"]);
    let routes = || site.agents[0].metric(r#"serviceroute_map_entries{map="routes"}"#);
    assert_eq!(routes(), 200.0);

    let web = lab.pod(&site.nodes[0], "blue/web");
    site.agents[0].wait_for_pod(&web, 1);
    web.ask(V4.frontend());
    assert_eq!(routes(), 200.0);

    // The room goes back.
    lab.api.delete(web.object());
    until_eq(|| site.agents[0].pod_routes().len(), 0);
    until_eq(routes, 200.0);
}

/// Each of the flooding pods holds fewer flows than the quiet one, on its own node and on the producer's.
fn a_tenants_many_pods_cost_another_no_idle_connection(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    lab.api.patch(
        &site.grants[0],
        "",
        json!({"spec": {"from": {"namespaceSelector": {"matchLabels": null}}}}),
    );
    let mut producer = site.producer(0, "resolver");
    let quiet = site.consumer(1, "quiet");
    let flooders: Vec<Pod> =
        (0..12).map(|number| lab.pod(&site.nodes[1], &format!("loud/pod-{number}"))).collect();
    site.start(&["--max-flows=1024"]);
    let mut idle: Vec<_> =
        (0..300).map(|_| quiet.connect(V4.frontend(), PATIENCE).unwrap()).collect();
    idle.iter_mut().for_each(|stream| drop(dns::ask_over(stream).unwrap()));
    producer.servers.clear();
    let _deaf = producer.bind(producer.backend(V4));
    let ports_seen = |idle: &mut [std::net::TcpStream]| {
        idle.iter_mut().map(|stream| dns::ask_over(stream).unwrap().client).collect_vec()
    };
    let before = ports_seen(&mut idle);

    for pod in flooders.iter().cycle().take(20_000) {
        pod.new_udp(V4.frontend()).send(b"never answered").unwrap();
    }
    let flows = |node: usize| site.agents[node].metric(r#"serviceroute_map_entries{map="flows"}"#);
    assert!(flows(0) > 800.0 && flows(1) > 800.0);
    let opened = || site.agents[1].metric("serviceroute_route_flows_total");
    let all = opened();
    assert_eq!(ports_seen(&mut idle), before);
    assert_eq!(opened(), all, "a connection had lost its flow");
    let at_producer = crate::hook::pinned_map::<48, 152>(&site.nodes[0], "flows");
    const PROTOCOL: usize = 44;
    assert_eq!(
        at_producer.keys().flatten().filter(|tuple| tuple[PROTOCOL] == 6).count(),
        idle.len()
    );
}

fn no_objects_of_one_namespace_exhaust_the_agent() {
    let lab = &Lab::start(BINARY);
    let site = Site::new(lab, Source::Pods);
    let (_resolver, web) = (site.producer(0, "resolver"), site.consumer(0, "web"));
    lab.api.apply(&lab::pods::route("own", "*/wide").set("/spec/addresses", ["198.18.0.99"]));
    // Unoptimized and on a busy machine, the agent takes a second or more over each large object.
    let patience = lab::PATIENCE * 5;
    let start = || {
        let agent = site.setup(0).as_shipped().spawn();
        let is_ready = || agent.public.try_get("/readyz").is_some_and(|(status, _)| status == 200);
        lab::within(patience, || is_ready().then_some(()).ok_or("it is not ready"));
        agent
    };
    let (agent, peak) = (start(), |agent: &lab::Agent| agent.process.status("VmHWM"));
    let before = peak(&agent);
    lab.api.apply(&lab::objects::Object::new("v1", "Namespace", "huge"));

    // Each of these is about a megabyte, of what the agent would keep.
    let long = |number: usize, item: usize| format!("{number}-{item}-{}", "x".repeat(50));
    for number in 0..24 {
        let labels: serde_json::Map<_, _> =
            (0..6_000).map(|item| (long(number, item), long(number, item).into())).collect();
        let pod = lab::builtin::pod(&format!("huge/pod-{number}"), &[])
            .without("/status")
            .set("/metadata/labels", labels);
        let entry = |item| json!({"addresses": ["10.8.0.1"], "targetRef": {"kind": "Pod", "name": format!("{item}{}", "x".repeat(240))}, "hints": {"forZones": (0..8).map(|zone| json!({"name": format!("z{zone}")})).collect_vec()}});
        let [slice, _] = slices(&service("huge/wide"), &[]);
        let slice = slice
            .set("/metadata/name", format!("slice-{number}"))
            .set("/endpoints", (0..1_000).map(entry).collect_vec());
        for object in [pod, slice] {
            let path = object.path().rsplit_once('/').unwrap().0.to_owned();
            lab.api.request("POST", &path, Some(("application/json", &object.0))).unwrap();
        }
    }
    let status = || outcome(lab.serviceroute().arg("status")).1;
    lab::within(patience, || {
        let said = status();
        let has_both = ["Pod", "EndpointSlice"]
            .iter()
            .all(|kind| said.contains(&format!("of kind {kind} in huge")));
        has_both.then_some(()).ok_or(said)
    });
    let running = peak(&agent);
    drop(agent);
    let agent = start();
    web.ask(V4.frontend());
    for peak in [running, peak(&agent)] {
        assert!(peak < before + 32 * 1024, "from {before} to {peak} KiB");
    }
}
