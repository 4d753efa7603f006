//! An agent hears only of the Services and slices that routes name.

use std::net::{Ipv4Addr, SocketAddr};

use lab::objects::Object;
use lab::pods::{route, service, slices};
use lab::{Family::V4, Lab, Signal, Traffic, builtin, eventually, until_eq};

use super::with_runtime;
use crate::harness::{BINARY, scenarios};

scenarios! {
    [Root] =>
        what_no_route_names_is_never_sent,
        a_new_services_route_answers_the_first_packet_however_many_there_are,
        a_slice_that_moves_between_two_services_follows_its_label,
        a_slice_with_bytes_that_are_no_text_holds_up_nothing,
        an_edit_whose_service_cannot_be_listed_still_revokes_and_the_failure_stays_in_sight,
        a_refused_watch_of_slices_is_told_in_the_servers_words,
        a_restore_brings_back_the_slices_of_its_time;
}

fn address_of(number: u8) -> SocketAddr {
    (Ipv4Addr::new(198, 19, 0, number + 1), 53).into()
}

fn nth_route(number: u8) -> Object {
    route(&format!("route-{number}"), &format!("dns/service-{number}"))
        .set("/spec/addresses", [address_of(number).ip()])
}

fn what_no_route_names_is_never_sent(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let (resolver, web) = (lab.pod(&node, "dns/resolver").serving(), lab.pod(&node, "shop/web"));
    lab.api.apply(&nth_route(0));
    lab.serve("dns/other", &[(&resolver, "ready")]);
    let agent = lab.pod_agent(&node).start();
    for key in ["dns/another", "shop/service-0", "dns/service-0"] {
        lab.serve(key, &[(&resolver, "ready")]);
    }
    lab.api.apply(&builtin::node("node-z", "10.250.0.99", "192.0.2.1"));
    eventually(|| web.try_ask(address_of(0)));
    let events = |kind| agent.metric(&format!(r#"serviceroute_events_total{{kind="{kind}"}}"#));
    until_eq(|| ["Service", "EndpointSlice", "Node"].map(events), [1.0, 2.0, 1.0]);
}

/// On the way, the Services come to share watches.
fn a_new_services_route_answers_the_first_packet_however_many_there_are(lab: &Lab) {
    const SERVICES: u8 = 20;
    let node = lab.pod_node("node-a");
    let [first, second] = ["dns/first", "dns/second"].map(|key| lab.pod(&node, key).serving());
    (0..SERVICES)
        .for_each(|number| lab.serve(&format!("dns/service-{number}"), &[(&first, "ready")]));
    let (agent, mut plugin, _runtime) =
        with_runtime(lab, &node, &[&first.sandbox, &second.sandbox]);
    let (mut pods, mut traffic) = (Vec::new(), None);
    for number in 0..SERVICES {
        let pod = lab.starting_pod(&node, &format!("shop/web-{number}"), |pod| pod);
        let routes = || agent.metric(r#"serviceroute_events_total{kind="ClusterServiceRoute"}"#);
        lab.api.apply(&nth_route(number));
        // The event itself may still be on its way.
        lab::until(routes, |&count| count > 2.0 * f64::from(number));
        plugin.run(&pod.sandbox);
        assert_eq!(pod.ask(address_of(number)).producer, "first");
        traffic.get_or_insert_with(|| Traffic::from_new_ports(&pod, address_of(0)));
        pods.push(pod);
        // Its status comes back as an event too.
        until_eq(routes, 2.0 * f64::from(number + 1));
    }
    for number in 0..SERVICES {
        lab.serve(&format!("dns/service-{number}"), &[(&second, "ready")]);
        until_eq(|| pods[0].ask(address_of(number)).producer, "second");
    }
    traffic.unwrap().assert_none_lost();
    // No route was ever taken to lack its Service.
    assert_eq!(agent.process.logged("verdict").len(), 0);
}

fn a_slice_that_moves_between_two_services_follows_its_label(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let (resolver, web) = (lab.pod(&node, "dns/resolver").serving(), lab.pod(&node, "shop/web"));
    let services = [0, 1].map(|number| lab.api.apply(&service(&format!("dns/service-{number}"))));
    lab.api.apply_all([0, 1].map(nth_route));
    let [slice, _] = slices(&services[0], &[(resolver.object(), "ready")]);
    let _agent = lab.pod_agent(&node).start();
    for holder in [0, 1, 0, 1, 1, 0] {
        // Two moves at a time, so that the watches race.
        for number in [1 - holder, holder] {
            lab.api
                .apply(&slice.clone().label("kubernetes.io/service-name", services[number].name()));
        }
        until_eq(
            || [0, 1].map(|number| web.try_ask(address_of(number)).is_ok()),
            [holder == 0, holder == 1],
        );
    }
}

fn a_slice_with_bytes_that_are_no_text_holds_up_nothing(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let [first, second] = ["dns/first", "dns/second"].map(|key| lab.pod(&node, key).serving());
    let (web, service) = (lab.pod(&node, "shop/web"), lab.api.apply(&service("dns/service-0")));
    let slice = |pod: &lab::Pod| slices(&service, &[(pod.object(), "ready")])[0].clone();
    let spoiled =
        slice(&first).set("/metadata/name", "spoiled").set("/endpoints/0/targetRef/kind", "~~~~");
    lab.api.apply_all([nth_route(0), spoiled.clone(), slice(&first)]);
    let agent = lab.pod_agent(&node).start();
    lab.api.edit_bytes(&spoiled, |bytes| {
        let place = bytes.windows(4).position(|it| it == b"~~~~").unwrap();
        bytes[place..][..2].copy_from_slice(&[0xe2, 0x82]);
    });
    assert_eq!(lab.api.get(&spoiled)["endpoints"][0]["targetRef"]["kind"], "\u{fffd}\u{fffd}~~");
    lab.api.apply(&slice(&second));
    until_eq(|| web.ask(address_of(0)).producer, "second");
    assert_eq!(agent.metric(r#"serviceroute_watch_errors_total{kind="EndpointSlice"}"#), 0.0);
}

/// The agent's account keeps only these verbs on slices. Open watches go on.
fn limit_verbs(lab: &Lab, verbs: &[&str]) {
    let role = Object::new("rbac.authorization.k8s.io/v1", "ClusterRole", "serviceroute-pods");
    let mut rules = lab.api.get(&role)["rules"].take();
    let mut all = rules.as_array_mut().unwrap().iter_mut();
    all.find(|rule| rule["resources"][0] == "endpointslices").unwrap()["verbs"] = verbs.into();
    lab.api.patch(&role, "", serde_json::json!({"rules": rules}));
    let path = "/apis/discovery.k8s.io/v1/endpointslices?watch=true&timeoutSeconds=1";
    eventually(|| lab.api.as_account("agent").text("GET", path, None).err().ok_or("it may watch"));
}

fn a_refused_watch_of_slices_is_told_in_the_servers_words() {
    let lab = &Lab::start(BINARY);
    limit_verbs(lab, &["list"]);
    lab.api.apply(&nth_route(0));
    let node = lab.pod_node("node-a");
    let agent = lab.pod_agent(&node).spawn();
    let words = "check this account's RBAC: endpointslices.discovery.k8s.io is forbidden: User";
    lab::until(|| agent.process.log(), |log| log.contains(words));
}

fn an_edit_whose_service_cannot_be_listed_still_revokes_and_the_failure_stays_in_sight() {
    let lab = &Lab::start(BINARY);
    let node = lab.pod_node("node-a");
    let (resolver, web) = (lab.pod(&node, "dns/resolver").serving(), lab.pod(&node, "shop/web"));
    lab.serve("dns/service-0", &[(&resolver, "ready")]);
    lab.api.apply(&nth_route(0));
    let _agent = lab.pod_agent(&node).start();
    web.ask(address_of(0));

    limit_verbs(lab, &["get"]);
    lab.api.apply(&nth_route(0).set("/spec/to/service/name", "service-1"));
    until_eq(
        || web.try_ask(address_of(0)).map_err(|error| error.kind()).err(),
        Some(std::io::ErrorKind::ConnectionRefused),
    );
    for state in ["unready", "ready"].repeat(3) {
        lab.serve("dns/service-0", &[(&resolver, state)]);
        let (_, status) = crate::probes::outcome(lab.serviceroute().arg("status"));
        assert!(status.contains("EndpointSlice: forbidden"), "{status}");
    }
}

fn a_restore_brings_back_the_slices_of_its_time() {
    let lab = &Lab::start(BINARY);
    let node = lab.pod_node("node-a");
    let [first, second] = ["dns/first", "dns/second"].map(|key| lab.pod(&node, key).serving());
    let web = lab.pod(&node, "shop/web");
    lab.api.apply(&route("dns", "dns/resolver"));
    lab.serve("dns/resolver", &[(&first, "ready")]);
    let (agent, backup) = (lab.pod_agent(&node).start(), lab.control_plane.back_up());
    for pod in [&second, &first].repeat(50).into_iter().chain([&second]) {
        lab.serve("dns/resolver", &[(pod, "ready")]);
    }
    until_eq(|| web.ask(V4.frontend()).producer, "second");
    agent.process.signal(Signal::SIGSTOP);
    lab.control_plane.restore(&backup);
    agent.process.signal(Signal::SIGCONT);
    until_eq(|| web.ask(V4.frontend()).producer, "first");
}
