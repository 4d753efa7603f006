//! Refuse, and never leak.

use std::io::ErrorKind::{self, ConnectionRefused, ConnectionReset};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use jiff::{Timestamp, ToSpan};
use lab::dns::{self, WHOAMI};
use lab::{Background, Family::V6, Lab, PATIENCE, Wire, until, until_eq};

use super::{OpenQuery, take_over};
use crate::frames::Segment;
use crate::harness::scenarios;
use crate::site::{Member, Site, Source, dialling};

scenarios! {
    [Root] =>
        a_withdrawal_resets_the_open_connections,
        without_a_producer_or_on_a_wrong_port_a_consumer_is_refused,
        in_a_conflict_a_consumer_is_refused,
        past_a_deadline_a_consumer_is_refused_with_or_without_the_agent,
        with_the_map_full_a_consumer_is_refused,
        a_route_that_waits_for_its_producers_interface_drops_silently,
        a_route_that_is_going_in_refuses_nothing,
        refusals_come_at_a_bounded_rate;
}

/// What a query and a connection each fail with.
fn failures(web: &Member, server: SocketAddr) -> [Option<ErrorKind>; 2] {
    let patience = PATIENCE / 4;
    [dns::ask(&web.udp(0, server), WHOAMI, patience).err(), web.connect(server, patience).err()]
        .map(|it| it.map(|error| error.kind()))
}

#[track_caller]
fn assert_refused(site: &Site<'_>, consumers: &[Member]) {
    for (web, family) in dialling(consumers) {
        assert_eq!(failures(web, family.frontend()), [Some(ConnectionRefused); 2], "{family:?}");
    }
    site.assert_no_leaks();
}

fn a_withdrawal_resets_the_open_connections(lab: &Lab) {
    Site::each(lab, |site| {
        let _producer = site.producer(0, "resolver");
        let consumers = site.consumers();
        let open = |(web, family): (&Member, lab::Family)| {
            let mut stream = web.connect(family.frontend(), PATIENCE).unwrap();
            dns::ask_over(&mut stream).map(|_| stream).unwrap()
        };
        let streams: Vec<_> = dialling(&consumers).map(open).collect();
        site.grants.iter().for_each(|grant| lab.api.delete(grant));
        site.settle();
        for mut stream in streams {
            assert_eq!(dns::ask_over(&mut stream).unwrap_err().kind(), ConnectionReset);
        }
        site.assert_no_leaks();
        // The address is no longer ours, which also shows that a leak would have been seen.
        assert!(consumers[0].try_ask(V6.frontend()).is_err());
        assert_eq!(site.outsides[0].leaks_to(V6.frontend().ip()), 1);
    });
}

fn without_a_producer_or_on_a_wrong_port_a_consumer_is_refused(lab: &Lab) {
    Site::each(lab, |site| {
        let consumers = site.consumers();
        assert_refused(site, &consumers);
        let producer = site.producer(0, "resolver");
        site.settle();
        for (web, family) in dialling(&consumers) {
            web.ask(family.frontend());
            assert_eq!(
                failures(web, (family.frontend().ip(), 22).into()),
                [Some(ConnectionRefused); 2]
            );
        }
        site.dismiss(&producer);
        site.settle();
        assert_refused(site, &consumers);
        assert_eq!([site.packets("no_producer"), site.packets("not_allowed")], [16.0, 8.0]);
    });
}

fn in_a_conflict_a_consumer_is_refused(lab: &Lab) {
    Site::each(lab, |site| {
        let _producer = site.producer(0, "resolver");
        let consumers = site.consumers();
        for grant in &site.grants {
            let rival = grant.clone().set("/metadata/name", format!("{}-rival", grant.name()));
            lab.api.apply(&if site.source == Source::Pods {
                rival.set("/spec/to/locality", "Any")
            } else {
                rival
            });
        }
        site.settle();
        assert_refused(site, &consumers);
    });
}

