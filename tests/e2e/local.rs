//! Real packets between workloads of one node.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use lab::dns::{self, LARGE, Resolver, WHOAMI};
use lab::objects::{attachment, endpoint, policy};
use lab::{Family, Family::V6, Lab, PATIENCE, Traffic, eventually, resolvers_vpc, until, until_eq};

use crate::harness::scenarios;

scenarios! {
    [Root] =>
        a_new_consumers_first_query_is_answered,
        an_unselected_workload_and_a_wrong_port_get_nothing,
        a_closed_port_is_reported_to_the_consumer,
        a_conflict_through_one_producer_withdraws_and_restores_the_other_policy,
        overlapping_policies_share_a_route_until_the_last_lets_go,
        a_producers_own_traffic_passes_on,
        workloads_on_a_bridge_are_served_and_probed,
                waiting_for_routes_times_out_with_the_cause;
    [Root, Program("ethtool")] =>
        tenants_with_the_same_addresses_each_reach_their_own_service,
        an_answer_larger_than_the_mtu_arrives;
}

fn a_new_consumers_first_query_is_answered(lab: &Lab) {
    let node = lab.node("node-a");
    let agent = lab.agent(&node).start();
    let tenants = [lab.tenant("blue", 1, Family::V6), lab.tenant("green", 2, Family::V4)];
    let _resolver = lab.resolver(&node, "resolver", &tenants.each_ref());

    until(|| agent.policies(), |all| all.iter().filter(|it| it["accepted"] == true).count() == 4);

    for tenant in &tenants {
        let web = lab.consumer(&node, "web", tenant);
        agent.wait_for(&web.attachment);
        // The node has no usable address on this link, and never will: it cannot look for neighbours.
        node.netns.ip(&format!("address flush dev {}", web.interface));
        let socket = web.udp(0, tenant.frontend);
        let answer = dns::ask(&socket, WHOAMI, PATIENCE).unwrap();
        assert_eq!((answer.service, answer.client), (tenant.service, socket.local_addr().unwrap()));
    }
    assert_eq!(agent.metric(r#"serviceroute_packets_total{outcome="reply"}"#), 2.0);
    agent.assert_no_repairs();
}

fn tenants_with_the_same_addresses_each_reach_their_own_service(lab: &Lab) {
    for family in Family::BOTH {
        let node = lab.node("node-a");
        let tenants = [lab.tenant("blue", 1, family), lab.tenant("green", 2, family)];
        let resolver = lab.resolver(&node, "resolver", &tenants.each_ref());
        resolver.disable_offloads();
        let consumers = tenants.each_ref().map(|tenant| lab.consumer(&node, "web", tenant));
        let _agent = lab.agent(&node).start();

        for (web, tenant) in consumers.iter().zip(&tenants) {
            web.disable_offloads();
            let over_udp = dns::ask(&web.udp(4000, tenant.frontend), WHOAMI, PATIENCE).unwrap();
            assert_eq!((over_udp.service, over_udp.client.port()), (tenant.service, 4000));
            let over_tcp = dns::ask_over(&mut web.connect(tenant.frontend, PATIENCE).unwrap());
            assert_eq!(over_tcp.unwrap().service, tenant.service);
        }
    }
}

fn an_unselected_workload_and_a_wrong_port_get_nothing(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let resolver = lab.resolver(&node, "resolver", &[&blue]);
    let _on_another_port = Resolver::start(&resolver, "other", (blue.service.ip(), 54).into());
    let [web, stranger] = ["web", "stranger"].map(|name| lab.consumer(&node, name, &blue));
    lab.api.apply(&stranger.attachment.clone().label("dns", "public"));
    lab.api.delete(&blue.policies[1]);
    let agent = lab.agent(&node).start();

    web.ask(blue.frontend);
    assert!(stranger.try_ask(blue.frontend).is_err());
    assert!(web.try_ask(blue.service).is_err());
    assert!(web.try_ask((blue.frontend.ip(), 54).into()).is_err());
    assert!(web.connect(blue.frontend, Duration::from_millis(300)).is_err());
    assert_eq!(agent.metric(r#"serviceroute_packets_total{outcome="request"}"#), 1.0);
    assert!(agent.metric(r#"serviceroute_packets_total{outcome="not_allowed"}"#) >= 2.0);
}

fn an_answer_larger_than_the_mtu_arrives(lab: &Lab) {
    let node = lab.node("node-a");
    let tenants = [lab.tenant("blue", 1, Family::V6), lab.tenant("green", 2, Family::V4)];
    let resolver = lab.resolver(&node, "resolver", &tenants.each_ref());
    let consumers = tenants.each_ref().map(|tenant| lab.consumer(&node, "web", tenant));
    let _agent = lab.agent(&node).start();
    resolver.disable_offloads();

    for (web, tenant) in consumers.iter().zip(&tenants) {
        web.disable_offloads();
        assert_eq!(
            dns::ask(&web.udp(0, tenant.frontend), LARGE, PATIENCE).unwrap().service,
            tenant.service
        );
    }
}

fn workloads_on_a_bridge_are_served_and_probed(lab: &Lab) {
    let node = lab.node("node-a");
    let tenants = [("blue", 1, Family::V6), ("green", 2, Family::V4)]
        .map(|(name, number, family)| lab.tenant_with(name, number, family, |it| it.spread(8080)));
    let resolver = lab.resolver(&node, "resolver", &tenants.each_ref());
    let _check = resolver.pass_check(8080);
    let consumers = tenants.each_ref().map(|tenant| lab.consumer(&node, "web", tenant));
    consumers[0].join_bridge("first");
    resolver.join_bridge("first");
    let agent = lab.agent(&node).start();
    let is_served = || {
        for (web, tenant) in consumers.iter().zip(&tenants) {
            assert_eq!(web.ask(tenant.frontend).service, tenant.service);
            dns::ask_over(&mut web.connect(tenant.frontend, PATIENCE).unwrap()).unwrap();
        }
    };
    is_served();
    until_eq(|| agent.metric(r#"serviceroute_producers{state="Healthy"}"#), 2.0);

    assert!(node.netns.run("ip -6 route show table 12371").contains("expires"));

    resolver.join_bridge("second");
    eventually(|| consumers[0].try_ask(tenants[0].frontend));
    is_served();
    agent.assert_no_repairs();
}

fn a_closed_port_is_reported_to_the_consumer(lab: &Lab) {
    let node = lab.node("node-a");
    let tenants = [lab.tenant("blue", 1, Family::V6), lab.tenant("green", 2, Family::V4)];
    let mut resolver = lab.resolver(&node, "resolver", &tenants.each_ref());
    let consumers = tenants.each_ref().map(|tenant| lab.consumer(&node, "web", tenant));
    let _agent = lab.agent(&node).start();
    resolver.servers.clear();

    for (web, tenant) in consumers.iter().zip(&tenants) {
        let client = web.udp(0, tenant.frontend);
        assert_eq!(
            dns::ask(&client, WHOAMI, PATIENCE).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );

        // The other way: the consumer has gone by the time that its answer comes.
        let server = resolver.bind(tenant.service);
        client.send(b"question").unwrap();
        server.connect(server.recv_from(&mut [0; 16]).unwrap().1).unwrap();
        web.netns.enter(|| lab::close(client));
        server.send(b"answer").unwrap();
        assert_eq!(server.recv(&mut [0; 16]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}

fn a_conflict_through_one_producer_withdraws_and_restores_the_other_policy(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    let spare = lab.api.apply(&attachment("spare", &resolvers_vpc(), "node-a").not_ready());
    let other = lab.api.apply(&endpoint("blue/other", V6.service(2)).naming(&spare));
    lab.api.apply(&policy("rival", &other).frontend(&blue.vpc, blue.frontend));
    let agent = lab.agent(&node).flag("--audit-interval=0").start();
    web.ask(blue.frontend);

    lab.api.set_status(&spare.clone().set("/status/conditions/1/status", "True"));
    let verdict =
        until(|| agent.policy(&blue.policies[0]), |it| it["reason"] == "ConflictingPolicies");
    assert_eq!(verdict["conflictsWith"][0], "blue/rival");
    assert!(web.try_ask(blue.frontend).is_err());

    lab.api.set_status(&spare);
    agent.wait_for_routes(2);
    web.ask(blue.frontend);
}

fn overlapping_policies_share_a_route_until_the_last_lets_go(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    let [first, second] =
        ["first", "second"].map(|name| lab.api.apply(&policy(name, &blue.endpoints[0])));
    let agent = lab.agent(&node).start();

    let traffic = Traffic::udp(&web, blue.service);
    lab.api.delete(&first);
    agent.wait_for_routes(3);
    traffic.assert_none_lost();

    lab.api.delete(&second);
    agent.wait_for_routes(2);
    assert!(web.try_ask(blue.service).is_err());
}

fn a_producers_own_traffic_passes_on(lab: &Lab) {
    let node = lab.node("node-a");
    let own: SocketAddr = "[fd70::2]:53".parse().unwrap();
    let blue = lab.tenant_with("blue", 1, V6, |endpoint| endpoint.set("/spec/address", own.ip()));
    let resolver = lab.resolver(&node, "resolver", &[]);
    let _server = Resolver::start(&resolver, "resolver", own);
    let web = lab.consumer(&node, "web", &blue);
    let _agent = lab.agent(&node).start();
    assert_eq!(web.ask(blue.frontend).service, own);

    node.netns.ip(&format!("route add fd70::2 dev {}", resolver.interface));
    let from_node = node.netns.enter(|| std::net::UdpSocket::bind("[fd99::1]:0")).unwrap();
    from_node.connect(own).unwrap();
    assert_eq!(
        dns::ask(&from_node, WHOAMI, PATIENCE).unwrap().client,
        from_node.local_addr().unwrap()
    );
}

fn waiting_for_routes_times_out_with_the_cause(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let agent = lab.agent(&node).start();
    let wait = || agent.admin.get("/wait/blue/web?timeout=50ms");
    let times_out_with =
        |cause| until(wait, |(status, body)| *status == 504 && body.contains(cause));

    times_out_with("does not exist");
    let web = attachment("web", &blue.vpc, "node-a").consumer();
    lab.api.apply(&web.clone().not_ready());
    times_out_with("Programmed");
    lab.api.apply(&web);
    times_out_with(r#"waiting for interface "blue-web""#);
    let workload = node.workload(&web);
    until_eq(wait, (200, "routes installed: 2\n".to_owned()));
    workload.ask(blue.frontend);

    assert_eq!(agent.admin.get("/wait/blue/web?timeout=soon").0, 400);
    assert_eq!(agent.public.get("/routes").0, 404);
}
