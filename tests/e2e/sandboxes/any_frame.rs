//! Mutated frames through the program on a confined pod's veth.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use lab::model::for_seeds;
use lab::{Family::V4, Family::V6, Lab, Netns, dns};

use super::confinement::ways_out;
use super::{Egress, GATEWAY_PORT, each_family, far_away};
use crate::frames::{Segment, addresses, ends, mutate};
use crate::harness::scenarios;
use crate::hook::{DROP, Hook, NEXT, REDIRECT};

scenarios! {
    [Root] => no_frame_passes_but_arp_and_neighbour_discovery_for_the_pods_own_addresses;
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
                "refused"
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

const ALLOWED: [&str; 5] = ["arp", "discovery", "dropped", "refused", "routed"];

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
