//! Lookups while the API server is slow, frozen or unwilling.

use std::thread;

use lab::builtin::{node, pod};
use lab::{Lab, Relay, Signal, until, until_eq};
use serde_json::{Value, json};

use super::{Server, summary};
use crate::harness::{BINARY, scenarios};

scenarios! {
    [] =>
        a_miss_before_the_first_list_is_unknown_and_not_remembered,
        a_forbidden_kind_is_skipped_and_heals,
        a_410_serves_the_old_state_until_the_new_one_is_whole,
        events_that_come_faster_than_they_are_indexed_are_not_held_in_memory,
        a_frozen_server_costs_a_batch_one_timeout_once,
        on_demand_asks_for_a_forbidden_list_once,
        on_demand_has_at_most_two_reads_in_flight,
        a_full_lane_answers_unknown_and_caches_nothing;
}

fn resolve(server: &Server, batch: &Value) -> Vec<String> {
    let answers: Value =
        serde_json::from_str(&server.post("/v1/resolve", &batch.to_string()).1).unwrap();
    ["ips", "pods"].iter().flat_map(|list| answers[list].as_array().unwrap()).map(summary).collect()
}

fn forbid(lab: &Lab, resources: &[&str]) {
    let [mut role, _] = lab::rbac("lookup");
    let core = role.0["rules"][0]["resources"].as_array_mut().unwrap();
    core.retain(|it| !resources.contains(&it.as_str().unwrap()));
    lab.api.apply(&role);
    for resource in resources {
        let user = "system:serviceaccount:serviceroute-system:serviceroute-lookup";
        let review = json!({"spec": {"user": user, "resourceAttributes": {"verb": "list", "resource": resource}}});
        let ask = || {
            lab.api.request(
                "POST",
                "/apis/authorization.k8s.io/v1/subjectaccessreviews",
                Some(("application/json", &review)),
            )
        };
        until_eq(|| ask().unwrap()["status"]["allowed"].take(), false);
    }
}

fn addresses(block: u8, count: u8) -> Vec<String> {
    (1..=count).map(|host| format!("10.{block}.0.{host}")).collect()
}

fn a_miss_before_the_first_list_is_unknown_and_not_remembered() {
    let lab = Lab::start(BINARY);
    lab.api.apply(&pod("shop/web", &["10.1.0.1"]));
    lab.control_plane.signal(Signal::SIGSTOP);
    let spawn =
        |source| Server(lab.lookup_server(lab.control_plane.kubeconfig("lookup"), &[source]));
    let servers = ["--source=watch", "--source=on-demand"].map(spawn);
    for server in &servers {
        assert_eq!(summary(&server.ask("10.1.0.1")), "Unknown");
        assert_eq!((server.get("/healthz").0, server.get("/readyz").0), (200, 503));
    }

    lab.control_plane.signal(Signal::SIGCONT);
    for server in &servers {
        server.wait_until_ready();
        server.expect("10.1.0.1", "Pod shop/web");
    }
}

fn a_forbidden_kind_is_skipped_and_heals() {
    let lab = Lab::start(BINARY);
    lab.api
        .apply_all([pod("shop/web", &["10.1.0.1"]), node("node-a", "192.168.0.1", "203.0.113.1")]);
    forbid(&lab, &["nodes"]);
    let servers = [Server::start(&lab, &[]), Server::start(&lab, &super::EAGER)];
    for server in &servers {
        server.expect("10.1.0.1", "Pod shop/web");
        assert_eq!(resolve(server, &json!({"ips": ["192.168.0.1"], "wait": true})), ["Unknown"]);
        assert!(server.0.process.log().contains("forbidden; check this account's RBAC"));
    }

    forbid(&lab, &[]);
    for server in &servers {
        server.expect("192.168.0.1", "Node /node-a");
        server.expect("10.9.9.9", "NotFound");
    }
}

fn a_410_serves_the_old_state_until_the_new_one_is_whole() {
    let lab = Lab::start(BINARY);
    let old = lab.api.apply(&pod("shop/old", &["10.1.0.1"]));
    // Large even when compressed.
    let noise = || std::iter::repeat_with(fastrand::alphanumeric).take(2_000).collect::<String>();
    lab.api.apply_all((0..40).map(|number| {
        pod(&format!("shop/filler-{number}"), &[]).set("/metadata/annotations/noise", noise())
    }));
    let relay = Relay::to(lab.control_plane.address);
    let kubeconfig = lab.control_plane.kubeconfig_with(relay.address, json!({"token": "lookup"}));
    let server = Server(lab.lookup_server(kubeconfig, &["--deleted-grace=0s"]));
    server.expect("10.1.0.1", "Pod shop/old");

    server.0.process.signal(Signal::SIGSTOP);
    relay.silence();
    lab.api.delete(&old);
    lab.api.apply(&pod("aaa/new", &["10.1.0.2"]));
    lab.control_plane.restart();
    relay.hang_up();
    relay.cut_after(20_000);
    server.0.process.signal(Signal::SIGCONT);

    until(|| relay.cuts(), |&cuts| cuts >= 2);
    assert!(server.0.process.log().contains("too old resource version"));
    assert_eq!(
        [server.ask("10.1.0.1"), server.ask("10.1.0.2")].each_ref().map(summary),
        ["Pod shop/old", "Unknown"]
    );
    relay.cut_after(0);
    server.expect("10.1.0.2", "Pod aaa/new");
    server.expect("10.1.0.1", "NotFound");
}