fn past_a_deadline_a_consumer_is_refused_with_or_without_the_agent(lab: &Lab) {
    Site::each(lab, |site| {
        let _producer = site.producer(0, "resolver");
        let consumers = site.consumers();
        let end = Timestamp::now() + 5.seconds();
        for grant in site.grants.iter().cloned() {
            lab.api.apply(&if site.source == Source::Pods {
                grant.set("/spec/validUntil", end)
            } else {
                grant.valid_until(end)
            });
        }
        site.settle();
        site.agents.clear();
        until(Timestamp::now, |now| *now > end + 100.milliseconds());
        assert_refused(site, &consumers);
        site.start(&[]);
        assert_refused(site, &consumers);
    });
}

fn with_the_map_full_a_consumer_is_refused(lab: &Lab) {
    Site::each_with(lab, &["--max-routes=4"], |site| {
        let _producer = site.producer(0, "resolver");
        let early = site.consumer(0, "early");
        site.settle();
        let late = site.consumer(0, "late");
        until(
            || site.agents[0].admin.get("/routes").1,
            |it| it.matches("map is full").count() == 4,
        );
        assert_refused(site, &[late]);
        early.ask(V6.frontend());
    });
}

fn a_route_that_waits_for_its_producers_interface_drops_silently(lab: &Lab) {
    Site::each(lab, |site| {
        let producer = site.producer(0, "resolver");
        let consumers = site.consumers();
        producer.unplug();
        for (web, family) in dialling(&consumers) {
            assert_eq!(web.try_ask(family.frontend()).unwrap_err().kind(), ErrorKind::WouldBlock);
        }
        site.assert_no_leaks();
    });
}

/// An address is guarded a moment before its ports have their routes.
fn a_route_that_is_going_in_refuses_nothing(lab: &Lab) {
    Site::each(lab, |site| {
        let (mut producer, web) = (site.producer(0, "resolver"), site.consumer(0, "web"));
        site.grants[1..].iter().for_each(|grant| lab.api.delete(grant));
        for _ in 0..5 {
            lab.api.delete(&site.grants[0]);
            site.settle();
            let (socket, question) = (web.udp(0, V6.frontend()), dns::question(WHOAMI));
            let eager = Background::spawn(move |is_running| {
                while is_running() {
                    let _ = socket.send(&question);
                    std::thread::yield_now();
                }
            });
            lab.api.apply(&site.grants[0]);
            site.settle();
            eager.finish();
            // A new socket, since the flood may have filled the last.
            let servers = take_over(&mut producer);
            OpenQuery::send(&web, V6, &servers[V6 as usize]).answer().unwrap();
            producer.netns.enter(|| servers.map(lab::close));
            assert_eq!(site.packets("not_allowed"), 0.0);
        }
    });
}

fn refusals_come_at_a_bounded_rate(lab: &Lab) {
    const SENT: u32 = 20_000;
    let mut site = Site::new(lab, Source::Srv6);
    site.start(&[]);
    let [flooder, other] = [site.consumer(0, "flooder"), site.consumer(0, "other")];
    site.settle();
    let frame = Segment::Udp.frame(["[fd00::2]:4000".parse().unwrap(), V6.frontend()], b"question");
    let (wire, started) = (Wire::open(&flooder.netns, "eth0"), Instant::now());
    (0..SENT).for_each(|_| wire.send(&frame));
    until_eq(|| site.packets("no_producer"), f64::from(SENT));
    let allowed = 1000.0 * (started.elapsed() + Duration::from_secs(1)).as_secs_f64();
    let counters =
        flooder.netns.enter(|| std::fs::read_to_string("/proc/thread-self/net/snmp6")).unwrap();
    let answers =
        counters.lines().find_map(|line| line.strip_prefix("Icmp6InDestUnreachs")).unwrap();
    assert!(
        (1000.0..=allowed).contains(&answers.trim().parse().unwrap()),
        "{answers} of {allowed}"
    );
    assert_refused(&site, &[other]);
}
