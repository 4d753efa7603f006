//! What a Service and its slices say about where new flows go.

use std::collections::BTreeSet;
use std::io::ErrorKind::ConnectionRefused;
use std::time::Duration;

use lab::objects::Object;
use lab::pods::{route, service, slices};
use lab::{Family::V4, Lab, PATIENCE, dns, until_eq};
use serde_json::{Value, json};

use super::{apply_fully, pod_site};
use crate::harness::scenarios;
use crate::probes::{accepted, expect, let_writes_settle};
use crate::site::{Member, Site};

scenarios! {
    [Root] =>
        a_client_keeps_its_producer_until_its_affinity_times_out,
        a_local_traffic_policy_never_leaves_the_node,
        hints_are_honoured_within_the_locality,
        pods_count_although_their_node_lists_their_addresses,
        a_service_with_no_usable_entry_is_named_as_the_cause,
        a_route_over_a_cluster_ip_is_warned_of;
}

/// Who answers 60 queries from new ports.
fn reached(web: &Member) -> BTreeSet<String> {
    (0..60).map(|_| web.ask(V4.frontend()).producer).collect()
}

fn set_locality(site: &Site<'_>, locality: &str) {
    site.lab.api.apply(&site.grants[0].clone().set("/spec/to/locality", locality));
    site.settle();
}

fn patch_service(site: &Site<'_>, spec: Value) {
    apply_fully(site, "Service", || {
        site.lab.api.patch(&service("dns/resolver"), "", json!({"spec": spec}))
    });
}

fn a_client_keeps_its_producer_until_its_affinity_times_out(lab: &Lab) {
    let mut site = pod_site(lab);
    let producers = [(0, "a"), (1, "b"), (1, "c")].map(|(node, name)| site.producer(node, name));
    let web = site.consumer(0, "web");
    set_locality(&site, "Any");
    assert_eq!(reached(&web).len(), 3);
    patch_service(&site, json!({"sessionAffinity": "ClientIP"}));
    let first = reached(&web);
    let connect =
        |_| dns::ask_over(&mut web.connect(V4.frontend(), PATIENCE).unwrap()).unwrap().producer;
    assert_eq!((first.len(), (0..30).map(connect).collect::<BTreeSet<_>>().len()), (1, 1));
    site.start(&[]);
    assert_eq!(reached(&web), first);

    site.dismiss(producers.iter().find(|producer| first.contains(producer.object.name())).unwrap());
    site.settle();
    let second = reached(&web);
    assert!(second.len() == 1 && second != first, "{second:?}");

    patch_service(&site, json!({"sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 1}}}));
    // Each pause gives it an even chance of the other one.
    let after_a_pause = |_| {
        std::thread::sleep(Duration::from_millis(1100));
        web.ask(V4.frontend()).producer
    };
    assert!((0..30).map(after_a_pause).any(|producer| !second.contains(&producer)));
}

fn a_local_traffic_policy_never_leaves_the_node(lab: &Lab) {
    let site = pod_site(lab);
    let [near, _far] = [(0, "near"), (1, "far")].map(|(node, name)| site.producer(node, name));
    let web = site.consumer(0, "web");
    set_locality(&site, "Any");
    patch_service(&site, json!({"internalTrafficPolicy": "Local"}));
    assert_eq!(reached(&web), ["near".into()].into());
    site.dismiss(&near);
    site.settle();
    assert_eq!(web.try_ask(V4.frontend()).unwrap_err().kind(), ConnectionRefused);
    expect(&site, "explain pod/web -n blue", 1, "on this pod's node");
}

fn hints_are_honoured_within_the_locality(lab: &Lab) {
    let site = pod_site(lab);
    let producers = [(0, "a"), (1, "b"), (1, "c")].map(|(node, name)| site.producer(node, name));
    let web = site.consumer(0, "web");
    let set_zone = |zone: &str| {
        let labels = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}});
        apply_fully(&site, "ServiceRouteNode", || {
            lab.api.patch(&Object::new("v1", "Node", "node-a"), "", labels)
        });
    };
    let hint = |hints: &[(usize, Value)]| {
        let entries: Vec<_> =
            hints.iter().map(|(place, _)| (&producers[*place].object, "ready")).collect();
        let [mut slice, _] = slices(&service("dns/resolver"), &entries);
        for (place, (_, hints)) in
            hints.iter().enumerate().filter(|(_, (_, hints))| !hints.is_null())
        {
            slice = slice.set(&format!("/endpoints/{place}/hints"), hints);
        }
        apply_fully(&site, "EndpointSlice", || _ = lab.api.apply(&slice));
    };
    let assert_reach =
        |names: &str| assert_eq!(reached(&web).into_iter().collect::<String>(), names);
    let zone = |zone: &str| json!({"forZones": [{"name": zone}]});
    let both = |node: &str, zone: &str| json!({"forNodes": [{"name": node}], "forZones": [{"name": zone}]});

    set_locality(&site, "Any");
    set_zone("east");
    hint(&[(0, zone("west")), (1, zone("east")), (2, zone("west"))]);
    assert_reach("b");
    set_zone("west");
    assert_reach("ac");
    set_zone("north");
    assert_reach("abc");
    set_zone("east");
    hint(&[(0, Value::Null), (1, zone("east")), (2, zone("west"))]);
    assert_reach("abc");
    hint(&[(0, both("node-b", "west")), (1, both("node-b", "east")), (2, both("node-a", "west"))]);
    assert_reach("c");
    set_locality(&site, "PreferSameNode");
    assert_reach("a");
    hint(&[(1, zone("east")), (2, zone("west"))]);
    assert_reach("b");
}

