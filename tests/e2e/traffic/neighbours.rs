//! Other traffic to a producer's own address is untouched.

use std::net::SocketAddr;

use lab::dns::{self, Resolver, WHOAMI};
use lab::{Family, Lab, PATIENCE, objects};

use crate::harness::scenarios;
use crate::site::{Member, Site, Source, dialling};

scenarios! {
    [Root] =>
        a_port_serves_the_frontend_and_the_producer_directly_in_either_order,
        direct_connections_work_after_thousands_through_the_route,
        a_forged_packet_to_the_producer_costs_no_one_an_answer;
    [Root, Program("nft")] => a_port_serves_the_frontend_and_a_cluster_ip_in_either_order;
}

fn a_forged_packet_to_the_producer_costs_no_one_an_answer(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let (mut producer, web, forger) =
        (site.producer(0, "resolver"), site.consumer(0, "web"), site.consumer(0, "forger"));
    site.settle();
    let [_, server] = super::take_over(&mut producer);
    let query = super::OpenQuery::send(&web, Family::V4, &server);
    let forged =
        crate::frames::Segment::Udp.frame([query.seen_as, producer.backend(Family::V4)], b"forged");
    lab::Wire::open(&forger.netns, "eth0").send(&forged);
    server.recv(&mut [0; 16]).unwrap();
    assert_eq!(query.answer().unwrap(), 6);
}

/// A producer whose own address is the service's, and which two consumers also reach by routing.
fn routed(site: &Site<'_>) -> (Member, [Member; 2], [SocketAddr; 2]) {
    let mut producer = site.producer(0, "resolver");
    let own = match site.source {
        Source::Pods => Family::BOTH.map(|family| producer.backend(family)),
        _ => ["[fd70::2]:53", "10.70.0.2:53"].map(|it| it.parse().unwrap()),
    };
    let consumers = [
        site.member(0, "blue/web-a", |it| {
            it.consumer().with_addresses(&["fd44:1::1:0:1/128", "10.101.250.1/32"])
        }),
        site.member(1, "blue/web-b", |it| {
            it.consumer().with_addresses(&["fd44:2::1:0:1/128", "10.102.250.1/32"])
        }),
    ];
    if site.source != Source::Pods {
        producer.servers =
            own.map(|address| Resolver::start(&producer, "resolver", address)).into();
        for (number, policy) in site.grants.iter().enumerate() {
            let change = serde_json::json!({"spec": {"address": own[number / 2].ip()}});
            site.lab.api.patch(&objects::endpoint(&policy.key(), own[0]), "", change);
        }
        for (member, node) in [(&producer, 0), (&consumers[0], 0), (&consumers[1], 1)] {
            member.become_neighbour();
            for address in member.object.addresses().filter_map(|cidr| cidr.split('/').next()) {
                site.nodes[node].netns.ip(&format!("route add {address} dev {}", member.interface));
            }
        }
    }
    site.nodes[0]
        .netns
        .ip("route add fd44:2::/32 via fd99::2\nroute add 10.102.0.0/16 via 10.250.0.2");
    site.nodes[1].netns.ip(&format!(
        "route add {} via fd99::1\nroute add {} via 10.250.0.1",
        own[0].ip(),
        own[1].ip()
    ));
    site.settle();
    (producer, consumers, own)
}

fn a_port_serves_the_frontend_and_the_producer_directly_in_either_order(lab: &Lab) {
    Site::each(lab, |site| {
        let (_producer, consumers, own) = routed(site);
        share_ports(&consumers, own);
    });
}

fn a_port_serves_the_frontend_and_a_cluster_ip_in_either_order(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let (_producer, consumers, [v6, v4]) = routed(&site);
    let cluster_ips = ["[fd96::10]:53", "10.96.0.10:53"].map(|it| it.parse().unwrap());
    for node in &site.nodes {
        node.netns.run(&format!(
            "nft add table inet services ;
             add chain inet services dial {{ type nat hook prerouting priority dstnat ; }} ;
             add rule inet services dial ip6 daddr fd96::10 udp dport 53 dnat ip6 to {v6} ;
             add rule inet services dial ip daddr 10.96.0.10 udp dport 53 dnat ip to {v4}"
        ));
    }
    share_ports(&consumers, cluster_ips);
}

/// Each consumer asks the frontend and its family's other address in turn, from one socket.
fn share_ports(consumers: &[Member], others: [SocketAddr; 2]) {
    for (web, family) in dialling(consumers) {
        let (frontend, other) = (family.frontend(), others[family as usize]);
        // The last is the port that the first's flow has at the producer.
        for (port, order) in
            [(40_000, [frontend, other]), (40_001, [other, frontend]), (8_256, [other, frontend])]
        {
            let socket = web.udp(port, order[0]);
            for server in order.repeat(2) {
                socket.connect(server).unwrap();
                let answer = dns::ask(&socket, WHOAMI, PATIENCE / 4)
                    .unwrap_or_else(|error| panic!("{port} to {server}: {error}"));
                assert!(server == frontend || answer.client.port() == port);
            }
        }
    }
}

fn direct_connections_work_after_thousands_through_the_route(lab: &Lab) {
    Site::each(lab, |site| {
        let (_producer, consumers, own) = routed(site);
        for (web, family) in dialling(&consumers) {
            // So few ports that the direct connections must reuse the others'.
            web.netns.sysctl("ipv4/ip_local_port_range", "40000 40999");
            for server in [family.frontend(), own[family as usize]] {
                (0..400).for_each(|_| {
                    drop(dns::ask_over(&mut web.connect(server, PATIENCE / 4).unwrap()).unwrap())
                });
            }
        }
    });
}
