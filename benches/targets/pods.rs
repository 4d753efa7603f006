//! Pod routes: what an event costs, a confined pod's start, the maps of an idle node, and a scrape.

use std::time::Instant;

use itertools::Itertools;
use lab::objects::Object;
use lab::pods::{route, service, slices};
use lab::{Family::V4, Lab, builtin, nri};
use serde_json::json;
use serviceroute::{Key, Replay};

use crate::report::{Report, Samples, milliseconds};
use crate::{BINARY, gateway, live, site};

pub const NODES: usize = 5_000;
pub const ENTRIES_PER_SERVICE: usize = 20;
pub const LOCAL_PODS: usize = 110;
pub const HERE: &str = "node-a";

pub fn run(report: &mut Report) {
    report.at_most(
        "CPU for a slice event, 110 local consumers against 1",
        1.5,
        [LOCAL_PODS, 1].map(slice_event),
        "µs",
    );
    report.at_most(
        "CPU for a pod event, 2,000 routes against 20",
        2.0,
        [2_000, 20].map(pod_event),
        "µs",
    );
    report.at_most(
        "CPU for one endpoint's change, 5,000 endpoints against 500",
        1.5,
        [5_000, 500].map(endpoint_event),
        "µs",
    );
    let lab = Lab::start(BINARY);
    confined_starts(&lab, report);
    lab.reset();
    scrape(&lab, report);
}

pub fn address_of(node: usize) -> String {
    format!("10.200.{}.{}", node / 250, node % 250)
}

pub fn nth_service(number: usize) -> Object {
    service(&format!("team-{}/storefront-{number}", number % 50))
}

pub fn nth_slice(number: usize, ready: usize) -> Object {
    slice_of(&nth_service(number), number * ENTRIES_PER_SERVICE, ENTRIES_PER_SERVICE, ready)
}

/// An IPv4 slice, whose entries are spread over the other nodes.
pub fn slice_of(service: &Object, first: usize, size: usize, ready: usize) -> Object {
    let backend = |place| {
        let (id, key) =
            (first + place, format!("{}-7d9c6b5f48-{:05}", service.key(), first + place));
        Object::new("v1", "Pod", &key)
            .set("/metadata/uid", format!("{id:036}"))
            .set("/spec/nodeName", format!("node-{}", id % NODES))
            .set(
                "/status/podIPs",
                json!([{"ip": std::net::Ipv4Addr::from(0x0b00_0000 + id as u32)}, {}]),
            )
    };
    let backends = (0..size).map(backend).collect_vec();
    let entries = backends
        .iter()
        .enumerate()
        .map(|(place, it)| (it, if place < ready { "ready" } else { "unready" }));
    let [slice, _] = slices(service, &entries.collect_vec());
    slice.set("/metadata/name", format!("{}-{first}", service.name()))
}

/// Each has an address of its own, and selects one namespace.
pub fn nth_route(number: usize, namespace: &str) -> Object {
    route(&format!("route-{number}"), &format!("team-{}/storefront-{number}", number % 50))
        .set("/spec/addresses", [std::net::Ipv4Addr::from(0xc613_0000 + number as u32)])
        .set("/spec/from/namespaceSelector/matchLabels/kubernetes.io~1metadata.name", namespace)
}

fn replay(routes: usize, consumers: usize, more: Vec<Object>) -> Replay {
    let mut replay = Replay::new(HERE);
    let routes = (0..routes).map(|number| nth_route(number, &format!("shop-{number}")));
    let pods =
        (0..consumers).map(|number| builtin::pod(&format!("shop-0/web-{number}"), &["10.9.0.2"]));
    let others = [Object::new("v1", "Namespace", "shop-0"), nth_service(0)];
    for object in routes.chain(pods).chain(others).chain(more) {
        replay
            .apply(
                object.kind(),
                &Key::new(object.namespace(), object.name()),
                Some(&object.to_string()),
            )
            .unwrap();
    }
    replay.start();
    replay
}

/// In microseconds, as an object goes back and forth between two versions.
fn cost(
    mut replay: Replay,
    object: &Object,
    versions: [Option<String>; 2],
    reconciles: usize,
) -> f64 {
    const EVENTS: usize = 400;
    let key = Key::new(object.namespace(), object.name());
    let round = |_| {
        let started = Instant::now();
        for version in versions.iter().cycle().take(EVENTS) {
            assert_eq!(replay.apply(object.kind(), &key, version.as_deref()).unwrap(), reconciles);
        }
        started.elapsed().as_secs_f64() * 1e6 / EVENTS as f64
    };
    (0..15).map(round).collect::<Samples>().median()
}

