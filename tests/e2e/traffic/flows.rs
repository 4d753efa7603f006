//! The flow table never punishes the quiet.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use aya::programs::{TestRun, TestRunOptions};
use lab::{Background, Family::V4, Lab, PATIENCE, dns, until_eq};

use super::{OpenQuery, take_over};
use crate::frames::{Segment, ends};
use crate::harness::scenarios;
use crate::hook::{Hook, REDIRECT, pinned_map, program_of};
use crate::site::{Site, Source, dialling};

scenarios! {
    [Root] =>
        queries_from_new_ports_lose_none_in_a_table_that_they_fill_many_times,
        a_busy_client_still_gets_its_slow_answers,
        a_consumer_that_hoards_flows_loses_only_its_own,
        a_tunnelled_flow_counts_against_the_consumer_that_uses_it_now,
        the_sweeper_never_takes_a_flow_that_a_packet_has_renewed,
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
        let ask = |(web, family)| OpenQuery::send(web, family, &servers[family as usize]);
        let mut slow: Vec<_> = dialling(&quiet).map(ask).collect();
        let mut hoarded: Vec<_> = dialling(&hoarders).map(|_| Vec::new()).collect();
        for round in 0..20 {
            for (hoard, hoarder) in hoarded.iter_mut().zip(dialling(&hoarders)) {
                let queries: Vec<_> = (0..50).map(|_| ask(hoarder)).collect();
                hoard.extend(queries.into_iter().filter(|_| round == 0));
            }
            slow.extend(dialling(&quiet).map(ask));
        }
        slow.into_iter().for_each(|query| assert_eq!(query.answer().unwrap(), 6));
        for hoard in hoarded {
            assert!(hoard.into_iter().any(OpenQuery::loses_its_answer), "a hoarder lost nothing");
        }
    });
}

/// Attachments share an address, so one can get a tuple that its own node has forgotten, and that the
/// producer's node still holds as another's.
fn a_tunnelled_flow_counts_against_the_consumer_that_uses_it_now(lab: &Lab) {
    let mut site = Site::new(lab, Source::Vxlan);
    let start =
        |node, quota| site.setup(node).flag(&format!("--max-flows-per-consumer={quota}")).start();
    site.agents = vec![start(0, 256), start(1, 16)];
    let mut producer = site.producer(0, "resolver");
    let [quiet, hoarder] = ["quiet", "hoarder"].map(|name| site.consumer(1, name));
    site.settle();
    let servers = take_over(&mut producer);
    let ask = |web, port| OpenQuery::send_from(web, port, V4, &servers[V4 as usize]);
    (20_000..20_200).for_each(|port| drop(ask(&hoarder, port)));
    let inherited: Vec<_> = (20_000..20_008).map(|port| ask(&quiet, port)).collect();
    assert!(inherited.iter().any(|query| (20_000..20_008).contains(&query.seen_as.port())));
    (21_000..25_000).for_each(|port| drop(ask(&hoarder, port)));
    inherited.into_iter().for_each(|query| assert_eq!(query.answer().unwrap(), 6));
}

/// One thread sweeps without a pause. The other makes a flow look idle, and at once sends its reply.
fn the_sweeper_never_takes_a_flow_that_a_packet_has_renewed(lab: &Lab) {
    const LAST_SEEN: std::ops::Range<usize> = 112..120;
    const ONLY_IF_PRESENT: u64 = 2;
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let (mut producer, web) = (site.producer(0, "resolver"), site.consumer(0, "web"));
    site.settle();
    let servers = take_over(&mut producer);
    let [at_consumer, at_producer] =
        [&web, &producer].map(|end| Hook::on(&site.nodes[0], &end.interface));
    let request = Segment::Udp.frame([(web.backend(V4).ip(), 40_000).into(), V4.frontend()], &[]);
    let [seen, server] = ends(&at_consumer.run(&request).unwrap().1).unwrap();
    let reply = Segment::Udp.frame([server, seen], &[]);
    let mut flows = pinned_map::<48, 152>(&site.nodes[0], "flows");
    let (key, mut idle) = flows.iter().next().unwrap().unwrap();
    idle[LAST_SEEN].copy_from_slice(&1u64.to_ne_bytes());
    // Other flows lengthen the sweeper's round, so that the reply often comes first.
    let _others: Vec<_> = (0..100)
        .map(|port| OpenQuery::send_from(&web, 20_000 + port, V4, &servers[V4 as usize]))
        .collect();

    let sweep = program_of(&site.agents[0], "sweep");
    let _sweeper = Background::spawn(move |is_running| {
        let options =
            || TestRunOptions { data_in: Some(&[0; 14]), repeat: 100_000, ..Default::default() };
        while is_running() {
            sweep.test_run(options()).unwrap();
        }
    });
    // How often the sweeper won, and how often the packet did.
    let mut wins = [0; 2];
    let race = || {
        for _ in 0..2_000 {
            if flows.insert(key, idle, ONLY_IF_PRESENT).is_err() {
                at_consumer.run(&request).unwrap();
                continue;
            }
            let is_carried = at_producer.run(&reply).unwrap().0 == REDIRECT;
            assert!(!is_carried || flows.get(&key, 0).is_ok(), "a renewed flow was swept");
            wins[usize::from(is_carried)] += 1;
            // The next insertion must not revive a flow that the sweeper is about to delete.
            while !is_carried && flows.get(&key, 0).is_ok() {
                std::thread::yield_now();
            }
        }
        wins
    };
    lab::until(race, |wins| wins.iter().all(|&count| count >= 1_000));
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
