//! One set of matching cases for both sources.

use std::collections::HashMap;
use std::net::{IpAddr, UdpSocket};
use std::sync::{Arc, Mutex};

use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{RData, Record};
use jiff::Timestamp;
use lab::builtin::{node, pod, service, service_entry, service_entry_crd, slice};
use lab::objects::{attachment, vpc};
use lab::{Lab, dns, run, until_eq};
use serde_json::json;

use super::{EAGER, Server, summary};
use crate::harness::{BINARY, scenarios};

scenarios! {
    [] =>
        both_sources_match_alike,
        both_sources_follow_hosts_and_a_late_istio,
        a_malformed_key_or_an_oversized_batch_is_refused,
        the_command_asks_once;
}

fn fill(lab: &Lab) {
    let minute = Timestamp::now().as_second() / 60;
    let web =
        service("shop/web", "10.96.0.10", json!({"app": "web"})).set("/spec/type", "LoadBalancer");
    let big = service("shop/big", "None", json!(null));
    let many: Vec<_> = (0..1000).map(|n| format!("10.2.{}.{}", n / 250, n % 250 + 1)).collect();
    let fixed = |key, addresses: &[&str]| {
        service_entry(key, "STATIC", &["a.example"]).set("/spec/addresses", addresses)
    };
    lab.install([service_entry_crd()]);
    lab.api.apply_all([
        node("node-a", "192.168.0.1", "203.0.113.1"),
        node("node-b", "192.168.0.2", "203.0.113.2"),
        node("node-c", "192.168.0.3", "10.96.0.11"),
        service("shop/behind-node", "10.96.0.11", json!({"app": "none"})),
        pod("shop/behind-service", &["10.96.0.10"]),
        web.clone().set("/status/loadBalancer/ingress", [json!({"ip": "203.0.113.10"})]),
        service("shop/partial", "", json!({"app": "web", "tier": "gold"})),
        service("aaa/foreign", "", json!({"app": "web"})),
        service("shop/everything", "", json!({})),
        slice("web-1", &web, &["10.1.0.2"], false),
        slice("big-1", &big, &many, true),
        slice("big-2", &big, &["10.1.0.3"], true),
        big,
        pod("shop/web-5d8f-x1", &["10.1.0.1", "fd01::1"])
            .label("app", "web")
            .label("pod-template-hash", "5d8f")
            .owned_by("ReplicaSet", "web-5d8f"),
        pod("shop/report-1", &["10.1.0.2"]).owned_by("Job", &format!("report-{minute}")),
        pod("shop/migrate-1", &["10.1.0.3"])
            .label("app", "web")
            .owned_by("Job", "migrate-20260101"),
        pod("shop/meshed", &["10.1.0.4"]).label("service.istio.io/canonical-name", "cart"),
        pod("aaa/finished", &["10.1.0.4"]).set("/status/phase", "Succeeded"),
        pod("shop/daemon", &["192.168.0.1"]).set("/spec/hostNetwork", true),
        pod("shop/stray", &["192.168.0.9"]).set("/spec/hostNetwork", true),
        fixed("mesh/b-wide", &["198.51.100.0/24", "fd77::/64", "not an address", "192.168.0.2"]),
        fixed("mesh/c-narrow", &["198.51.100.7"])
            .set("/spec/endpoints", [json!({"address": "198.51.101.1"})]),
        fixed("mesh/passthrough", &["198.51.102.1"]).set("/spec/resolution", "NONE"),
        fixed("ignored/all", &["0.0.0.0/0"]),
        attachment("web", &vpc("blue/main", "1"), "node-a").consumer(),
        attachment("db", &vpc("green/main", "jU"), "node-a").consumer(),
    ]);
}

