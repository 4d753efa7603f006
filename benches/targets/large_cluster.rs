//! One agent among 5,000 nodes and Services: what it reads from the API server, beside the real
//! kube-proxy, and what it holds.

use std::thread::sleep;
use std::time::{Duration, Instant};

use lab::objects::Object;
use lab::pods::route;
use lab::{Agent, Background, Family::V4, Lab, Node, Relay, builtin, nri, until};
use serde_json::json;

use crate::pods::{
    ENTRIES_PER_SERVICE, HERE, LOCAL_PODS, NODES, address_of, nth_route, nth_service, nth_slice,
};
use crate::report::{Report, Samples, mebibytes, milliseconds};
use crate::{BINARY, churn, kube_proxy, live, site};

const SERVICES: usize = 5_000;
const ROUTES: usize = 100;

pub fn run(report: &mut Report) {
    report.progress("  writing the cluster");
    let lab = Lab::start(BINARY);
    let (node, proxys_node) = (lab.pod_node(HERE), kube_proxy::node(&lab, "node-b"));
    site::apply_all(&lab, (0..NODES).flat_map(|number| [nth_node(number), nth_record(number)]));
    site::apply_all(&lab, (0..SERVICES).map(nth_service));
    site::apply_all(&lab, (0..SERVICES).map(|it| nth_slice(it, ENTRIES_PER_SERVICE)));
    site::apply_all(&lab, (1..ROUTES).map(|it| nth_route(it, &format!("shop-{}", it % 10))));
    lab.api.apply_all((0..10).map(|it| Object::new("v1", "Namespace", &format!("shop-{it}"))));
    let resolver = lab.pod(&node, "dns/resolver").serving();
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    lab.api.apply(&route("dns", "dns/resolver"));

    let [ours, theirs] = [(); 2].map(|()| Relay::to(lab.control_plane.address));
    let kubeconfig = |relay: &Relay, token| {
        lab.control_plane.kubeconfig_with(relay.address, json!({"token": token}))
    };
    let runtime = nri::Runtime::listen(lab.path("nri.sock"));
    let setup = lab.pod_agent(&node).as_shipped().kubeconfig(kubeconfig(&ours, "agent"));
    let agent = setup.env("SERVICEROUTE_NRI_SOCKET", &runtime.socket).spawn();
    let mut plugin = runtime.accept(&[&resolver.sandbox]);
    agent.public.wait_until_ready();
    let at_start = megabytes(ours.bytes_to_clients());
    let flag = format!("--kubeconfig={}", kubeconfig(&theirs, "admin").display());
    let _proxy = kube_proxy::start(&lab, &proxys_node, "nftables", &[&flag]);
    until(
        || (theirs.bytes_to_clients(), sleep(Duration::from_secs(3)), theirs.bytes_to_clients()),
        |it| it.0 > 1 << 20 && it.2 < it.0 + 10_000,
    );
    let detail = format!("and kube-proxy {:.2} MB", megabytes(theirs.bytes_to_clients()));
    report.within("Bytes read at a start", 5.0, at_start, "MB", &detail);
    site::let_writes_settle(&agent, "condition");

    let _pods = start_pods(&lab, &node, &mut plugin, report);
    what_no_route_names(&lab, &agent, &ours, report);
    {
        let (_churn, length) = (churn(&lab), Duration::from_secs(report.scaled(150) as u64));
        let before = [&ours, &theirs].map(Relay::bytes_to_clients);
        sleep(length);
        let rates = [0, 1].map(|side| {
            ([&ours, &theirs][side].bytes_to_clients() - before[side]) as f64
                / 1e3
                / length.as_secs_f64()
        });
        report.at_most("Bytes a second, against kube-proxy", 0.1, rates, "KB/s");
    }
    agent.public.metrics();
    let (resident, [peak, maps]) =
        (mebibytes(agent.process.status("VmRSS")), live::memory(&agent, &node));
    report.within(
        "Resident memory, pod routes, 5,000 nodes and Services",
        32.0,
        resident,
        "MiB",
        &format!("peak {peak:.1} MiB"),
    );
    report.within(
        "Resident memory plus kernel maps, pod routes",
        40.0,
        resident + maps,
        "MiB",
        &format!("of which maps {maps:.1} MiB"),
    );
    resumption("After the only API server restarts", &agent, &ours, report, || {
        lab.control_plane.restart()
    });
}

fn megabytes(bytes: usize) -> f64 {
    bytes as f64 / 1e6
}

