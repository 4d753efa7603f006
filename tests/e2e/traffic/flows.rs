//! The flow table never punishes the quiet.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use lab::{Family::V4, Lab, PATIENCE, dns, until_eq};

use super::{OpenQuery, take_over};
use crate::frames::{Segment, ends};
use crate::harness::scenarios;
use crate::hook::{Hook, REDIRECT};
use crate::site::{Site, Source, dialling};

scenarios! {
    [Root] =>
        queries_from_new_ports_lose_none_in_a_table_that_they_fill_many_times,
        a_busy_client_still_gets_its_slow_answers,
        a_consumer_that_hoards_flows_loses_only_its_own,
        idle_queries_are_swept_and_an_idle_connection_is_kept,
        one_consumer_holds_thirty_thousand_idle_connections;
}

fn queries_from_new_ports_lose_none_in_a_table_that_they_fill_many_times(lab: &Lab) {
    Site::each_with(lab, &["--max-flows=256"], |site| {
        let _producer = site.producer(0, "resolver");
        let quiet = [site.consumer(0, "quiet-a"), site.consumer(1, "quiet-b")];
        let busy = site.consumers();
        let idle: Vec<_> = dialling(&quiet)
            .map(|(web, family)| web.connect(family.frontend(), PATIENCE).unwrap())
            .collect();
        std::thread::scope(|scope| {
            for (web, family) in dialling(&busy) {
                scope.spawn(move || (0..2_000).for_each(|_| drop(web.ask(family.frontend()))));
            }
        });
        idle.into_iter().for_each(|mut stream| drop(dns::ask_over(&mut stream).unwrap()));
        assert_eq!(site.packets("flows_full") + site.packets("no_flow"), 0.0);
        assert!(site.agents[0].metric(r#"serviceroute_map_entries{map="flows"}"#) <= 256.0);
    });
}

fn a_busy_client_still_gets_its_slow_answers(lab: &Lab) {
    Site::each_with(lab, &["--max-flows-per-consumer=1024"], |site| {
        let mut producer = site.producer(0, "resolver");
        let (consumers, servers) = (site.consumers(), take_over(&mut producer));
        for (web, family) in dialling(&consumers) {
            let ask = || OpenQuery::send(web, family, &servers[family as usize]);
            let slow: Vec<_> = (0..100).map(|_| ask()).collect();
            (0..4_000).for_each(|_| assert_eq!(ask().answer().unwrap(), 6));
            slow.into_iter().for_each(|query| assert_eq!(query.answer().unwrap(), 6));
        }
    });
}

fn a_consumer_that_hoards_flows_loses_only_its_own(lab: &Lab) {
    Site::each_with(lab, &["--max-flows=512"], |site| {
        let mut producer = site.producer(0, "resolver");
        let quiet = [site.consumer(0, "quiet-a"), site.consumer(1, "quiet-b")];
        let (hoarders, servers) = (site.consumers(), take_over(&mut producer));
        // Attachments share an address, so with few ports a quiet one often gets a tuple that its own node has
        // forgotten, and that the producer's node still holds as the hoarder's.
        for web in quiet.iter().chain(&hoarders) {
            web.netns.sysctl("ipv4/ip_local_port_range", "40000 40999");
        }
        let ask = |(web, family)| OpenQuery::send(web, family, &servers[family as usize]);
        let mut slow: Vec<_> = dialling(&quiet).map(ask).collect();
        for _ in 0..20 {
            // None of these is ever answered.
            dialling(&hoarders).for_each(|it| (0..50).for_each(|_| drop(ask(it))));
            slow.extend(dialling(&quiet).map(ask));
        }
        slow.into_iter().for_each(|query| assert_eq!(query.answer().unwrap(), 6));
    });
}

fn idle_queries_are_swept_and_an_idle_connection_is_kept(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&["--audit-interval=10s"]);
    let (_producer, web) = (site.producer(0, "resolver"), site.consumer(0, "web"));
    site.settle();
    let flows = || site.agents[0].metric(r#"serviceroute_map_entries{map="flows"}"#);
    let mut idle = web.connect(V4.frontend(), PATIENCE).unwrap();
    for port in 40_000..40_100 {
        dns::ask(&web.udp(port, V4.frontend()), dns::WHOAMI, PATIENCE).unwrap();
    }
    assert_eq!(flows(), 101.0);
    // A query's flow is kept for a minute, and the agent sweeps twice in one.
    sleep(Duration::from_secs(90));
    until_eq(flows, 1.0);
    dns::ask_over(&mut idle).unwrap();
}

/// Sockets for them would take more descriptors than a process may have, so the packets are run
/// through the programs by hand.
fn one_consumer_holds_thirty_thousand_idle_connections(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let (mut producer, web) = (site.producer(0, "resolver"), site.consumer(0, "web"));
    site.settle();
    let [at_consumer, at_producer] =
        [&web, &producer].map(|it| Hook::on(&site.nodes[0], &it.interface));
    let carry = |hook: &Hook, segment: Segment, [from, to]: [SocketAddr; 2]| {
        let (verdict, frame) = hook.run(&segment.frame([from, to], &[])).unwrap();
        assert_eq!(verdict, REDIRECT);
        ends(&frame).unwrap()
    };
    let open = |port| {
        let client = SocketAddr::new(web.backend(V4).ip(), port);
        let [seen, server] = carry(&at_consumer, Segment::Syn, [client, V4.frontend()]);
        carry(&at_producer, Segment::SynAck, [server, seen]);
        (client, [server, seen])
    };
    let connections: Vec<_> = (32_768..62_768).map(open).collect();
    let servers = take_over(&mut producer);
    (0..10_000).for_each(|_| {
        assert_eq!(OpenQuery::send(&web, V4, &servers[V4 as usize]).answer().unwrap(), 6)
    });
    for (client, reply) in connections {
        assert_eq!(carry(&at_producer, Segment::Tcp, reply), [V4.frontend(), client]);
    }
}
