//! Connections outlive choices.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use lab::{Family, Lab, PATIENCE, Process, Traffic, Wire, dns, eventually, until};

use super::{OpenQuery, take_over};
use crate::frames::Segment;
use crate::harness::scenarios;
use crate::site::{Member, Site, Source, dialling};

scenarios! {
    [Root] =>
        a_nearer_or_earlier_producer_moves_only_new_flows,
        a_query_gets_its_answer_from_a_producer_that_is_no_longer_chosen,
        a_terminating_producer_keeps_its_connections_and_an_attachment_only_while_selected,
        a_workload_reaches_itself,
        a_first_request_waits_for_no_neighbour_discovery,
        a_reset_that_the_ends_ignore_changes_nothing;
    [Root, Program("redis-server")] => a_redis_client_stays_connected_through_a_rollout;
}

fn connections(consumers: &[Member]) -> Vec<Traffic> {
    dialling(consumers).map(|(web, family)| Traffic::tcp(web, family.frontend())).collect()
}

fn a_nearer_or_earlier_producer_moves_only_new_flows(lab: &Lab) {
    Site::each(lab, |site| {
        let _old = site.producer(1, "old");
        let consumers = site.consumers();
        let open = connections(&consumers);
        let _new = [site.producer(0, "near"), site.producer(1, "earlier")];
        site.settle();
        for family in Family::BOTH {
            assert_eq!(consumers[0].ask(family.frontend()).producer, "near");
        }
        // A restarted agent has only the kernel to learn of the old flows from.
        site.start(&[]);
        for connection in open {
            assert_eq!(connection.next(5), ["old"]);
            connection.assert_none_lost();
        }
    });
}

fn a_query_gets_its_answer_from_a_producer_that_is_no_longer_chosen(lab: &Lab) {
    Site::each(lab, |site| {
        let mut old = site.producer(1, "old");
        let (consumers, servers) = (site.consumers(), take_over(&mut old));
        let open: Vec<_> = dialling(&consumers)
            .map(|(web, family)| OpenQuery::send(web, family, &servers[family as usize]))
            .collect();
        let _new = site.producer(0, "new");
        site.terminate(&old);
        site.settle();
        open.into_iter().for_each(|query| assert_eq!(query.answer().unwrap(), 6));
    });
}

fn a_terminating_producer_keeps_its_connections_and_an_attachment_only_while_selected(lab: &Lab) {
    Site::each(lab, |site| {
        let old = site.producer(0, "old");
        let consumers = site.consumers();
        let mut open: Vec<_> = dialling(&consumers)
            .map(|(web, family)| web.connect(family.frontend(), PATIENCE).unwrap())
            .collect();
        let _new = site.producer(0, "new");
        site.terminate(&old);
        site.settle();
        for ((web, family), stream) in dialling(&consumers).zip(&mut open) {
            assert_eq!(web.ask(family.frontend()).producer, "new");
            assert_eq!(dns::ask_over(stream).unwrap().producer, "old");
        }
        if site.source == Source::Pods {
            return site.assert_no_leaks();
        }
        site.dismiss(&old);
        for stream in &mut open {
            assert_eq!(
                eventually(|| dns::ask_over(stream).err().ok_or("it is answered")).kind(),
                ErrorKind::ConnectionReset
            );
        }
        site.assert_no_leaks();
    });
}

fn a_workload_reaches_itself(lab: &Lab) {
    Site::each(lab, |site| {
        if site.source == Source::Pods {
            lab.api.apply(&site.grants[0].clone().set(
                "/spec/from/namespaceSelector/matchLabels/kubernetes.io~1metadata.name",
                "dns",
            ));
        }
        let key = if site.source == Source::Pods { "dns/both" } else { "blue/both" };
        let both = site.serve(site.member(0, key, |it| it.consumer().resolver()));
        site.settle();
        for family in Family::BOTH {
            assert_eq!(both.ask(family.frontend()).producer, "both");
            dns::ask_over(&mut both.connect(family.frontend(), PATIENCE).unwrap()).unwrap();
        }
    });
}

