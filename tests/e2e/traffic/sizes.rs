//! We do no worse than a router.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::process::Command;

use lab::{Family, Family::V4, Lab, PATIENCE, Process, objects::LOCATOR, until};

use super::take_over;
use crate::harness::scenarios;
use crate::site::{Member, Site, Source, dialling};

scenarios! {
    [Root] => a_too_big_from_inside_the_fabric_reaches_the_sender;
    [Root, Program("ethtool")] => the_tunnel_carries_all_that_fits_both_ends_without_icmp, the_tunnel_carries_as_much_over_smaller_links, a_large_datagram_reaches_a_remote_producer_with_a_small_link;
    [Root, Program("ethtool"), Program("unbound"), Program("dig")] => unbounds_answer_reaches_a_consumer_with_a_smaller_link;
}

/// Has each consumer send so many bytes and get them back.
pub fn echo_over_tcp(producer: &Member, consumers: &[Member], length: usize) {
    let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(length).collect();
    let listeners = Family::BOTH.map(|family| producer.listen(producer.backend(family)));
    for (web, family) in dialling(consumers) {
        let mut client = web.connect(family.frontend(), PATIENCE).unwrap();
        let (mut server, mut returned) =
            (listeners[family as usize].accept().unwrap().0, Vec::new());
        std::thread::spawn(move || {
            let mut received = Vec::new();
            server.read_to_end(&mut received).and_then(|_| server.write_all(&received))
        });
        client.write_all(&data).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        client.read_to_end(&mut returned).unwrap();
        assert!(returned == data, "{} of {length} bytes came back", returned.len());
    }
}

fn the_tunnel_carries_all_that_fits_both_ends_without_icmp(lab: &Lab) {
    for (source, is_ipv6, has_offloads) in
        [(Source::Pods, false, true), (Source::Pods, true, false), (Source::Vxlan, false, false)]
    {
        let mut site = Site::new(lab, source);
        for node in site.nodes.iter().filter(|_| is_ipv6) {
            lab.register(node, format!("fd99::{}", node.id).parse().unwrap());
            node.netns.ip(&format!("link set {} mtu 1500", lab::Node::FABRIC));
        }
        site.start(&[]);
        let (mut producer, web) = (site.producer(0, "resolver"), [site.consumer(1, "web")]);
        site.settle();
        if !has_offloads {
            [&producer, &web[0]].into_iter().for_each(|it| it.disable_offloads());
            site.nodes.iter().for_each(|node| node.disable_offloads());
        }
        assert_all_sizes_cross(&site, &mut producer, &web);
        drop((web, producer, site));
        lab.reset();
    }
}

#[track_caller]
pub fn assert_all_sizes_cross(site: &Site<'_>, producer: &mut Member, web: &[Member; 1]) {
    let servers = take_over(producer);
    for (family, size) in Family::BOTH
        .into_iter()
        .flat_map(|it| [1200, 1410, 1452, 1472, 4000].map(|size| (it, size)))
    {
        let (client, server) = (web[0].udp(0, family.frontend()), &servers[family as usize]);
        let (datagram, mut buffer): (Vec<u8>, _) =
            ((0..size).map(|it| it as u8).collect(), [0; 4096]);
        client.send(&datagram).unwrap();
        let (length, seen_as) = server
            .recv_from(&mut buffer)
            .unwrap_or_else(|_| panic!("{family:?}: {size} did not arrive"));
        server.send_to(&buffer[..length], seen_as).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        let length = client
            .recv(&mut buffer)
            .unwrap_or_else(|_| panic!("{family:?}: {size} did not return"));
        assert_eq!(buffer[..length], datagram);
    }
    echo_over_tcp(producer, web, 1 << 20);
    assert_eq!(site.packets("too_big") + site.packets("too_big_unanswered"), 0.0);
}

/// The nodes' own links shrink under running agents, and a router between them has a smaller one still.
fn the_tunnel_carries_as_much_over_smaller_links(lab: &Lab) {
    let (mut site, router) = (Site::new(lab, Source::Pods), lab::Netns::create());
    router.sysctl("ipv4/ip_forward", "1");
    for node in &site.nodes {
        let (id, far) = (node.id, 3 - node.id);
        router.ip(&format!(
            "link add to{id} up type veth peer uplink netns {}
            address add 10.97.{id}.1/24 dev to{id}
            route add 10.97.{id}.2 dev to{id} mtu lock 1200",
            node.netns.path()
        ));
        node.netns.ip(&format!(
            "link set uplink up
            address add 10.97.{id}.2/24 dev uplink
            route add 10.97.{far}.0/24 via 10.97.{id}.1"
        ));
        node.netns.disable_offloads("uplink");
        lab.register(node, [10, 97, id, 2].into());
    }
    site.start(&[]);
    let (mut producer, web) = (site.producer(0, "resolver"), [site.consumer(1, "web")]);
    site.settle();
    site.nodes.iter().for_each(|node| node.netns.ip("link set uplink mtu 1400"));
    // An audit comes after the agent has seen the change.
    site.agents.iter().for_each(lab::Agent::assert_no_repairs);
    assert_all_sizes_cross(&site, &mut producer, &web);
    let counters = router.run("nstat --ignore --noupdate IpFragOKs");
    assert!(counters.contains("IpFragOKs"), "the router had nothing to cut up");
}

