//! Mutated packets through the agent's own loaded programs, with `BPF_PROG_TEST_RUN`.

use std::net::SocketAddr;

use etherparse::{SlicedPacket, TransportSlice};
use lab::model::for_seeds;
use lab::{Family, Family::V4, Lab, Node, PATIENCE, Wire, dns, eventually};

use crate::boundary::{CLEAR, VXLAN};
use crate::frames::{Segment, addresses, ends, mutate};
use crate::harness::scenarios;
use crate::hook::{DROP, Hook, NEXT, REDIRECT};
use crate::site::{Site, Source};

scenarios! {
    [Root, Program("ethtool")] => no_packet_is_misdelivered_or_mangled, no_mutation_of_a_tunnel_packet_reaches_another_pod;
    [Root] => a_refusal_is_small_and_goes_only_to_the_sender;
}

fn frame(from: SocketAddr, to: SocketAddr, is_tcp: bool, payload: &[u8]) -> Vec<u8> {
    if is_tcp { Segment::Tcp } else { Segment::Udp }.frame([from, to], payload)
}

/// Whether the output is a reset or an ICMP error from the input's destination to its source.
fn is_refusal(input: &[u8], output: &[u8]) -> bool {
    let is_answer = match SlicedPacket::from_ethernet(output).ok().and_then(|it| it.transport) {
        Some(TransportSlice::Tcp(tcp)) => tcp.rst() && tcp.payload().is_empty(),
        Some(TransportSlice::Icmpv4(_) | TransportSlice::Icmpv6(_)) => true,
        _ => false,
    };
    is_answer
        && output.len() <= 160
        && addresses(input).is_none_or(|[from, to]| addresses(output) == Some([to, from]))
}

fn a_refusal_is_small_and_goes_only_to_the_sender(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let web = site.consumer(0, "web");
    site.settle();
    let (hook, verdicts) =
        (Hook::on(&site.nodes[0], &web.interface), std::cell::RefCell::new(Vec::new()));
    for_seeds(20_000, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (family, segment) = (
            Family::BOTH[rng.usize(..2)],
            [Segment::Udp, Segment::Syn, Segment::Tcp, Segment::Reset(1)][rng.usize(..4)],
        );
        let input = mutate(
            &segment.frame([web.backend(family), family.frontend()], &vec![0; rng.usize(..1400)]),
            &mut rng,
        );
        let Some((verdict, output)) = hook.run(&input) else { return };
        let was_reset = SlicedPacket::from_ethernet(&input)
            .is_ok_and(|it| matches!(it.transport, Some(TransportSlice::Tcp(tcp)) if tcp.rst()));
        assert!(
            verdict != REDIRECT || is_refusal(&input, &output) && !was_reset,
            "{input:02x?}\n{output:02x?}"
        );
        verdicts.borrow_mut().push(verdict);
    });
    let count = |verdict| verdicts.borrow().iter().filter(|&&it| it == verdict).count() as f64;
    let counted = site.agents[0].metric("serviceroute_packets_total") - site.packets("passed");
    assert!(count(REDIRECT) >= 1000.0 && count(DROP) > 0.0 && site.packets("request") == 0.0);
    assert!(counted > 0.99 * (count(REDIRECT) + count(DROP)), "only {counted} were counted");
}

/// A test run has no tunnel around its packet, so those that are to get past the token go over the wire.
fn no_mutation_of_a_tunnel_packet_reaches_another_pod(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[CLEAR]);
    let (mut producer, web) = (site.producer(0, "resolver"), site.consumer(1, "web"));
    let bystanders = [0, 1].map(|node| site.consumer(node, &format!("bystander-{node}")));
    site.settle();
    web.disable_offloads();
    let wire = Wire::open(&site.nodes[1].netns, "eth0");
    let capture = |kind: u8| {
        let is_wanted = |frame: &[u8]| {
            frame.get(VXLAN + 20..VXLAN + 22) == Some(&[8, 0]) && frame[VXLAN + 6] & 3 == kind
        };
        wire.capture(is_wanted).split_off(VXLAN)
    };
    let socket = web.udp(0, V4.frontend());
    dns::ask(&socket, dns::WHOAMI, PATIENCE).unwrap();
    let [request, reply] = [0, 1].map(capture);
    producer.servers.clear();
    web.try_ask(V4.frontend()).unwrap_err();
    let returned = capture(3);
    let _resolver = dns::Resolver::at_own_address(&producer, "resolver", producer.backend(V4));

    // They would otherwise pass on, as their own traffic, what they get for another address.
    [&producer, &web].iter().for_each(|end| end.netns.sysctl("ipv4/ip_forward", "0"));
    let received = || {
        bystanders.each_ref().map(|bystander| {
            let read = || std::fs::read_to_string("/proc/thread-self/net/snmp");
            let counters = bystander.netns.enter(read).unwrap();
            counters.lines().filter(|line| line.starts_with("Ip:")).collect::<String>()
        })
    };
    let (before, hook) = (received(), Hook::on(&site.nodes[0], "serviceroute0"));
    let sockets = site
        .nodes
        .each_ref()
        .map(|node| node.netns.enter(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap());
    let runs = std::cell::Cell::new(0.0);
    for_seeds(10_000, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (genuine, to) = [(&request, 0), (&reply, 1), (&returned, 1)][rng.usize(..3)];
        let (header, mut frame) = (&genuine[..8], genuine[8..].to_vec());
        if rng.bool() {
            let SocketAddr::V4(target) = bystanders[to].backend(V4) else { unreachable!() };
            frame[[26, 30][rng.usize(..2)]..][..4].copy_from_slice(&target.ip().octets());
        }
        let frame = mutate(&frame, &mut rng);
        sockets[1 - to]
            .send_to(&[header, &frame].concat(), (site.nodes[to].address, 8479))
            .unwrap();
        if let Some((verdict, _)) = hook.run(&frame) {
            assert_eq!(verdict, DROP);
            runs.set(runs.get() + 1.0);
        }
    });
    eventually(|| web.try_ask(V4.frontend()));
    assert_eq!((received(), site.packets("bad_token")), (before, runs.get()));
    assert!(site.packets("returned") > 100.0);
    for (outside, bystander) in site.outsides.iter().zip(&bystanders) {
        assert_eq!(outside.leaks_to(bystander.backend(V4).ip()), 0);
    }
}

