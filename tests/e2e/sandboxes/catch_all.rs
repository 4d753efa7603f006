//! Routes for prefixes and ranges of ports.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use lab::objects::Object;
use lab::{Family, Family::V4, Lab, dns, pods, run};
use serde_json::{Value, json};

use super::{Egress, connect_named, each_family, far_away};
use crate::harness::scenarios;
use crate::probes::outcome;

scenarios! {
    [Root] =>
        one_port_reaches_thousands_of_destinations_and_each_answers_as_dialled,
        the_longest_prefix_wins_and_then_priority_and_the_commands_agree,
        a_connection_outlives_the_cutting_of_its_range;
    [] =>
        the_api_server_names_the_field_of_a_bad_prefix_range_or_header,
        plan_and_diff_show_confinement_and_warn_of_a_takeover;
}

fn one_port_reaches_thousands_of_destinations_and_each_answers_as_dialled(lab: &Lab) {
    let egress = Egress::start(lab, &[]);
    let sandboxes = egress.sandboxes();
    let entries = || egress.agents[0].metric(r#"serviceroute_map_entries{map="routes"}"#);
    // For each family, DNS in two protocols and the ports on either side of it.
    assert_eq!(entries(), 8.0);
    for (pod, family) in each_family(&sandboxes) {
        let socket = pod.bind((pod.address(family), 4000).into());
        let server = |number: u32| -> IpAddr {
            match family {
                V4 => Ipv4Addr::from(0x0b00_0000 + number * 65_537).into(),
                _ => Ipv6Addr::from(0x2001 << 112 | u128::from(number) << 64).into(),
            }
        };
        for batch in 0..60 {
            let asked: Vec<_> =
                (batch * 50..batch * 50 + 50).map(|it| SocketAddr::new(server(it), 53)).collect();
            asked
                .iter()
                .for_each(|to| _ = socket.send_to(&dns::question(dns::WHOAMI), to).unwrap());
            let mut answerers: Vec<_> =
                asked.iter().map(|_| socket.recv_from(&mut [0; 512]).unwrap().1).collect();
            answerers.sort();
            assert_eq!(answerers, asked);
        }
    }
    assert_eq!(entries(), 8.0);
}

fn route(name: &str, addresses: &[&str], ports: Value, priority: i32) -> Object {
    pods::route(name, &format!("zoo/{name}"))
        .set("/spec/addresses", addresses)
        .set("/spec/ports", ports)
        .set("/spec/priority", priority)
}

fn the_longest_prefix_wins_and_then_priority_and_the_commands_agree(lab: &Lab) {
    let egress = Egress::start(lab, &[]);
    let range = |first: u16, last: u16| json!([{"protocol": "UDP", "port": first, "endPort": last, "servicePort": "udp"}]);
    let routes = [
        route("wide", &["198.18.0.0/15", "fd77::/16"], range(1, 1000), 0),
        route("narrow", &["198.18.7.0/24"], range(100, 200), -5),
        route("urgent", &["198.18.0.0/15"], range(500, 600), 1),
        route("rival", &["198.18.0.0/15"], range(900, 2000), 0),
        route("single", &["198.18.7.7"], range(150, 160), -9),
    ];
    let _producers = routes.each_ref().map(|route| {
        let key = format!("zoo/{}", route.name());
        let producer = lab.pod(&egress.nodes[0], &key).serving();
        lab.serve(&key, &[(&producer, "ready")]);
        lab.api.apply(route);
        run(lab.serviceroute().args(["wait", &format!("csvcroute/{}", route.name())]));
        producer
    });
    let (pod, free) = (egress.pod(1, "sandboxes/web"), egress.pod(1, "shop/web"));
    let explain = |namespace, dialled| {
        outcome(lab.serviceroute().args(["explain", "pod/web", "-n", namespace, "--to", dialled])).1
    };
    for (dialled, winner, explained) in [
        ("192.0.2.1:53", Some("resolver"), "sandbox-dns"),
        ("198.19.0.1:53", Some("wide"), "wide"),
        ("[fd77::1]:1000", Some("wide"), "wide"),
        ("198.18.7.1:100", Some("narrow"), "narrow"),
        ("198.18.7.1:201", Some("wide"), "wide"),
        ("198.18.7.1:550", Some("urgent"), "urgent"),
        ("198.18.7.1:950", None, "same priority"),
        ("198.18.7.1:1001", Some("rival"), "rival"),
        ("198.18.7.7:160", Some("single"), "single"),
        ("198.18.7.7:161", None, "single"),
        ("[fd77::1]:1001", None, "confined"),
    ] {
        let answer = pod
            .try_ask(dialled.parse().unwrap())
            .map(|it| it.producer)
            .map_err(|error| error.kind());
        assert_eq!(
            answer,
            winner.map(String::from).ok_or(ErrorKind::ConnectionRefused),
            "{dialled}"
        );
        let said = explain("sandboxes", dialled);
        assert!(
            said.lines().any(|line| line.contains("/udp ") && line.contains(explained)),
            "{dialled}: {said}"
        );
    }

    // Only a single address applies to a pod that is not confined.
    assert_eq!(free.ask("198.18.7.7:150".parse().unwrap()).producer, "single");
    let dialled: SocketAddr = "198.19.0.1:53".parse().unwrap();
    free.udp(0, dialled).send(b"?").unwrap();
    assert_eq!(egress.outsides[1].leaks_to(dialled.ip()), 1);
    let said = outcome(lab.serviceroute().args(["explain", "pod/web", "-n", "shop"])).1;
    assert!(
        said.lines().any(|line| line.starts_with("wide ") && line.contains("confined")),
        "{said}"
    );
    let status = outcome(lab.serviceroute().args(["status", "-o", "json"])).1;
    assert_eq!(serde_json::from_str::<Value>(&status).unwrap()["confinedPods"], 1);
}

fn a_connection_outlives_the_cutting_of_its_range(lab: &Lab) {
    let egress = Egress::start(lab, &[]);
    let (sandboxes, listener) = (egress.sandboxes(), egress.listen());
    let connections: Vec<_> = each_family(&sandboxes)
        .map(|(pod, family)| connect_named(pod, far_away(family, 443), &listener))
        .collect();
    let ports = json!([{"port": 80, "endPort": 90, "servicePort": "tcp"}]);
    let cutter = egress.objects[1].clone().set("/metadata/name", "web").set("/spec/ports", ports);
    let cutter = lab.api.apply(&cutter);
    sandboxes.iter().for_each(|pod| egress.wait_for(pod));
    let mut stream = sandboxes[1].connect(far_away(Family::V6, 85), lab::PATIENCE).unwrap();
    assert_eq!(dns::ask_over(&mut stream).unwrap().producer, "resolver");
    connections.iter().for_each(|connection| connection.assert_open());
    lab.api.delete(&cutter);
    crate::services::assert_reset(&stream);
    connections.iter().for_each(|connection| connection.assert_open());
}

fn the_api_server_names_the_field_of_a_bad_prefix_range_or_header(lab: &Lab) {
    let sound = route("sound", &["0.0.0.0/0", "::/0"], json!([{"port": 1, "endPort": 65535}]), 0)
        .set("/spec/to/proxyProtocol", true);
    let many: Vec<_> = (0..17).map(|number| format!("10.{number}.0.0/16")).collect();
    for (pointer, value, field) in [
        ("/spec/addresses", json!(["10.0.0.1/8"]), "spec.addresses[0]"),
        ("/spec/addresses", json!(["::/0", "10.0.0.0/33"]), "spec.addresses[1]"),
        ("/spec/addresses", json!(["::ffff:10.0.0.0/104"]), "spec.addresses[0]"),
        ("/spec/addresses", json!(["everywhere/0"]), "spec.addresses[0]"),
        ("/spec/addresses", json!(many), "spec.addresses"),
        ("/spec/ports", json!([{"port": 90, "endPort": 80}]), "spec.ports[0].endPort"),
        ("/spec/ports", json!([{"protocol": "UDP", "port": 53}]), "spec.to.proxyProtocol"),
    ] {
        let bad = sound.clone().set(pointer, value);
        let refusal = lab.api.try_apply(&bad).unwrap_err();
        assert!(refusal.code == 422 && refusal.message.contains(field), "{refusal:?}");

        let file = lab.path("route.json");
        std::fs::write(&file, bad.to_string()).unwrap();
        let (status, said) = outcome(lab.serviceroute().args(["plan", "-f"]).arg(file));
        assert!(
            status == 2
                && said.contains(
                    field.trim_end_matches(".endPort").trim_end_matches(".to.proxyProtocol")
                ),
            "{said}"
        );
    }
    lab.api.apply(&sound);
}

fn plan_and_diff_show_confinement_and_warn_of_a_takeover(lab: &Lab) {
    let pod = lab::builtin::pod("newly-confined/job", &["10.244.1.2"]);
    lab.api.apply_all([pod, lab::builtin::node("node-a", "10.0.0.1", "192.0.2.1")]);
    let namespace = Object::new("v1", "Namespace", "newly-confined").label(super::CONFINED, "true");
    let (file, wide) =
        (lab.path("change.json"), route("wide", &["10.0.0.0/8"], json!([{"port": 53}]), 0));
    std::fs::write(&file, format!("{}{}", *namespace, *wide)).unwrap();
    let (_, said) = outcome(lab.serviceroute().args(["diff", "-f"]).arg(file));
    let server = lab.api.get(&Object::new("v1", "Service", "default/kubernetes"));
    let server = server["spec"]["clusterIP"].as_str().unwrap();
    assert!(said.contains(&format!("route wide takes over {server}, the API server's")), "{said}");
    assert!(said.contains("route wide takes over 10.0.0.1, a node's address"), "{said}");
    assert!(
        said.to_lowercase().contains("confined pod") && said.contains("newly-confined/job"),
        "{said}"
    );

    lab.api.apply(&namespace);
    let plan: Value =
        serde_json::from_str(&run(lab.serviceroute().args(["plan", "-o", "json"]))).unwrap();
    assert_eq!(plan["confinedPods"], json!([{"pod": "newly-confined/job", "node": "node-a"}]));
    let (status, said) = outcome(lab.serviceroute().arg("status"));
    let problem =
        "pod newly-confined/job is not confined: node node-a has no agent that confines pods";
    assert!(status == 1 && said.contains(problem), "{said}");
}