fn a_large_datagram_reaches_a_remote_producer_with_a_small_link(lab: &Lab) {
    let mut site = Site::new(lab, Source::Srv6);
    // A tap, unlike a veth, takes nothing that is larger than its MTU.
    let object = lab::objects::attachment("resolver", &lab::resolvers_vpc(), "node-a").resolver();
    let machine = lab.publish(
        &site.nodes[0],
        &lab::resolvers_vpc(),
        &object,
        site.nodes[0].machine(&object),
        Vec::new(),
    );
    site.nodes[0].netns.ip(&format!("link set {} mtu 1400", machine.interface));
    let producer = site.serve(Member {
        object: machine.attachment,
        servers: Vec::new(),
        workload: machine.workload,
    });
    let web = [site.consumer(1, "web")];
    site.start(&["--audit-interval=10s"]);
    for (web, family) in dialling(&web) {
        let (socket, mut question) =
            (web.udp(0, family.frontend()), lab::dns::question(lab::dns::WHOAMI));
        question.resize(1440, 0);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.send(&question).unwrap();
        // The sender is told, and then cuts it up itself.
        assert_eq!(
            socket.recv(&mut [0; 512]).unwrap_err().raw_os_error(),
            Some(nix::libc::EMSGSIZE)
        );
        socket.send(&question).and_then(|_| socket.recv(&mut [0; 512])).unwrap();
    }
    assert_eq!([site.packets("too_big"), site.packets("too_big_unanswered")], [2.0, 0.0]);
    drop(producer);
}

fn a_too_big_from_inside_the_fabric_reaches_the_sender(lab: &Lab) {
    let mut site = Site::new(lab, Source::Srv6);
    let router = lab.node("router");
    router.forward();
    for (node, peer) in site.nodes.iter().zip([2, 1]) {
        node.netns.ip(&format!("route replace {LOCATOR}:{peer}::/64 via fd99::3"));
        router
            .netns
            .ip(&format!("route replace {LOCATOR}:{peer}::/64 via fd99::{peer} mtu lock 1400"));
    }
    site.start(&[]);
    let (mut producer, web) = (site.producer(0, "resolver"), [site.consumer(1, "web")]);
    site.settle();
    producer.servers.clear();
    echo_over_tcp(&producer, &web, 20_000);
}

fn unbounds_answer_reaches_a_consumer_with_a_smaller_link(lab: &Lab) {
    Site::each(lab, |site| {
        let mut producer = site.producer(0, "resolver");
        let mut consumers = Vec::from(site.consumers());
        for node in site.nodes.iter().filter(|_| site.source != Source::Pods) {
            let object = lab::objects::attachment(
                &format!("vm-{}", node.id),
                &lab::objects::vpc("blue/main", "1"),
                &node.name,
            )
            .consumer();
            consumers.push(Member {
                workload: node.machine(&object),
                object: lab.api.apply(&object),
                servers: Vec::new(),
            });
        }
        for (web, node) in consumers.iter().zip([0, 1, 0, 1]) {
            web.netns.ip("link set eth0 mtu 1400");
            site.nodes[node].netns.ip(&format!("link set {} mtu 1400", web.interface));
        }
        site.settle();
        producer.servers.clear();
        producer.disable_offloads();

        let (text, backend, config) = (
            vec![format!("\"{}\"", "x".repeat(229)); 6].join(" "),
            producer.backend(V4),
            lab.path("unbound.conf"),
        );
        let settings = format!(
            "server:\n interface: {}@{}\n access-control: 0.0.0.0/0 allow\n username: \"\"\n chroot: \"\"\n pidfile: \"\"\n use-syslog: no\n \
             max-udp-size: 4096\n local-data: 'large.internal. TXT {text}'\n",
            backend.ip(),
            backend.port()
        );
        std::fs::write(&config, settings).unwrap();
        let unbound = producer.netns.enter(|| {
            Process::spawn(Command::new("unbound").arg("-dc").arg(config), lab.path("unbound.log"))
        });
        until(|| unbound.log(), |log| log.contains("start of service"));
        for web in consumers.iter().flat_map(|web| [web; 5]) {
            let answer = web.netns.run("dig @198.18.0.53 large.internal TXT +short +tries=1 +time=10 +ignore +bufsize=4096");
            assert_eq!(answer.trim(), text);
        }
    });
}
