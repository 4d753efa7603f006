//! Mutated frames through the programs on a confined pod's veth, and on its gateway's.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use etherparse::{PacketBuilder, SlicedPacket, TcpHeader, TransportSlice};
use lab::model::for_seeds;
use lab::{Family::V4, Family::V6, Lab, Netns, dns};

use super::confinement::ways_out;
use super::{Egress, GATEWAY_PORT, each_family, far_away};
use crate::frames::{Segment, addresses, ends, mutate, tcp_frame};
use crate::harness::scenarios;
use crate::hook::{DROP, Hook, NEXT, REDIRECT};

scenarios! {
    [Root] =>
        no_frame_passes_but_arp_and_neighbour_discovery_for_the_pods_own_addresses,
        an_inbound_frame_lets_out_only_its_own_answer,
        no_reply_of_a_gateway_is_misdelivered_or_opens_the_headers_place;
}

fn no_frame_passes_but_arp_and_neighbour_discovery_for_the_pods_own_addresses(lab: &Lab) {
    let egress = Egress::start(lab, &[]);
    let pod = [egress.pod(0, "sandboxes/web")];
    let (hook, mac) =
        (Hook::on(&egress.nodes[0], &pod[0].interface), mac_of(&pod[0].netns, "eth0"));
    let own = pod[0].addresses();
    let [IpAddr::V4(v4), IpAddr::V6(v6)] = own else { unreachable!() };
    let router: std::net::Ipv6Addr = "fe80::1".parse().unwrap();

    let mut samples = ways_out(&pod[0], &egress.resolver);
    for (pod, family) in each_family(&pod) {
        let from = SocketAddr::new(pod.address(family), 4000);
        samples.push(Segment::Udp.frame([from, far_away(family, 53)], &dns::question(dns::WHOAMI)));
        samples.push(Segment::Syn.frame([from, far_away(family, 443)], b"early data"));
        let gate = if family == V4 { "192.0.0.8:9" } else { "[100::8]:9" };
        samples.push(Segment::Udp.frame([from, gate.parse().unwrap()], b"confined?"));
    }
    samples.push(
        [
            &[0xff; 6][..],
            &mac,
            &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1],
            &mac,
            &v4.octets(),
            &[0; 6],
            &[169, 254, 1, 1],
        ]
        .concat(),
    );
    for (kind, target) in [(135, router), (136, v6)] {
        let packet =
            PacketBuilder::ethernet2(mac, [0xee; 6]).ipv6(v6.octets(), router.octets(), 255);
        samples.push(Vec::new());
        packet
            .icmpv6_raw(kind, 0, [0; 4])
            .write(samples.last_mut().unwrap(), &target.octets())
            .unwrap();
    }

    let seen = RefCell::new(BTreeSet::new());
    for_seeds(40_000, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut input = mutate(&samples[rng.usize(..samples.len())], &mut rng);
        if rng.u8(..16) == 0 {
            input[6 + rng.usize(..6)] ^= 1;
        }
        let Some((verdict, output)) = hook.run(&input) else { return };
        let packet = SlicedPacket::from_ethernet(&output).ok();
        let kind = match (verdict, packet.as_ref().map(|it| (&it.net, &it.transport))) {
            (DROP, _) => "dropped",
            (NEXT, _) if output[6..12] != mac => "from another's MAC",
            // The node's stack judges a length that is wrong.
            (NEXT, _)
                if output[12..14] == [8, 6]
                    && output[22..32] == [&mac[..], &v4.octets()].concat() =>
            {
                "arp"
            }
            (NEXT, _)
                if output[12..14] == [0x86, 0xdd]
                    && output[20..22] == [58, 255]
                    && output[22..38] == v6.octets()
                    && [[0xfe, 0x80], [0xff, 2]].contains(&[output[38], output[39]])
                    && (output[54] == 135
                        || output[54] == 136 && output[62..78] == v6.octets()) =>
            {
                "discovery"
            }
            (REDIRECT, _)
                if addresses(&output)
                    .zip(addresses(&input))
                    .is_some_and(|(out, came)| out == [came[1], came[0]]) =>
            {
                "sent back"
            }
            (REDIRECT, Some((_, Some(TransportSlice::Tcp(_) | TransportSlice::Udp(_)))))
                if ends(&input).is_some() =>
            {
                let ([from, to], [_, dialled]) = (ends(&output).unwrap(), ends(&input).unwrap());
                let family = if from.is_ipv4() { V4 } else { V6 };
                let producer = if dialled.port() == 53 {
                    egress.resolver.backend(family)
                } else {
                    (egress.gateway.address(family), GATEWAY_PORT).into()
                };
                if own.contains(&from.ip()) && to == producer { "routed" } else { "misdelivered" }
            }
            // Too malformed for the parser, so only where it goes is checked.
            (REDIRECT, _)
                if [egress.resolver.addresses(), egress.gateway.addresses(), own]
                    .concat()
                    .contains(&destination_of(&output))
                    || output.len() <= 160 && destination_of(&output) == source_of(&input) =>
            {
                "routed"
            }
            _ => "escaped",
        };
        assert!(ALLOWED.contains(&kind), "{kind}, as {verdict}:\n{input:02x?}\n{output:02x?}");
        seen.borrow_mut().insert(kind);
    });
    assert_eq!(*seen.borrow(), ALLOWED.into());
}

const ALLOWED: [&str; 5] = ["arp", "discovery", "dropped", "routed", "sent back"];