fn no_packet_is_misdelivered_or_mangled(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.node(name));
    let tenants = [lab.tenant("blue", 1, Family::V6), lab.tenant("green", 2, Family::V4)];
    let resolver = lab.resolver(&nodes[0], "resolver", &tenants.each_ref());
    let near = tenants.each_ref().map(|tenant| lab.consumer(&nodes[0], "near", tenant));
    let far = tenants.each_ref().map(|tenant| lab.consumer(&nodes[1], "far", tenant));
    let _agents = nodes.each_ref().map(|node| lab.agent(node).start());
    let [at_resolver, at_fabric] =
        [&resolver.interface, Node::FABRIC].map(|it| Hook::on(&nodes[0], it));
    let at_consumers = near.each_ref().map(|web| Hook::on(&nodes[0], &web.interface));
    let wrapped = [0, 1].map(|family| {
        far[family].disable_offloads();
        let wire = Wire::open(&nodes[1].netns, Node::FABRIC);
        far[family].ask(tenants[family].frontend);
        wire.capture(|frame| frame.get(20) == Some(&[41, 4][family]))
    });

    let verdicts = std::cell::RefCell::new(std::collections::BTreeSet::new());
    for_seeds(20_000, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (family, is_tcp, payload) =
            (rng.usize(..2), rng.bool(), vec![rng.u8(..); rng.usize(..1400)]);
        let lab::Tenant { frontend, service, .. } = tenants[family];
        let client =
            SocketAddr::new(["fd00::2", "10.0.0.2"][family].parse().unwrap(), rng.u16(1024..));
        let [request, reply] = [(client, frontend), (service, client)]
            .map(|(from, to)| frame(from, to, is_tcp, &payload));

        // Sound packets come out exactly as if they had been built for the other side.
        let (verdict, translated) = at_consumers[family].run(&request).unwrap();
        let [seen, _] = ends(&translated).unwrap();
        assert_eq!((verdict, seen.ip()), (REDIRECT, client.ip()));
        assert_eq!(translated[14..], frame(seen, service, is_tcp, &payload)[14..]);
        let (_, returned) = at_resolver.run(&frame(service, seen, is_tcp, &payload)).unwrap();
        assert_eq!(returned[14..], frame(frontend, client, is_tcp, &payload)[14..]);

        for (side, hook, sound) in [
            ("consumer", &at_consumers[family], &request),
            ("producer", &at_resolver, &reply),
            ("fabric", &at_fabric, &wrapped[family]),
        ] {
            let input = mutate(sound, &mut rng);
            let Some((verdict, output)) = hook.run(&input) else { continue };
            verdicts.borrow_mut().insert((side, verdict));
            match (verdict, side, ends(&input), ends(&output)) {
                (NEXT, ..) if output != input => panic!("a packet that passed on was changed"),
                (NEXT, "consumer", Some([_, to]), _) => {
                    assert!(to.ip() != frontend.ip() || is_disguised(&input))
                }
                (NEXT, "producer", Some([from, _]), _) => {
                    assert!(from.ip() != service.ip() || is_disguised(&input))
                }
                (REDIRECT, "consumer", ..) if is_refusal(&input, &output) => {}
                (REDIRECT, "consumer", Some([_, dialled]), Some([_, to])) => {
                    assert_eq!((dialled, to), (frontend, service))
                }
                (REDIRECT, "producer", Some([served, _]), Some([from, _])) => {
                    assert_eq!((served, from), (service, frontend))
                }
                // It met a flow from the other node, and was wrapped with its addresses as they are.
                (REDIRECT, "producer", Some([served, _]), None)
                    if output.len() == input.len() + 40 =>
                {
                    assert_eq!(served, service)
                }
                (REDIRECT, "consumer" | "producer", Some(_), None) => {
                    panic!("mangled:\n{input:02x?}\n{output:02x?}")
                }
                (REDIRECT, "fabric", _, after) => {
                    assert_eq!(
                        input[22..54],
                        sound[22..54],
                        "other SIDs or another grant got through"
                    );
                    assert!(after.is_none_or(|[_, to]| to == service));
                }
                (NEXT | DROP | REDIRECT, ..) => {}
                _ => panic!("verdict {verdict}"),
            }
        }
    });
    assert_eq!(verdicts.borrow().len(), 9, "too few seeds for every hook to give every verdict");
}

/// The parser goes by the version in the header, and the kernel drops what belies its ethertype.
fn is_disguised(frame: &[u8]) -> bool {
    !matches!((&frame[12..14], frame[14] >> 4), ([0x08, 0], 4) | ([0x86, 0xdd], 6))
}
