//! Pod routes: a pod's start, a slice event, a pod event, and the memory that a large cluster takes.

use std::time::Instant;

use itertools::Itertools;
use lab::objects::Object;
use lab::pods::{route, service, slices};
use lab::{Family::V4, Lab, builtin, nri};
use serde_json::json;
use serviceroute::{Key, Replay};

use crate::report::{Report, Samples, mebibytes, milliseconds};
use crate::{BINARY, site};

const NODES: usize = 5_000;
const SERVICES: usize = 5_000;
const ENTRIES_PER_SERVICE: usize = 20;
const ROUTES: usize = 100;
const LOCAL_PODS: usize = 110;
const HERE: &str = "node-a";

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
    large_cluster(report);
}

/// Its IPv4 slice, whose entries are spread over the other nodes.
fn nth_slice(number: usize, ready: usize) -> Object {
    let service = service(&format!("team-{}/storefront-{number}", number % 50));
    let backend = |place| {
        let (id, key) = (
            number * ENTRIES_PER_SERVICE + place,
            format!("{}-7d9c6b5f48-{place:05}", service.key()),
        );
        Object::new("v1", "Pod", &key)
            .set("/metadata/uid", format!("{id:036}"))
            .set("/spec/nodeName", format!("node-{}", id % NODES))
            .set(
                "/status/podIPs",
                json!([{"ip": std::net::Ipv4Addr::from(0x0b00_0000 + id as u32)}, {}]),
            )
    };
    let backends = (0..ENTRIES_PER_SERVICE).map(backend).collect_vec();
    let entries = backends
        .iter()
        .enumerate()
        .map(|(place, it)| (it, if place < ready { "ready" } else { "unready" }));
    let [slice, _] = slices(&service, &entries.collect_vec());
    slice
}

/// Each has an address of its own, and selects one namespace.
fn nth_route(number: usize, namespace: &str) -> Object {
    route(&format!("route-{number}"), &format!("team-{}/storefront-{number}", number % 50))
        .set("/spec/addresses", [std::net::Ipv4Addr::from(0xc613_0000 + number as u32)])
        .set("/spec/from/namespaceSelector/matchLabels/kubernetes.io~1metadata.name", namespace)
}

fn replay(routes: usize, consumers: usize) -> Replay {
    let mut replay = Replay::new(HERE);
    let routes = (0..routes).map(|number| nth_route(number, &format!("shop-{number}")));
    let pods =
        (0..consumers).map(|number| builtin::pod(&format!("shop-0/web-{number}"), &["10.9.0.2"]));
    let others = [
        Object::new("v1", "Namespace", "shop-0"),
        service("team-0/storefront-0"),
        nth_slice(0, 20),
    ];
    for object in routes.chain(pods).chain(others) {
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
    const EVENTS: usize = 2_000;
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
        replay(1, consumers),
        &nth_slice(0, 0),
        [19, 20].map(|ready| Some(nth_slice(0, ready).to_string())),
        3,
    )
}

fn pod_event(routes: usize) -> f64 {
    let pod = builtin::pod("shop-0/new", &["10.9.0.3"]);
    cost(replay(routes, 1), &pod, [Some(pod.to_string()), None], 1)
}

/// Each local pod gets the resolver, and a tenth of the other routes.
fn large_cluster(report: &mut Report) {
    report.progress("  writing the cluster");
    let lab = Lab::start(BINARY);
    let node = lab.pod_node(HERE);
    // They are on a network that the lab has no route to.
    let nodes = (0..NODES).flat_map(|number| {
        let (name, address) =
            (format!("node-{number}"), format!("10.200.{}.{}", number / 250, number % 250));
        let record = Object::new(lab::pods::API_VERSION, "ServiceRouteNode", &name)
            .set("/spec/addresses", [&address]);
        [builtin::node(&name, &address, "192.0.2.1"), record]
    });
    site::apply_all(&lab, nodes);
    site::apply_all(
        &lab,
        (0..SERVICES).map(|it| service(&format!("team-{}/storefront-{it}", it % 50))),
    );
    site::apply_all(&lab, (0..SERVICES).map(|it| nth_slice(it, ENTRIES_PER_SERVICE)));
    site::apply_all(&lab, (1..ROUTES).map(|it| nth_route(it, &format!("shop-{}", it % 10))));
    lab.api.apply_all((0..10).map(|it| Object::new("v1", "Namespace", &format!("shop-{it}"))));
    let resolver = lab.pod(&node, "dns/resolver").serving();
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    lab.api.apply(&route("dns", "dns/resolver"));

    let runtime = nri::Runtime::listen(lab.path("nri.sock"));
    let agent =
        lab.pod_agent(&node).as_shipped().env("SERVICEROUTE_NRI_SOCKET", &runtime.socket).spawn();
    let mut plugin = runtime.accept(&[&resolver.sandbox]);
    agent.public.wait_until_ready();
    let start = |number| {
        let pod = lab.starting_pod(&node, &format!("shop-{}/web-{number}", number % 10), |pod| pod);
        let started = Instant::now();
        plugin.run(&pod.sandbox);
        let held = milliseconds(started.elapsed());
        pod.ask(V4.frontend());
        lab.api.set_status(pod.object());
        (held, pod)
    };
    let (holds, _pods): (Vec<_>, Vec<_>) = (0..LOCAL_PODS).map(start).unzip();
    let holds = Samples::from_iter(holds);
    let result = format!("{:.2} ms (p99 {:.2} ms)", holds.median(), holds.percentile(99));
    report.row(
        "Time that a pod's start is held, p50",
        "at most 3 ms",
        result,
        Some(holds.median() <= 3.0),
    );
    agent.public.metrics();
    let [resident, peak] = ["VmRSS", "VmHWM"].map(|field| mebibytes(agent.process.status(field)));
    let result = format!("{resident:.1} MiB (peak {peak:.1} MiB)");
    report.row(
        "Resident memory, pod routes, 5,000 nodes and Services",
        "at most 32 MiB",
        result,
        Some(resident <= 32.0),
    );
}
