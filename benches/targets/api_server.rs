//! What 100 real agents cost the real API server.

use std::thread::sleep;
use std::time::Duration;

use itertools::Itertools;
use lab::{Lab, Metrics};

use crate::pods::{nth_route, nth_service, nth_slice};
use crate::report::Report;
use crate::{BINARY, site};

const AGENTS: usize = 100;
const ROUTES: usize = 100;

pub fn run(report: &mut Report) {
    let lab = Lab::start(BINARY);
    let nodes = (0..AGENTS).map(|number| lab.pod_node(&format!("node-{number}"))).collect_vec();
    site::apply_all(
        &lab,
        (0..ROUTES).flat_map(|it| [nth_service(it), nth_slice(it, 20), nth_route(it, "shop")]),
    );
    // Its CPU seconds and its requests so far.
    let read = || {
        let metrics = Metrics(lab.api.text("GET", "/metrics", None).unwrap());
        [metrics.sum("process_cpu_seconds_total"), metrics.sum("apiserver_request_total")]
    };
    let during = |length: Duration, action: &dyn Fn()| {
        let before = read();
        action();
        sleep(length);
        let after = read();
        [0, 1].map(|column| after[column] - before[column])
    };
    let length = Duration::from_secs(50);
    let alone = during(length / 5, &|| ()).map(|total| total * 5.0);

    let agents = nodes.iter().map(|node| lab.pod_agent(node).as_shipped().start()).collect_vec();
    site::let_writes_settle(&agents[0], "condition");
    let idle = during(length, &|| ());
    let [cpu, requests] =
        [0, 1].map(|column| (idle[column] - alone[column]) / AGENTS as f64 / length.as_secs_f64());
    report.note(
        "The API server's load for each of 100 agents, idle",
        format!("{:.2} ms of CPU and {requests:.2} requests a second", cpu * 1e3),
    );

    const EDITS: usize = 10;
    let edited = during(Duration::ZERO, &|| {
        for priority in 1..=EDITS {
            lab.api.apply(&nth_route(0, "shop").set("/spec/priority", priority));
            sleep(length / EDITS as u32);
        }
    });
    let [cpu, requests] =
        [0, 1].map(|column| (edited[column] - idle[column]) / (AGENTS * EDITS) as f64);
    report.note(
        "And for one route's edit, beyond that",
        format!("{:.2} ms of CPU and {requests:.2} requests", cpu * 1e3),
    );
}