fn both_sources_match_alike() {
    let lab = Lab::start(BINARY);
    fill(&lab);
    let cases = [
        ("198.51.100.7", "ServiceEntry mesh/b-wide"),
        ("fd77::9", "ServiceEntry mesh/b-wide"),
        ("192.168.0.2", "ServiceEntry mesh/b-wide"),
        ("198.51.101.1", "ServiceEntry mesh/c-narrow"),
        ("198.51.102.1", "NotFound"),
        ("192.168.0.1", "Node /node-a"),
        ("203.0.113.1", "Node /node-a"),
        ("192.168.0.9", "NotFound"),
        ("10.96.0.11", "Node /node-c"),
        ("10.96.0.10", "Service shop/web"),
        ("203.0.113.10", "Service shop/web"),
        ("::ffff:10.1.0.1", "Pod shop/web-5d8f-x1"),
        ("fd01:0::1", "Pod shop/web-5d8f-x1"),
        ("10.1.0.4", "Pod shop/meshed"),
        ("shop/daemon", "Pod shop/daemon"),
        ("shop/absent", "NotFound"),
        ("10.0.0.2?vpc=1", "VPCAttachment blue/web"),
        ("fd00::2?vpc=jU", "VPCAttachment green/db"),
        ("10.0.0.2?vpc=7", "NotFound"),
        ("10.0.0.2", "NotFound"),
    ];
    for source in ["--source=watch", "--source=on-demand"] {
        let server = Server::start(&lab, &[source, "--ignore-service-entry-namespace=ignored"]);
        for (key, expected) in cases {
            server.expect(key, expected);
        }
        assert_eq!(server.ask("fd77::9")["displayName"], "b-wide.mesh");
        assert_eq!(server.ask("10.1.0.4")["displayName"], "cart.shop");
        assert_eq!(server.expect("aaa/finished", "Pod aaa/finished")["ended"], true);
        let web = json!({
            "state": "Found", "kind": "Pod", "namespace": "shop", "name": "web-5d8f-x1",
            "uid": lab.api.get(&pod("shop/web-5d8f-x1", &[]))["metadata"]["uid"], "ended": false,
            "displayName": "web.shop", "labels": {"app": "web", "pod-template-hash": "5d8f"},
            "node": "node-a", "workload": {"kind": "Deployment", "name": "web"}, "service": "shop/web",
        });
        assert_eq!(server.expect("10.1.0.1", "Pod shop/web-5d8f-x1"), web);

        let report = server.expect("10.1.0.2", "Pod shop/report-1");
        assert_eq!(
            json!([report["workload"], report["service"]]),
            json!([{"kind": "CronJob", "name": "report"}, null])
        );
        // By address the slices come first, and by name only selectors count.
        let migrate = server.expect("10.1.0.3", "Pod shop/migrate-1");
        assert_eq!(
            json!([migrate["workload"]["kind"], migrate["service"]]),
            json!(["Job", "shop/big"])
        );
        assert_eq!(server.expect("shop/migrate-1", "Pod shop/migrate-1")["service"], "shop/web");

        let batch =
            json!({"ips": ["10.9.9.9", "192.168.0.1"], "pods": ["shop/meshed"], "wait": true});
        let answers: serde_json::Value =
            serde_json::from_str(&server.post("/v1/resolve", &batch.to_string()).1).unwrap();
        let answers = [&answers["ips"][0], &answers["ips"][1], &answers["pods"][0]].map(summary);
        assert_eq!(answers, ["NotFound", "Node /node-a", "Pod shop/meshed"]);
    }
}

