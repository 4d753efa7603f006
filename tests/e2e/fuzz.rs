//! Mutated packets through the agent's own loaded programs, with `BPF_PROG_TEST_RUN`.

use std::net::{IpAddr, SocketAddr};

use aya::programs::{SchedClassifier, TcAttachType, TestRun, TestRunOptions};
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use lab::model::for_seeds;
use lab::{Family, Lab, Netns, Node, Wire};

use crate::harness::scenarios;

scenarios! {
    [Root, Program("ethtool")] => no_packet_is_misdelivered_or_mangled;
}

const NEXT: u32 = u32::MAX;
const DROP: u32 = 2;
const REDIRECT: u32 = 7;

/// A program as it is attached to one interface.
struct Hook {
    program: SchedClassifier,
    index: u32,
    netns: Netns,
}

impl Hook {
    fn on(node: &Node, interface: &str) -> Self {
        node.netns.enter(|| {
            let (_, mut chain) =
                SchedClassifier::query_tcx(interface, TcAttachType::Ingress).unwrap();
            let program =
                SchedClassifier::from_program_info(chain.remove(0), "hook".into()).unwrap();
            Self {
                program,
                index: nix::net::if_::if_nametoindex(interface).unwrap(),
                netns: node.netns.clone(),
            }
        })
    }

    /// The verdict and the frame afterwards, unless the kernel refuses so short a frame.
    fn run(&self, frame: &[u8]) -> Option<(u32, Vec<u8>)> {
        // `struct __sk_buff`, as far as its ifindex.
        let context = [&[0; 40][..], &self.index.to_ne_bytes()].concat();
        let mut output = vec![0; 4096];
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut output),
            ctx_in: Some(&context),
            ..Default::default()
        };
        let result = self.netns.enter(|| self.program.test_run(options)).ok()?;
        output.truncate(result.data_size_out as usize);
        Some((result.return_value, output))
    }
}

fn frame(from: SocketAddr, to: SocketAddr, is_tcp: bool, payload: &[u8]) -> Vec<u8> {
    let link = PacketBuilder::ethernet2([2; 6], [0xee; 6]);
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), 64),
        _ => unreachable!(),
    };
    let mut frame = Vec::new();
    match is_tcp {
        true => ip.tcp(from.port(), to.port(), 1, 1000).write(&mut frame, payload),
        false => ip.udp(from.port(), to.port()).write(&mut frame, payload),
    }
    .unwrap();
    frame
}

/// Source and destination, as an independent parser reads them.
fn ends(frame: &[u8]) -> Option<[SocketAddr; 2]> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let addresses: [IpAddr; 2] = match packet.net? {
        NetSlice::Ipv4(ip) => {
            [ip.header().source_addr().into(), ip.header().destination_addr().into()]
        }
        NetSlice::Ipv6(ip) => {
            [ip.header().source_addr().into(), ip.header().destination_addr().into()]
        }
        NetSlice::Arp(_) => return None,
    };
    let ports = match packet.transport? {
        TransportSlice::Udp(udp) => [udp.source_port(), udp.destination_port()],
        TransportSlice::Tcp(tcp) => [tcp.source_port(), tcp.destination_port()],
        _ => return None,
    };
    Some([0, 1].map(|side| SocketAddr::new(addresses[side], ports[side])))
}

fn mutate(frame: &[u8], rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut frame = frame.to_vec();
    for _ in 0..rng.u8(1..4) {
        let at = rng.usize(12..frame.len().min(110));
        match rng.u8(..8) {
            0 => frame.truncate(at.max(14)),
            // Protocols and extension headers that the programs know.
            1 | 2 => frame[at] = [0, 1, 4, 6, 17, 41, 44, 58, 60][rng.usize(..9)],
            3 => drop(frame.splice(at..at, [17, 0, 0, rng.u8(..), 0, 0, 0, 1])),
            _ => frame[at] ^= 1 << rng.u8(..8),
        }
    }
    frame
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
