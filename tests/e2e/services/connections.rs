//! A connection goes on for as long as it may, and both ends hear when it may not.

use std::io::{Read, Write};
use std::net::TcpStream;

use jiff::{Timestamp, ToSpan};
use lab::objects::Object;
use lab::pods::{service, slices};
use lab::{Family::V4, Lab, PATIENCE, Traffic, dns, until};
use serde_json::json;

use super::{Connection, apply_fully, assert_reset, pod_site};
use crate::harness::scenarios;
use crate::probes::let_writes_settle;
use crate::site::{Site, Source};

scenarios! {
    [Root] =>
        a_producer_that_leaves_the_slices_still_answers_and_closes,
        a_force_deleted_producer_still_answers_and_closes,
        adding_or_renaming_a_port_resets_and_refuses_nothing,
        a_withdrawal_resets_ends_that_only_read,
        an_expiry_resets_ends_that_only_read,
        the_end_whose_peer_has_lost_its_sandbox_is_reset,
                losing_the_dialled_port_resets_its_connections,
        a_connection_to_a_node_that_has_rebooted_is_reset,
        without_an_agent_either_end_that_sends_is_reset,
        without_an_agent_an_end_that_sends_to_a_lost_sandbox_is_reset;
}

#[track_caller]
fn assert_answered_and_closed(connections: Vec<Connection>) {
    for connection in connections {
        connection.assert_open();
        let (Connection { mut client, mut server }, mut rest) = (connection, String::new());
        server.write_all(b"last answer").unwrap();
        server.shutdown(std::net::Shutdown::Write).unwrap();
        client.read_to_string(&mut rest).unwrap();
        assert_eq!(rest, "last answer");
    }
}

fn a_producer_that_leaves_the_slices_still_answers_and_closes(lab: &Lab) {
    let mut site = pod_site(lab);
    let (mut producer, consumers) = (site.producer(0, "resolver"), site.consumers());
    let connections = Connection::open_all(&mut producer, &consumers);
    site.dismiss(&producer);
    site.settle();
    // Nothing but the flows themselves then remembers the producer.
    site.start(&[]);
    let_writes_settle(&site.agents);
    assert_answered_and_closed(connections);
}

fn a_force_deleted_producer_still_answers_and_closes(lab: &Lab) {
    let site = pod_site(lab);
    let (mut producer, consumers) = (site.producer(0, "resolver"), site.consumers());
    let [kept, orphaned] = [(); 2].map(|()| Connection::open_all(&mut producer, &consumers));
    site.dismiss(&producer);
    lab.api.delete(&producer.object);
    let_writes_settle(&site.agents);
    assert_answered_and_closed(kept);
    producer.unplug();
    orphaned.iter().for_each(|connection| assert_reset(&connection.client));
}

/// Applying would keep a port that is left out.
fn replace(lab: &Lab, service: &Object) {
    lab.api.request("PUT", &service.path(), Some(("application/json", service))).unwrap();
}

fn adding_or_renaming_a_port_resets_and_refuses_nothing(lab: &Lab) {
    let site = pod_site(lab);
    let (producer, consumers) = (site.producer(0, "resolver"), site.consumers());
    let busy = consumers.each_ref().map(|web| Traffic::tcp(web, V4.frontend()));
    let named = |object: Object, ports: &str, name: &str| {
        let rename = |object: Object, place| {
            object.set(&format!("{ports}/{place}/name"), format!("{name}-{place}"))
        };
        (0..2).fold(object, rename)
    };
    let assert_served = || {
        for web in &consumers {
            web.ask(V4.frontend());
            dns::ask_over(&mut web.connect(V4.frontend(), PATIENCE).unwrap()).unwrap();
        }
    };

    let write_slices = |name, entries: &[_]| {
        let slices =
            slices(&service("dns/resolver"), entries).map(|slice| named(slice, "/ports", name));
        for slice in slices {
            apply_fully(&site, "EndpointSlice", || _ = lab.api.apply(&slice));
        }
    };
    let entries = [(&producer.object, "ready")];
    for (target, [first, second, third]) in
        [(json!(5353), ["a", "b", "c"]), (json!("dns"), ["d", "e", "f"])]
    {
        let service = service("dns/resolver")
            .set("/spec/ports/0/targetPort", &target)
            .set("/spec/ports/1/targetPort", &target);
        let write_service = |service: Object, name| {
            apply_fully(&site, "Service", || replace(lab, &named(service, "/spec/ports", name)))
        };
        // The slices follow late, and then come early.
        write_service(service.clone(), first);
        assert_served();
        write_slices(first, &entries);
        write_slices(second, &entries);
        assert_served();
        write_service(service.clone(), second);

        let mut widened = service;
        widened.0["spec"]["ports"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "metrics", "port": 9153, "targetPort": "metrics"}));
        write_service(widened, third);
        assert_served();
        // The controller leaves entries in no slice for a moment.
        write_slices(third, &[]);
        busy.iter().for_each(|traffic| _ = traffic.check());
        write_slices(third, &entries);
    }
    busy.into_iter().for_each(Traffic::assert_none_lost);
}

#[track_caller]
fn assert_both_ends_reset(connections: &[Connection]) {
    connections
        .iter()
        .flat_map(|connection| [&connection.client, &connection.server])
        .for_each(assert_reset);
}

