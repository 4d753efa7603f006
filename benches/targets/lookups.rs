//! The cost of a lookup as the cluster grows, and with the API server frozen.

use std::collections::HashMap;
use std::hint::black_box;
use std::net::Ipv4Addr;
use std::thread;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Query as Parameters, Request};
use itertools::Itertools;
use lab::builtin::{pod, service, slice};
use lab::objects::Object;
use lab::{Http, Lab, Signal};
use serde_json::{Value, json};
use serviceroute::lookup::{Answer, Lookups, Query, Settings};

use crate::report::{Report, Samples, mebibytes, milliseconds};
use crate::{BINARY, site};

const PODS_PER_SERVICE: u32 = 10;

pub fn run(report: &mut Report) {
    let [few, many] = [1_000, 100_000].map(|pods| crate::child(&format!("lookups:{pods}")));
    let pair = |field: &str| [&many, &few].map(|it| it[field].as_f64().unwrap());
    report.at_most("Lookup in process, 100,000 pods against 1,000", 3.0, pair("lookup"), "µs");
    report.note(
        "Lookups a second on one core, 100,000 pods",
        format!("{:.0}", 1e6 / pair("lookup")[0]),
    );
    let per_pod = (pair("resident")[0] - pair("resident")[1]) / 99_000.0;
    report.row(
        "Lookup store, per pod",
        "at most 600 bytes",
        format!("{per_pod:.0} bytes"),
        Some(per_pod <= 600.0),
    );

    let lab = Lab::start(BINARY);
    site::apply_all(&lab, (0..1_000).map(nth_pod));
    for source in ["watch", "on-demand"] {
        frozen(&lab, source, report);
    }
}

fn address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from(0x0b00_0000 + number)
}

fn nth_service(number: u32) -> Object {
    let address = Ipv4Addr::from(0x0a60_0100 + number).to_string();
    let key = format!("team-{}/storefront-{number}", number % 50);
    service(&key, &address, json!({"app.kubernetes.io/instance": format!("storefront-{number}")}))
        .set("/spec/clusterIPs", [address])
}

fn nth_pod(number: u32) -> Object {
    let service = nth_service(number / PODS_PER_SERVICE);
    let replica_set = format!("{}-7d9c6b5f48", service.name());
    pod(&format!("{}/{replica_set}-{number}", service.namespace()), &[&address(number).to_string()])
        .set("/metadata/uid", format!("{number:036}"))
        .label("app.kubernetes.io/name", "storefront")
        .label("app.kubernetes.io/instance", service.name())
        .label("app.kubernetes.io/version", "1.2.3")
        .label("service.istio.io/canonical-name", service.name())
        .label("pod-template-hash", "7d9c6b5f48")
        .label("team", service.namespace())
        .owned_by("ReplicaSet", &replica_set)
}

/// Serves paged lists from memory, since an API server would take minutes to fill.
fn replay_server(pods: u32) -> axum::Router {
    let serve = move |Parameters(parameters): Parameters<HashMap<String, String>>,
                      request: Request| async move {
        if parameters.contains_key("watch") {
            return Body::from_stream(futures::stream::pending::<std::io::Result<String>>());
        }
        let nth_slice = |number| {
            let backends = (0..PODS_PER_SERVICE)
                .map(|it| address(number * PODS_PER_SERVICE + it))
                .collect_vec();
            slice(&format!("slice-{number}"), &nth_service(number), &backends, true)
        };
        let (total, nth): (u32, &dyn Fn(u32) -> Object) =
            match request.uri().path().rsplit('/').next() {
                Some("pods") => (pods, &nth_pod),
                Some("services") => (pods / PODS_PER_SERVICE, &nth_service),
                Some("endpointslices") => (pods / PODS_PER_SERVICE, &nth_slice),
                _ => (0, &nth_pod),
            };
        let start = parameters.get("continue").map_or(0, |token| token.parse().unwrap());
        let end = total.min(start + 500);
        let metadata = json!({"resourceVersion": "1", "continue": if end < total { end.to_string() } else { String::new() }});
        format!(
            r#"{{"metadata": {metadata}, "items": [{}]}}"#,
            (start..end).map(|it| nth(it).0).join(",")
        )
        .into()
    };
    axum::Router::new().fallback(serve)
}

pub fn in_process(pods: u32) -> Value {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let lookups = runtime.block_on(async {
        let lookups =
            Lookups::start(kube::Client::new(replay_server(pods), "default"), Settings::default())
                .unwrap();
        while !lookups.is_ready() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        lookups
    });
    let resident = lab::process_status(std::process::id(), "VmRSS") * 1024;
    let round = |_| {
        let started = Instant::now();
        for _ in 0..100_000 {
            let answer = lookups.get(&Query::Address(address(fastrand::u32(..pods)).into()));
            assert!(matches!(black_box(answer), Answer::Found(it) if it.service.is_some()));
        }
        started.elapsed().as_secs_f64() * 10.0
    };
    json!({"lookup": (0..9).map(round).collect::<Samples>().median(), "resident": resident})
}

/// Nine rounds healthy and nine frozen, each with 2,000 addresses that are new to the server.
fn frozen(lab: &Lab, source: &str, report: &mut Report) {
    let server = lab.lookup_server(lab.control_plane.kubeconfig("admin"), &["--source", source]);
    server.http.wait_until_ready();
    let clients = (0..50).map(|_| Http::new(&server.http.address)).collect_vec();
    let mut blocks = 1..;
    let mut p99 = || {
        let asking = clients.iter().zip(blocks.by_ref()).map(|(client, block): (&Http, u32)| {
            let ask = move |number| {
                let started = Instant::now();
                assert_eq!(
                    client.get(&format!("/v1/ip/{}", address(1_000 + block * 40 + number))).0,
                    200
                );
                milliseconds(started.elapsed())
            };
            move || (0..40).map(ask).collect_vec()
        });
        thread::scope(|scope| {
            let threads = asking.map(|ask| scope.spawn(ask)).collect_vec();
            threads
                .into_iter()
                .flat_map(|it| it.join().unwrap())
                .collect::<Samples>()
                .percentile(99)
        })
    };
    let usage = || mebibytes(server.process.status("VmRSS"));
    let mut median_p99 = || {
        let round = |_| (p99(), thread::sleep(Duration::from_secs(1))).0;
        (0..9).map(round).collect::<Samples>().median()
    };
    let healthy = (median_p99(), usage());
    lab.control_plane.signal(Signal::SIGSTOP);
    let frozen = (median_p99(), usage());
    lab.control_plane.signal(Signal::SIGCONT);

    let measure = |what| format!("Lookup server frozen against healthy, `{source}`, {what}");
    report.at_most(&measure("p99"), 1.5, [frozen.0, healthy.0], "ms");
    report.at_most(&measure("memory"), 1.1, [frozen.1, healthy.1], "MiB");
}