/// It reconciles a set for each of two ports, and the route's count of ready producers.
fn slice_event(consumers: usize) -> f64 {
    cost(
        replay(1, consumers, vec![nth_slice(0, 20)]),
        &nth_slice(0, 0),
        [19, 20].map(|ready| Some(nth_slice(0, ready).to_string())),
        3,
    )
}

fn pod_event(routes: usize) -> f64 {
    let pod = builtin::pod("shop-0/new", &["10.9.0.3"]);
    cost(replay(routes, 1, vec![nth_slice(0, 20)]), &pod, [Some(pod.to_string()), None], 1)
}

/// The Service has slices of 100, as its controller makes them.
fn endpoint_event(endpoints: usize) -> f64 {
    let slice = |number: usize, ready| slice_of(&nth_service(0), number * 100, 100, ready);
    let node = |number| builtin::node(&format!("node-{number}"), &address_of(number), "192.0.2.1");
    let slices = (0..endpoints / 100).map(|number| slice(number, 100));
    cost(
        replay(1, 1, slices.chain((0..NODES).map(node)).collect()),
        &slice(0, 0),
        [99, 100].map(|ready| Some(slice(0, ready).to_string())),
        3,
    )
}

fn confined_starts(lab: &Lab, report: &mut Report) {
    let (node, runtime) = (lab.pod_node(HERE), nri::Runtime::listen(lab.path("nri.sock")));
    let agent =
        lab.pod_agent(&node).as_shipped().env("SERVICEROUTE_NRI_SOCKET", &runtime.socket).spawn();
    let mut plugin = runtime.accept(&[]);
    agent.public.wait_until_ready();
    let resolver = lab.pod(&node, "dns/resolver").serving();
    plugin.run(&resolver.sandbox);
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    lab.api.apply(&route("dns", "dns/resolver"));
    agent.wait_for_pod(&resolver, 1);
    resolver.ask(V4.frontend());
    report.within("Kernel maps on an idle node", 12.0, live::memory(&agent, &node)[1], "MiB", "");

    gateway::apply_routes(lab, &resolver);
    lab::run(lab.serviceroute().args(["wait", "csvcroute/egress"]));
    let timed = |action: &mut dyn FnMut()| {
        let started = Instant::now();
        action();
        milliseconds(started.elapsed())
    };
    let start = |number| {
        let pod = lab.starting_pod(&node, &format!("sandboxes/job-{number}"), |pod| pod);
        let held = timed(&mut || plugin.run(&pod.sandbox));
        let gate =
            pod.netns.enter(|| timed(&mut || drop(lab::run(lab.serviceroute().arg("gate")))));
        (held, gate, pod)
    };
    let (holds, gates, _pods): (Vec<_>, Vec<_>, Vec<_>) = (0..LOCAL_PODS).map(start).multiunzip();
    for (measure, limit, times) in
        [("A confined pod's hold, p50", 2.0, holds), ("The gate's own run, p50", 10.0, gates)]
    {
        let times = Samples::from_iter(times);
        report.within(
            measure,
            limit,
            times.median(),
            "ms",
            &format!("p99 {:.2} ms", times.percentile(99)),
        );
    }
    report.note(
        "Kernel maps once a route names its callers",
        format!("{:.2} MiB", live::memory(&agent, &node)[1]),
    );
}

/// Each route has one port, and every pod uses a tenth of its routes between two scrapes.
fn scrape(lab: &Lab, report: &mut Report) {
    let node = lab.pod_node(HERE);
    let resolver = lab.pod(&node, "dns/resolver").serving();
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    let routes = (0..100).map(|number| {
        nth_route(number, "shop")
            .set("/spec/to/service", json!({"namespace": "dns", "name": "resolver"}))
            .set("/spec/ports", json!([{"protocol": "UDP", "port": 53}]))
    });
    site::apply_all(lab, routes);
    let pods = (0..250).map(|number| lab.pod(&node, &format!("shop/web-{number}"))).collect_vec();
    let agent = lab.pod_agent(&node).as_shipped().start();
    site::let_writes_settle(&agent, "condition");
    assert_eq!(agent.metric("serviceroute_pods_served"), 25_000.0);
    let scrape = |_| {
        for (pod, number) in pods.iter().cartesian_product(0..10) {
            pod.ask((std::net::Ipv4Addr::from(0xc613_0000 + number), 53).into());
        }
        let started = Instant::now();
        agent.public.get("/metrics");
        milliseconds(started.elapsed())
    };
    report.within(
        "A scrape with 250 pods of 100 routes, p50",
        10.0,
        (0..11).map(scrape).collect::<Samples>().median(),
        "ms",
        "",
    );
}