fn a_first_request_waits_for_no_neighbour_discovery(lab: &Lab) {
    Site::each(lab, |site| {
        let producer = site.producer(0, "new");
        let consumers = site.consumers();
        // The node now has no address to look for a neighbour from, nor any to remember.
        site.nodes[0]
            .netns
            .ip(&format!("address flush dev {0}\nneighbour flush dev {0}", producer.interface));
        dialling(&consumers).for_each(|(web, family)| drop(web.ask(family.frontend())));
        let known =
            site.nodes[0].netns.run(&format!("ip neighbour show dev {}", producer.interface));
        // The producer's own router solicitations may leave its link-local address there at any time.
        assert!(known.lines().all(|entry| entry.starts_with("fe80:")), "{known}");
    });
}

fn a_reset_that_the_ends_ignore_changes_nothing(lab: &Lab) {
    Site::each_with(lab, &["--max-flows-per-consumer=32"], |site| {
        let _producer = site.producer(0, "resolver");
        let consumers = site.consumers();
        for (web, family) in dialling(&consumers) {
            let mut stream = web.connect(family.frontend(), PATIENCE).unwrap();
            dns::ask_over(&mut stream).unwrap();
            let ends = [stream.local_addr().unwrap(), family.frontend()];
            let wire = Wire::open(&web.netns, "eth0");
            // At most one of two such distant numbers is in the window, and hardly ever that.
            [1 << 30, 3 << 30]
                .into_iter()
                .for_each(|sequence| wire.send(&Segment::Reset(sequence).frame(ends, &[])));
            dns::ask_over(&mut stream).unwrap();
            // A flow that is taken for closed is the first to make room for these.
            (0..400).for_each(|_| drop(web.ask(family.frontend())));
            assert_eq!(dns::ask_over(&mut stream).unwrap().producer, "resolver");
        }
        assert_eq!(
            site.agents[0].metric(r#"serviceroute_packets_total{outcome="flows_full"}"#),
            0.0
        );
    });
}

fn redis(lab: &Lab, producer: &mut Member) -> Process {
    producer.servers.clear();
    let mut command = Command::new("redis-server");
    command.args([
        "--save",
        "",
        "--protected-mode",
        "no",
        "--port",
        &producer.backend(Family::V4).port().to_string(),
    ]);
    let server = producer.netns.enter(|| Process::spawn(&mut command, lab.path("redis.log")));
    until(|| server.log(), |log| log.contains("Ready to accept"));
    server
}

/// Each server counts for itself.
fn count(client: &mut TcpStream) -> String {
    let mut answer = [0; 16];
    client.write_all(b"INCR visits\r\n").unwrap();
    let length = client.read(&mut answer).unwrap();
    String::from_utf8_lossy(&answer[..length]).trim().into()
}

fn a_redis_client_stays_connected_through_a_rollout(lab: &Lab) {
    Site::each(lab, |site| {
        let mut old = site.producer(1, "old");
        let (_first, consumers) = (redis(lab, &mut old), site.consumers());
        let connect = || {
            dialling(&consumers)
                .map(|(web, family)| web.connect(family.frontend(), PATIENCE).unwrap())
                .collect::<Vec<_>>()
        };
        let mut early = connect();
        assert_eq!(early.iter_mut().map(count).collect::<Vec<_>>(), [":1", ":2", ":3", ":4"]);

        let mut new = site.producer(0, "new");
        let _second = redis(lab, &mut new);
        site.terminate(&old);
        site.settle();
        assert_eq!(connect().iter_mut().map(count).collect::<Vec<_>>(), [":1", ":2", ":3", ":4"]);
        assert_eq!(early.iter_mut().map(count).collect::<Vec<_>>(), [":5", ":6", ":7", ":8"]);
    });
}