fn pods_count_although_their_node_lists_their_addresses(lab: &Lab) {
    let site = pod_site(lab);
    let (producer, consumers) = (site.producer(0, "resolver"), site.consumers());
    let addresses = [site.nodes[0].address.into(), producer.backend(V4).ip()];
    let addresses = addresses
        .map(|address: std::net::IpAddr| json!({"type": "InternalIP", "address": address}));
    super::apply_on(&site.agents[..1], "Node", || {
        lab.api.patch(
            &Object::new("v1", "Node", "node-a"),
            "/status",
            json!({"status": {"addresses": addresses}}),
        )
    });
    consumers.iter().for_each(|web| _ = web.ask(V4.frontend()));
}

fn a_service_with_no_usable_entry_is_named_as_the_cause(lab: &Lab) {
    let site = pod_site(lab);
    let _web = site.consumer(0, "web");
    lab.api.delete(&site.grants[0]);
    let on_host =
        lab::builtin::pod("dns/on-host", &[&site.nodes[0].address.to_string(), "fd00::1"]);
    let [host_slice, _] =
        slices(&service("dns/host"), &[(&on_host.set("/metadata/uid", "1"), "ready")]);
    let outside = lab::builtin::slice("outside", &service("dns/outside"), &["192.0.2.7"], true);
    let alias = Object::new("v1", "Service", "dns/alias")
        .set("/spec", json!({"type": "ExternalName", "externalName": "example.com"}));
    lab.api.apply_all([service("dns/host"), service("dns/outside"), alias, host_slice, outside]);
    let_writes_settle(&site.agents);

    for (name, cause) in [
        ("host", "on the host's network"),
        ("outside", "outside the cluster"),
        ("alias", "is an ExternalName"),
    ] {
        let route = lab.api.apply(&route(name, &format!("dns/{name}")));
        until_eq(|| accepted(lab, &route)["reason"].clone(), "UnusableService");
        assert!(accepted(lab, &route)["message"].as_str().unwrap().contains(cause));
        expect(&site, "status", 1, cause);
        expect(&site, &format!("wait csvcroute/{name}"), 1, cause);
        let events = || {
            let mut all = lab.api.list("/apis/events.k8s.io/v1/namespaces/default/events");
            all.retain(|event| event["regarding"]["uid"] == route.uid());
            all.into_iter().map(|mut event| event["type"].take()).collect::<Vec<_>>()
        };
        until_eq(events, ["Warning"]);
        lab.api.delete(&route);

        let own = lab.api.apply(&lab::pods::route(name, &format!("*/{name}")));
        let _consumer = lab.pod(&site.nodes[0], &format!("dns/client-of-{name}"));
        expect(&site, &format!("explain pod/client-of-{name} -n dns"), 1, cause);
        lab.api.delete(&own);
    }
}

fn a_route_over_a_cluster_ip_is_warned_of(lab: &Lab) {
    let site = pod_site(lab);
    let (_producer, _web) = (site.producer(0, "resolver"), site.consumer(0, "web"));
    lab.api.apply(&service("dns/cluster").set("/spec/clusterIP", "10.96.0.10"));
    lab.api.apply(&site.grants[0].clone().set("/spec/addresses", ["10.96.0.10"]));
    for command in ["status", "explain pod/web -n blue"] {
        expect(&site, command, 0, "socketLB.hostNamespaceOnly");
    }
}