fn a_withdrawal_resets_ends_that_only_read(lab: &Lab) {
    Site::each(lab, |site| {
        let (mut producer, consumers) = (site.producer(0, "resolver"), site.consumers());
        let connections = Connection::open_all(&mut producer, &consumers);
        site.grants.iter().for_each(|grant| lab.api.delete(grant));
        let started = std::time::Instant::now();
        assert_both_ends_reset(&connections);
        println!("{:?}: all were reset after {:.0?}", site.source, started.elapsed());
    });
}

fn losing_the_dialled_port_resets_its_connections(lab: &Lab) {
    let site = pod_site(lab);
    let (mut producer, consumers) = (site.producer(0, "resolver"), site.consumers());
    let resolver = service("dns/resolver");
    let tcp = resolver["spec"]["ports"]
        .as_array()
        .unwrap()
        .iter()
        .position(|port| port["protocol"] == "TCP")
        .unwrap();
    let by_name = json!([{"protocol": "TCP", "port": 53, "servicePort": resolver["spec"]["ports"][tcp]["name"]}]);
    for (ports, field, value) in
        [(json!(null), "port", json!(54)), (by_name, "name", json!("other"))]
    {
        apply_fully(&site, "Service", || replace(lab, &resolver.clone().label("changing", field)));
        lab.api.apply(&site.grants[0].clone().set("/spec/ports", ports));
        site.settle();
        let connections = Connection::open_all(&mut producer, &consumers);
        replace(lab, &resolver.clone().set(&format!("/spec/ports/{tcp}/{field}"), value));
        assert_both_ends_reset(&connections);
    }
}

fn a_connection_to_a_node_that_has_rebooted_is_reset(lab: &Lab) {
    let mut site = pod_site(lab);
    let (mut producer, web) = (site.producer(0, "resolver"), [site.consumer(1, "web")]);
    site.settle();
    let connections = Connection::open_all(&mut producer, &web);
    site.agents.clear();
    let node = &site.nodes[0];
    node.netns
        .enter(|| lab::run(lab.serviceroute().args(["cleanup", "--pin-dir"]).arg(node.pin_dir())));
    producer.unplug();
    site.dismiss(&producer);
    lab.api.delete(&producer.object);
    site.start(&[]);
    connections.iter().for_each(|connection| assert_reset_on_sending(&connection.client));
}

/// Returns when they end.
fn set_deadline(site: &Site<'_>) -> Timestamp {
    let end = Timestamp::now() + 5.seconds();
    for grant in site.grants.iter().cloned() {
        site.lab.api.apply(&match site.source {
            Source::Pods => grant.set("/spec/validUntil", end),
            _ => grant.valid_until(end),
        });
    }
    site.settle();
    end
}

fn an_expiry_resets_ends_that_only_read(lab: &Lab) {
    Site::each(lab, |site| {
        let (mut producer, consumers) = (site.producer(0, "resolver"), site.consumers());
        let connections = Connection::open_all(&mut producer, &consumers);
        let end = set_deadline(site);
        until(Timestamp::now, |now| *now > end);
        assert_both_ends_reset(&connections);
    });
}

fn the_end_whose_peer_has_lost_its_sandbox_is_reset(lab: &Lab) {
    Site::each(lab, |site| {
        let (mut producer, consumers) = (site.producer(0, "resolver"), site.consumers());
        let survivors = [site.consumer(0, "other-a"), site.consumer(1, "other-b")];
        site.settle();
        let [of_consumers, of_survivors] =
            [&consumers, &survivors].map(|clients| Connection::open_all(&mut producer, clients));
        let remove = |workload: &crate::site::Member| {
            workload.unplug();
            // Across the fabric, the other node hears of it only from the API server.
            if site.source == Source::Srv6 {
                lab.api.delete(&workload.object);
            }
        };
        consumers.iter().for_each(remove);
        of_consumers.iter().for_each(|connection| assert_reset(&connection.server));
        of_survivors.iter().for_each(Connection::assert_open);
        remove(&producer);
        of_survivors.iter().for_each(|connection| assert_reset(&connection.client));
    });
}

fn without_an_agent_either_end_that_sends_is_reset(lab: &Lab) {
    Site::each(lab, |site| {
        let (mut producer, consumers) = (site.producer(0, "resolver"), site.consumers());
        let connections = Connection::open_all(&mut producer, &consumers);
        let end = set_deadline(site);
        site.agents.clear();
        until(Timestamp::now, |now| *now > end + 100.milliseconds());
        for Connection { client, server } in connections {
            [&server, &client].into_iter().for_each(assert_reset_on_sending);
        }
    });
}

fn without_an_agent_an_end_that_sends_to_a_lost_sandbox_is_reset(lab: &Lab) {
    let mut site = pod_site(lab);
    let (mut producer, consumers) = (site.producer(0, "resolver"), site.consumers());
    let survivors = [site.consumer(0, "other-a"), site.consumer(1, "other-b")];
    site.settle();
    let [of_consumers, of_survivors] =
        [&consumers, &survivors].map(|clients| Connection::open_all(&mut producer, clients));
    site.agents.clear();
    consumers.iter().for_each(|web| web.unplug());
    of_consumers.iter().for_each(|connection| assert_reset_on_sending(&connection.server));
    producer.unplug();
    of_survivors.iter().for_each(|connection| assert_reset_on_sending(&connection.client));
}

#[track_caller]
fn assert_reset_on_sending(mut end: &TcpStream) {
    end.write_all(b"!").unwrap();
    assert_reset(end);
}