fn events_that_come_faster_than_they_are_indexed_are_not_held_in_memory() {
    const EVENTS: u64 = 160;
    const KIB_EACH: u64 = 200;
    let lab = Lab::start(BINARY);
    let web = lab.api.apply(&pod("shop/web", &["10.1.0.1"]));
    let server = Server::start(&lab, &[]);
    let peak_kib = || server.0.process.status("VmHWM");
    let before = peak_kib();

    server.0.process.signal(Signal::SIGSTOP);
    for number in 1..=EVENTS {
        let ballast = "x".repeat(KIB_EACH as usize * 1024);
        let metadata =
            json!({"labels": {"event": number.to_string()}, "annotations": {"ballast": ballast}});
        lab.api.patch(&web, "", json!({"metadata": metadata}));
    }
    server.0.process.signal(Signal::SIGCONT);
    until_eq(|| server.ask("10.1.0.1")["labels"]["event"].take(), EVENTS.to_string());
    let growth = peak_kib() - before;
    assert!(growth < EVENTS * KIB_EACH / 3, "it grew by {growth} KiB");
}

/// Goes by the server's count of timeouts, since a test does not time things.
fn a_frozen_server_costs_a_batch_one_timeout_once() {
    let lab = Lab::start(BINARY);
    lab.api.apply(&pod("shop/cached", &[]));
    let server = Server::start(&lab, &["--source=on-demand", "--batch-timeout=1s"]);
    server.expect("shop/cached", "Pod shop/cached");
    lab.control_plane.signal(Signal::SIGSTOP);

    let unread =
        json!({"pods": (0..50).map(|n| format!("shop/web-{n}")).collect::<Vec<_>>(), "wait": true});
    let waits = || server.metrics().sum("serviceroute_lookup_batch_timeouts_total");
    assert_eq!(resolve(&server, &unread), ["Unknown"; 50]);
    assert_eq!(waits(), 1.0);
    assert_eq!(resolve(&server, &unread), ["Unknown"; 50]);
    assert_eq!(
        resolve(&server, &json!({"pods": ["shop/cached"], "wait": true})),
        ["Pod shop/cached"]
    );
    assert_eq!(waits(), 1.0);
}

fn on_demand_asks_for_a_forbidden_list_once() {
    let lab = Lab::start(BINARY);
    forbid(&lab, &["nodes", "pods"]);
    let server = Server::start(&lab, &["--source=on-demand", "--batch-timeout=1m"]);
    assert_eq!(resolve(&server, &json!({"ips": addresses(1, 40), "wait": true})), ["Unknown"; 40]);

    let refused = || {
        let events =
            lab.control_plane.audit().into_iter().filter(|it| it["responseStatus"]["code"] == 403);
        events.map(|it| it["objectRef"]["resource"].clone()).collect::<Vec<_>>()
    };
    until_eq(refused, ["nodes", "pods"]);
}

fn on_demand_has_at_most_two_reads_in_flight() {
    let lab = Lab::start(BINARY);
    let server = Server::start(&lab, &["--source=on-demand", "--batch-timeout=1m"]);
    thread::scope(|scope| {
        for block in 0..8 {
            let (server, batch) =
                (&server, json!({"ips": addresses(block, 30), "wait": block % 2 == 0}));
            scope.spawn(move || resolve(server, &batch));
        }
    });
    until_eq(|| server.metrics().sum("serviceroute_lookup_read_queue_depth"), 0.0);

    let events = until(|| lab.control_plane.audit(), |events| events.len() % 2 == 0);
    let by_address =
        events.iter().filter(|it| it["requestURI"].as_str().unwrap().contains("podIP%3D"));
    assert_eq!(by_address.count(), 2 * 240);
    assert!(events.iter().all(|it| it["verb"] == "list"));

    // A frozen etcd holds every request that arrives.
    lab.control_plane.signal_etcd(Signal::SIGSTOP);
    thread::scope(|scope| {
        for block in 0..8 {
            let pods: Vec<_> = (0..30).map(|number| format!("shop/web-{block}-{number}")).collect();
            let (server, batch) = (&server, json!({"pods": pods, "wait": block % 2 == 0}));
            scope.spawn(move || resolve(server, &batch));
        }
        until_eq(|| server.metrics().sum("serviceroute_lookup_read_queue_depth"), 240.0);
        let arrivals = || lab.control_plane.audit().iter().filter(|it| it["verb"] == "get").count();
        until(arrivals, |&count| count >= 2);
        // Nothing signals that no third is coming.
        thread::sleep(std::time::Duration::from_millis(500));
        assert_eq!(arrivals(), 2);
        lab.control_plane.signal_etcd(Signal::SIGCONT);
    });
}

fn a_full_lane_answers_unknown_and_caches_nothing() {
    let lab = Lab::start(BINARY);
    lab.api.apply(&pod("shop/web", &["10.1.0.9"]));
    let server = Server::start(&lab, &["--source=on-demand", "--read-queue=3"]);
    lab.control_plane.signal(Signal::SIGSTOP);
    assert_eq!(resolve(&server, &json!({"ips": addresses(1, 9)})), ["Unknown"; 9]);
    assert_eq!(server.metrics().sum("serviceroute_lookup_read_queue_depth"), 3.0);

    lab.control_plane.signal(Signal::SIGCONT);
    server.expect("10.1.0.9", "Pod shop/web");
}
