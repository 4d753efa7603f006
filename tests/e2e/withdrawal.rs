//! Routes that end, move or wait.

use std::time::Duration;

use jiff::{Timestamp, ToSpan};
use lab::dns::{self, WHOAMI};
use lab::{Family::V6, Lab, PATIENCE, Signal, Traffic, eventually, until, until_eq};

use crate::harness::scenarios;
use crate::probes::packets;

scenarios! {
    [Root] =>
                a_deadline_passes_on_time_with_the_agent_dead,
        extending_a_deadline_loses_no_packet,
        a_udp_socket_follows_its_producer_from_one_to_none_to_another,
        a_recreated_interface_gets_its_routes_but_not_the_old_flows,
        an_interface_replaced_under_one_name_keeps_its_routes,
        a_later_interface_with_the_same_index_inherits_nothing,
        a_full_map_fails_closed_for_the_routes_that_do_not_fit,
        the_audit_repairs_a_program_that_someone_removed;
}

fn a_deadline_passes_on_time_with_the_agent_dead(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    let agent = lab.agent(&node).start();
    let end = Timestamp::now() + 10.seconds();
    lab.api.apply(&blue.policies[0].clone().valid_until(end));
    until(|| agent.policy(&blue.policies[0]), |it| it["routes"][0]["validUntil"].is_string());
    drop(agent);

    let socket = web.udp(0, blue.frontend);
    let mut last_answered = None;
    let failed_at = eventually(|| {
        let sent = Timestamp::now();
        match dns::ask(&socket, WHOAMI, Duration::from_secs(3)) {
            Ok(_) => Err(last_answered.replace(sent)),
            Err(_) => Ok(sent),
        }
    });
    // The two clocks are read a moment apart.
    assert!(
        last_answered.unwrap() < end + 100.milliseconds() && failed_at > end - 500.milliseconds()
    );
    web.connect(blue.frontend, PATIENCE).unwrap();
}

fn extending_a_deadline_loses_no_packet(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    let agent = lab.agent(&node).start();
    let traffic = [Traffic::udp(&web, blue.frontend), Traffic::tcp(&web, blue.frontend)];

    for seconds in 100..110 {
        let end = Timestamp::now() + seconds.seconds();
        for policy in &blue.policies {
            lab.api.apply(&policy.clone().valid_until(end));
            until_eq(|| agent.policy(policy)["routes"][0]["validUntil"].clone(), end.to_string());
        }
    }
    traffic.into_iter().for_each(Traffic::assert_none_lost);
}

fn a_udp_socket_follows_its_producer_from_one_to_none_to_another(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let first = lab.resolver(&node, "first", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    let agent = lab.agent(&node).start();
    let socket = web.udp(0, blue.frontend);
    assert_eq!(dns::ask(&socket, WHOAMI, PATIENCE).unwrap().producer, "first");

    lab.api.delete(&first.attachment);
    agent.wait_for_routes(0);
    assert!(dns::ask(&socket, WHOAMI, Duration::from_millis(300)).is_err());
    assert_eq!(packets(&agent, "request"), 1.0);

    let _second = lab.resolver(&node, "second", &[&blue]);
    agent.wait_for_routes(2);
    assert_eq!(dns::ask(&socket, WHOAMI, PATIENCE).unwrap().producer, "second");
}

fn a_recreated_interface_gets_its_routes_but_not_the_old_flows(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let mut resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    let agent = lab.agent(&node).start();
    resolver.servers.clear();
    let server = resolver.bind(blue.service);
    web.udp(4000, blue.frontend).send(b"question").unwrap();
    let (_, client) = server.recv_from(&mut [0; 64]).unwrap();

    web.unplug();
    agent.wait_for_routes(0);
    let recreated = node.workload(&web.attachment);
    agent.wait_for_routes(2);
    server.send_to(b"for the old one", client).unwrap();
    until_eq(|| packets(&agent, "withdrawn"), 1.0);

    recreated.udp(4000, blue.frontend).send(b"question").unwrap();
    server.recv(&mut [0; 64]).unwrap();
    agent.assert_no_repairs();
}

fn an_interface_replaced_under_one_name_keeps_its_routes(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let old = lab.consumer(&node, "web", &blue);
    let agent = lab.agent(&node).start();

    agent.process.signal(Signal::SIGSTOP);
    node.netns.ip("link set blue-web down\nlink set blue-web name retired");
    let new = node.workload(&old.attachment);
    node.netns.ip("link delete retired");
    agent.process.signal(Signal::SIGCONT);

    eventually(|| new.try_ask(blue.frontend));
    agent.assert_no_repairs();
    new.ask(blue.frontend);
}

fn a_later_interface_with_the_same_index_inherits_nothing(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    drop(lab.agent(&node).start());
    web.ask(blue.frontend);

    let index =
        node.netns.enter(|| nix::net::if_::if_nametoindex(resolver.interface.as_str())).unwrap();
    resolver.unplug();
    node.netns.ip(&format!(
        "link add heir index {index} up type veth peer heir-peer\nlink set heir-peer up"
    ));
    assert!(web.try_ask(blue.frontend).is_err());

    let agent = lab.agent(&node).start();
    assert_eq!((packets(&agent, "request"), packets(&agent, "no_interface")), (1.0, 1.0));
}

fn a_full_map_fails_closed_for_the_routes_that_do_not_fit(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let early = lab.consumer(&node, "early", &blue);
    let agent = lab.agent(&node).flag("--max-routes=2").start();
    let traffic = Traffic::udp(&early, blue.frontend);

    let late = lab.consumer(&node, "late", &blue);
    until_eq(|| agent.metric(r#"serviceroute_routes{installed="false"}"#), 2.0);
    let (_, cause) = agent.admin.get("/wait/blue/late?timeout=0s");
    assert!(cause.contains("the routes map is full; raise --max-routes"), "{cause}");
    assert!(late.try_ask(blue.frontend).is_err());
    until(|| agent.metric("workqueue_retries_total"), |&retries| retries >= 4.0);
    assert!(agent.process.log().contains("map is full"));
    // A route that is in can still be changed.
    let end = Timestamp::now() + 100.seconds();
    lab.api.apply(&blue.policies[0].clone().valid_until(end));
    until(|| agent.policy(&blue.policies[0]), |it| it["routes"][0]["validUntil"].is_string());
    traffic.assert_none_lost();

    lab.api.delete(&early.attachment);
    agent.wait_for(&late.attachment);
    late.ask(blue.frontend);
    agent.assert_no_repairs();
}

fn the_audit_repairs_a_program_that_someone_removed(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    let agent = lab.agent(&node).expecting_repairs().start();
    let index = node.netns.enter(|| nix::net::if_::if_nametoindex(web.interface.as_str())).unwrap();
    std::fs::remove_file(node.pin_dir().join(format!("links/{index}"))).unwrap();
    until_eq(|| agent.metric("serviceroute_audit_repairs_total"), 1.0);
    web.ask(blue.frontend);
}