fn an_inbound_frame_lets_out_only_its_own_answer(lab: &Lab) {
    let egress = Egress::start(lab, &[]);
    let pod = egress.pod(0, "sandboxes/server");
    let [inward, outward] = [Hook::toward, Hook::on].map(|at| at(&egress.nodes[0], &pod.interface));
    let answered = Cell::new(0);
    for_seeds(10_000, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let visitor: IpAddr = match rng.bool() {
            true => [100, rng.u8(..), rng.u8(..), rng.u8(..)].into(),
            false => std::net::Ipv6Addr::from(0x2001 << 112 | u128::from(rng.u64(..))).into(),
        };
        let own = pod.address(if visitor.is_ipv4() { V4 } else { V6 });
        let [visitor, own] =
            [visitor, own].map(|address| SocketAddr::new(address, rng.u16(1024..)));
        let [question, answer] = [
            [Segment::Udp, Segment::Udp],
            [Segment::Syn, Segment::SynAck],
            [Segment::Tcp, Segment::Tcp],
        ][rng.usize(..3)];

        let question = mutate(&question.frame([visitor, own], b"a question"), &mut rng);
        let Some(result) = inward.run(&question) else { return };
        assert_eq!(result, (NEXT, question.clone()));

        let answer = answer.frame([own, visitor], b"an answer");
        for input in [mutate(&answer, &mut rng), answer] {
            let Some((NEXT, output)) = outward.run(&input) else { continue };
            let is_reversed = match (ends(&question), ends(&output)) {
                (Some([from, to]), Some(ends)) => ends == [to, from],
                _ => destination_of(&output) == source_of(&question),
            };
            assert!(
                is_reversed && output[..6] == question[6..12] && source_of(&output) == own.ip(),
                "{question:02x?}\nlet out\n{output:02x?}"
            );
            answered.set(answered.get() + 1);
        }
    });
    assert!(answered.get() > 500, "only {answered:?} answers passed");
}

fn no_reply_of_a_gateway_is_misdelivered_or_opens_the_headers_place(lab: &Lab) {
    let egress = Egress::start(lab, &[]);
    let (pod, _listener) = (egress.pod(0, "sandboxes/web"), egress.listen());
    let [at_pod, at_gateway] =
        [&pod, &egress.gateway].map(|it| Hook::on(&egress.nodes[0], &it.interface));
    let carried = Cell::new(0);
    for_seeds(5_000, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let family = [V4, V6][rng.usize(..2)];
        let client = SocketAddr::new(pod.address(family), 1024 + (seed % 60_000) as u16);
        let dialled = far_away(family, 443);
        let (_, syn) = at_pod.run(&Segment::Syn.frame([client, dialled], b"")).unwrap();
        let ([seen, served], lowered) =
            (ends(&syn).unwrap(), tcp_of(&syn).unwrap().sequence_number);
        let first: u32 = 2;

        // The handshake, then the header's acknowledgment or a reset.
        for step in 0..3 {
            let mut tcp = TcpHeader::new(served.port(), seen.port(), 7 + step.min(1), 1000);
            (tcp.syn, tcp.ack, tcp.rst) = (step == 0, true, step > 0 && rng.u8(..8) == 0);
            tcp.acknowledgment_number = if step < 2 { lowered.wrapping_add(1) } else { first };
            let sound = tcp_frame([served, seen], tcp, b"");
            let input = if rng.bool() { mutate(&sound, &mut rng) } else { sound };
            if let Some((REDIRECT, output)) = at_gateway.run(&input)
                && let Some([from, to]) = ends(&output)
                && to.ip() != served.ip()
            {
                assert_eq!((from, to.ip()), (dialled, client.ip()), "{input:02x?}");
                carried.set(carried.get() + 1);
            }

            let mut tcp =
                TcpHeader::new(client.port(), dialled.port(), lowered.wrapping_add(1), 1000);
            (tcp.ack, tcp.acknowledgment_number) = (true, 8);
            let (verdict, output) =
                at_pod.run(&tcp_frame([client, dialled], tcp, b"a forgery")).unwrap();
            assert!(verdict == DROP || !output.ends_with(b"a forgery"), "after {input:02x?}");
        }
    });
    assert!(carried.get() > 5_000, "only {carried:?} replies were carried");
}

fn tcp_of(frame: &[u8]) -> Option<TcpHeader> {
    match SlicedPacket::from_ethernet(frame).ok()?.transport? {
        TransportSlice::Tcp(tcp) => Some(tcp.to_header()),
        _ => None,
    }
}

fn source_of(frame: &[u8]) -> IpAddr {
    address_at(frame, [26, 22])
}

fn destination_of(frame: &[u8]) -> IpAddr {
    address_at(frame, [30, 38])
}

fn address_at(frame: &[u8], [ipv4, ipv6]: [usize; 2]) -> IpAddr {
    match frame[12..14] {
        [8, 0] => IpAddr::from(*frame[ipv4..].first_chunk::<4>().unwrap()),
        _ => IpAddr::from(*frame[ipv6..].first_chunk::<16>().unwrap()),
    }
}

fn mac_of(netns: &Netns, interface: &str) -> [u8; 6] {
    let link = netns.run(&format!("ip -brief link show dev {interface}"));
    let octets = link.split_whitespace().nth(2).unwrap().split(':');
    octets
        .map(|octet| u8::from_str_radix(octet, 16).unwrap())
        .collect::<Vec<_>>()
        .try_into()
        .unwrap()
}