/// Of about 10 KB, most of it images, as a real one is.
fn nth_node(number: usize) -> Object {
    let image = |place| json!({"names": [format!("example.com/team/image-{place}@sha256:{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..)), format!("example.com/team/image-{place}:1.2.3")], "sizeBytes": 123_456_789});
    builtin::node(&format!("node-{number}"), &address_of(number), "192.0.2.1")
        .set("/status/images", (0..55).map(image).collect::<Vec<_>>())
}

/// As its agent would write it.
pub fn nth_record(number: usize) -> Object {
    Object::new(lab::pods::API_VERSION, "ServiceRouteNode", &format!("node-{number}"))
        .set("/spec/addresses", [address_of(number)])
}

fn touch_node(api: &lab::Api, count: usize) {
    let condition =
        json!({"type": "Ready", "status": "True", "message": fastrand::u64(..).to_string()});
    api.patch(
        &Object::new("v1", "Node", &format!("node-{}", count % NODES)),
        "/status",
        json!({"status": {"conditions": [condition]}}),
    );
}

fn touch_slice(api: &lab::Api, service: usize) {
    api.apply(
        &nth_slice(service, fastrand::usize(1..ENTRIES_PER_SERVICE))
            .label("write", &fastrand::u32(..).to_string()),
    );
}

/// Each Node's status changes every five minutes, and 20 slices a second, of which one in 50 is a route's.
fn churn(lab: &Lab) -> [Background; 2] {
    let (api, other) = (lab.api.clone(), lab.api.clone());
    let service = |count| {
        if count % 50 == 0 { fastrand::usize(1..ROUTES) } else { fastrand::usize(ROUTES..SERVICES) }
    };
    [
        churn::steadily(NODES as f64 / 300.0, move |count| touch_node(&api, count)),
        churn::steadily(20.0, move |count| touch_slice(&other, service(count))),
    ]
}

/// The few bytes that come meanwhile are the answer to its Lease, and its watches' renewals.
fn what_no_route_names(lab: &Lab, agent: &Agent, relay: &Relay, report: &mut Report) {
    sleep(Duration::from_secs(3));
    let read = || (agent.metric("serviceroute_events_total"), relay.bytes_to_clients());
    let before = read();
    for count in 0..100 {
        touch_node(&lab.api, count);
        touch_slice(&lab.api, ROUTES + count);
    }
    sleep(Duration::from_millis(500));
    let (events, bytes) = (read().0 - before.0, read().1 - before.1);
    let result = format!("{events} events, and {bytes} bytes in all, during 100 writes of each");
    report.row(
        "Bytes for a Node's status, or a slice that no route names",
        "no event",
        result,
        Some(events == 0.0),
    );
}

/// Each gets the resolver, and a tenth of the other routes.
fn start_pods(
    lab: &Lab,
    node: &Node,
    plugin: &mut nri::Plugin,
    report: &mut Report,
) -> Vec<lab::Pod> {
    let start = |number| {
        let pod = lab.starting_pod(node, &format!("shop-{}/web-{number}", number % 10), |pod| pod);
        let started = Instant::now();
        plugin.run(&pod.sandbox);
        let held = milliseconds(started.elapsed());
        pod.ask(V4.frontend());
        lab.api.set_status(pod.object());
        (held, pod)
    };
    let (holds, pods): (Vec<_>, Vec<_>) = (0..LOCAL_PODS).map(start).unzip();
    let holds = Samples::from_iter(holds);
    report.within(
        "Time that a pod's start is held, p50",
        3.0,
        holds.median(),
        "ms",
        &format!("p99 {:.2} ms", holds.percentile(99)),
    );
    pods
}

/// The agent reaches two API servers through a load balancer.
pub fn rolling_restart(report: &mut Report) {
    let lab = Lab::start(BINARY);
    let (node, balancer) = (lab.pod_node(HERE), Relay::to(lab.control_plane.address));
    let (address, _server) = lab.control_plane.start_another();
    // A server keeps a custom kind's history only from its first request, which other nodes would have made.
    for kind in ["ClusterServiceRoute", "ServiceRouteNode"] {
        lab::eventually(|| {
            lab::Api::new(address).text(
                "GET",
                &Object::collection(lab::pods::API_VERSION, kind),
                None,
            )
        });
    }
    let objects = |it| [nth_service(it), nth_slice(it, ENTRIES_PER_SERVICE), nth_route(it, "shop")];
    site::apply_all(&lab, (0..ROUTES).flat_map(objects));
    let kubeconfig = lab.control_plane.kubeconfig_with(balancer.address, json!({"token": "agent"}));
    let agent = lab.pod_agent(&node).as_shipped().kubeconfig(kubeconfig).start();
    site::let_writes_settle(&agent, "condition");
    resumption("After one of two API servers stops", &agent, &balancer, report, || {
        balancer.lead_to(address);
        lab.control_plane.kill();
    });
}

fn resumption(
    measure: &str,
    agent: &Agent,
    relay: &Relay,
    report: &mut Report,
    fault: impl FnOnce(),
) {
    let read = || (agent.metric("serviceroute_store_lists_total"), relay.bytes_to_clients());
    let before = read();
    fault();
    let restarted = jiff::Timestamp::now().as_second() as f64;
    lab::within(Duration::from_mins(3), || {
        let metrics = agent.public.metrics();
        let mut contacts = metrics.series("serviceroute_store_last_contact_timestamp_seconds");
        contacts.all(|(_, time)| time >= restarted).then_some(()).ok_or("a watch is not back")
    });
    sleep(Duration::from_secs(12));
    let (lists, bytes) = (read().0 - before.0, read().1 - before.1);
    let result = format!("{lists} lists, of {:.2} MB in all", megabytes(bytes));
    report.row(measure, "it resumes", result, Some(lists == 0.0));
}