fn both_sources_follow_hosts_and_a_late_istio() {
    let lab = Lab::start(BINARY);
    let zone = Arc::new(Mutex::new(HashMap::<String, IpAddr>::new()));
    let (socket, records) = (UdpSocket::bind("127.0.0.1:0").unwrap(), zone.clone());
    let dns_server = format!("--dns-server={}", socket.local_addr().unwrap());
    let _dns = dns::serve_udp(socket, move |query: &Query, _| {
        let address = records.lock().unwrap().get(&query.name.to_ascii()).copied();
        let record = address.map(|it| Record::from_rdata(query.name.clone(), 1, RData::from(it)));
        record.into_iter().filter(|it| it.record_type() == query.query_type).collect()
    });
    let publish = |host: &str, address: &str| {
        zone.lock().unwrap().insert(format!("{host}."), address.parse().unwrap())
    };
    let servers = [
        Server::start(&lab, &[&dns_server]),
        Server::start(&lab, &[&EAGER[..], &[&dns_server]].concat()),
    ];
    let expect =
        |key, expected| servers.iter().for_each(|server| drop(server.expect(key, expected)));
    expect("198.51.100.1", "NotFound");

    publish("db.test", "198.51.100.1");
    lab.install([service_entry_crd()]);
    let entry = lab.api.apply(&service_entry(
        "mesh/db",
        "DNS",
        &["db.test", "*.test", "late.test", "not a host"],
    ));
    expect("198.51.100.1", "ServiceEntry mesh/db");

    publish("db.test", "198.51.100.2");
    publish("late.test", "fd77::1");
    expect("198.51.100.2", "ServiceEntry mesh/db");
    expect("fd77::1", "ServiceEntry mesh/db");
    expect("198.51.100.1", "NotFound");

    lab.api.delete(&entry);
    expect("198.51.100.2", "NotFound");

    lab.api.apply(&service_entry("mesh/db", "DNS_ROUND_ROBIN", &["db.test"]));
    expect("198.51.100.2", "ServiceEntry mesh/db");
    lab.api.delete(&service_entry_crd());
    expect("198.51.100.2", "NotFound");
}

fn a_malformed_key_or_an_oversized_batch_is_refused(lab: &Lab) {
    let server = Server::start(lab, &[]);
    for (path, words) in [
        ("/v1/ip/10.0.0", "expected an IP address"),
        ("/v1/ip/fe80::1%25eth0", "expected an IP address"),
        ("/v1/ip/10.0.0.1?vpc=", "status.vpc"),
        ("/v1/ip/10.0.0.1?vcp=1", "unknown field"),
        ("/v1/pod/Shop/web", "expected NAMESPACE/NAME"),
    ] {
        let (status, body) = server.get(path);
        assert!(status == 400 && body.contains(words), "{path}: {status} {body}");
    }
    let addresses = |count| json!({"ips": vec!["10.0.0.1"; count], "pods": null}).to_string();
    for (batch, expected, words) in [
        (r#"{"ips": ["10.0.0.1", "ten"]}"#.into(), 400, "ips[1]"),
        (r#"{"pods": ["web"]}"#.into(), 400, "pods[0]"),
        (r#"{"ip": []}"#.into(), 400, "unknown field"),
        (addresses(10_001), 413, "10000"),
        (addresses(10_000), 200, "NotFound"),
    ] {
        let (status, body) = server.post("/v1/resolve", &batch);
        assert!(status == expected && body.contains(words), "{status} {body:.200}");
    }
    until_eq(|| server.metrics().sum(r#"serviceroute_lookups_total{state="NotFound"}"#), 10_000.0);
}

fn the_command_asks_once() {
    let lab = Lab::start(BINARY);
    fill(&lab);
    let lookup = |arguments: &str| {
        let mut command = lab.serviceroute();
        command
            .args(["lookup", "--ignore-service-entry-namespace=ignored"])
            .args(arguments.split(' '));
        command
    };
    insta::assert_snapshot!(
        "lookup",
        run(&mut lookup("-n shop 10.1.0.1 report-1 192.168.0.1 fd77::9"))
    );
    let named = run(&mut lookup(
        "shop/meshed -o json --pod-name-rule ${pod.spec.containers.1.name}@${pod.spec.nodeName}",
    ));
    assert!(named.contains(r#""displayName": "proxy@node-a""#), "{named}");
    let entry = run(&mut lookup("fd77::9 --service-entry-name-rule ${serviceEntry.spec.hosts.0}"));
    assert!(entry.contains("a.example"), "{entry}");
    assert!(run(&mut lookup("--vpc jU 10.0.0.2")).contains("green/db"));

    let status = |arguments| lookup(arguments).output().unwrap().status.code();
    assert_eq!([status("10.9.9.9"), status("10.9.9")], [Some(1), Some(2)]);
    lab.control_plane.kill();
    assert_eq!(status("10.1.0.1"), Some(2));
}
