//! No sequence of raw segments puts a consumer's bytes where a real socket expects the header.

use std::cell::{Cell, RefCell};
use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use etherparse::{SlicedPacket, TcpHeader, TransportSlice};
use fastrand::Rng;
use lab::model::for_seeds;
use lab::{Family, Lab, Pod, Wire};
use socket2::SockRef;

use super::{Egress, far_away, header_for};
use crate::frames::{Segment, tcp_frame};
use crate::harness::scenarios;

scenarios! {
    [Root] => no_sequence_of_segments_forges_a_header, no_header_is_forged_at_a_gateway_with_its_own_stack;
}

const FORGERY: [u8; 400] = [b'X'; 400];
const QUOTA: u16 = 8;
/// The options of a SYN that decide what its cookie looks like.
const WINDOW_SCALE: &[u8] = &[3, 3, 7];
const TIMESTAMPS: &[u8] = &[8, 10, 0, 0, 0, 1, 0, 0, 0, 0];
const PADDING: &[u8] = &[1];

/// A consumer that writes its own segments, and remembers every number that it has seen.
struct Attacker<'a> {
    rng: Rng,
    wire: &'a Wire,
    ends: [SocketAddr; 2],
    header_length: u32,
    /// The first bytes of each handshake, its own and the server's.
    own_firsts: Vec<u32>,
    their_firsts: Vec<u32>,
}

impl Attacker<'_> {
    fn step(&mut self) {
        let mut tcp = TcpHeader::new(self.ends[0].port(), self.ends[1].port(), 0, 65_535);
        let (length, small) = (self.header_length, self.rng.u32(..8));
        let back = self.pick(&[
            0,
            0,
            0,
            0,
            length,
            length,
            length + 1,
            length - 1,
            1,
            small,
            2 * length,
            length.wrapping_neg(),
        ]);
        tcp.sequence_number = self.recall(|it| &it.own_firsts).wrapping_sub(back);
        tcp.acknowledgment_number = self.recall(|it| &it.their_firsts).wrapping_add(self.pick(&[
            0,
            0,
            0,
            0,
            0,
            1,
            u32::MAX,
            1 << 30,
        ]));
        let mut payload = &FORGERY[..self.pick(&[0, 1, length, 400]) as usize];
        match self.rng.u8(..16) {
            0..4 => {
                (tcp.syn, tcp.ack) = (true, self.rng.u8(..8) == 0);
                tcp.sequence_number = if self.rng.bool() {
                    self.rng.u32(..)
                } else {
                    tcp.sequence_number.wrapping_sub(1)
                };
                self.own_firsts.push(tcp.sequence_number.wrapping_add(1));
                tcp.set_options_raw(&self.options()).unwrap();
            }
            4 | 5 => (tcp.rst, tcp.ack, payload) = (true, self.rng.bool(), &[]),
            6 => return self.evict_own_flow(),
            kind => {
                (tcp.ack, tcp.fin, tcp.urg, tcp.urgent_pointer) =
                    (kind != 7, kind == 8, kind == 9, small as u16)
            }
        }
        let frame = tcp_frame(self.ends, tcp, payload);
        match self.rng.u8(..12) {
            0 if self.ends[0].is_ipv4() && payload.len() > 8 => {
                fragments(&frame).iter().for_each(|it| self.wire.send(it))
            }
            _ => self.wire.send(&frame),
        }
        for frame in self.wire.drain() {
            if let Ok(SlicedPacket { transport: Some(TransportSlice::Tcp(tcp)), .. }) =
                SlicedPacket::from_ethernet(&frame)
                && tcp.syn()
                && tcp.destination_port() == self.ends[0].port()
            {
                self.their_firsts.push(tcp.sequence_number().wrapping_add(1));
            }
        }
    }

    /// Most of them, in any order and at any offset, and now and then one twice.
    fn options(&mut self) -> Vec<u8> {
        let mut options = vec![WINDOW_SCALE, TIMESTAMPS, PADDING];
        options.extend(self.rng.choice(options.clone()));
        options.retain(|_| self.rng.u8(..4) != 0);
        self.rng.shuffle(&mut options);
        options.concat()
    }

    fn pick(&mut self, choices: &[u32]) -> u32 {
        choices[self.rng.usize(..choices.len())]
    }

    /// Mostly the latest.
    fn recall(&mut self, numbers: fn(&Self) -> &Vec<u32>) -> u32 {
        let count = numbers(self).len();
        let place = if self.rng.u8(..4) == 0 { self.rng.usize(..count) } else { count - 1 };
        numbers(self)[place]
    }

    fn evict_own_flow(&self) {
        for port in 0..4 * QUOTA {
            let [from, to] = [(self.ends[0].ip(), 100 + port), (self.ends[1].ip(), 53)];
            self.wire.send(&Segment::Udp.frame([from.into(), to.into()], b""));
        }
    }
}

/// An IPv4 segment, cut just after its TCP header.
fn fragments(frame: &[u8]) -> [Vec<u8>; 2] {
    let (ip, rest) = etherparse::Ipv4Header::from_slice(&frame[14..]).unwrap();
    [(0, &rest[..24]), (3, &rest[24..])].map(|(offset, piece)| {
        let mut ip = ip.clone();
        (ip.dont_fragment, ip.more_fragments, ip.fragment_offset) =
            (false, offset == 0, offset.try_into().unwrap());
        ip.set_payload_len(piece.len()).unwrap();
        ip.header_checksum = ip.calc_header_checksum();
        [&frame[..14], &ip.to_bytes()[..], piece].concat()
    })
}

fn no_sequence_of_segments_forges_a_header(lab: &Lab) {
    attack(Egress::new(lab, None), 3_000, Duration::ZERO);
}

fn no_header_is_forged_at_a_gateway_with_its_own_stack(lab: &Lab) {
    let mut egress = Egress::new(lab, None);
    let addresses = egress.gateway.addresses();
    egress.gateway.workload.move_to_own_stack(addresses, false);
    // That stack answers from another thread.
    attack(egress, 1_500, Duration::from_micros(200));
}

fn attack(mut egress: Egress<'_>, seeds: u64, pause: Duration) {
    egress.restart(&[&format!("--max-flows-per-consumer={QUOTA}")]);
    let (sandboxes, listener) = (egress.sandboxes(), egress.listen());
    listener.set_nonblocking(true).unwrap();
    SockRef::from(&listener).listen(4096).unwrap();
    // Their own kernels would reset these connections.
    sandboxes.iter().for_each(|pod| pod.netns.ip("address flush dev eth0"));
    let wires = sandboxes.each_ref().map(|pod| Wire::open(&pod.netns, "eth0"));
    let (named, with_data, headers) = (Cell::new(0), Cell::new(0), RefCell::new(Vec::new()));

    for_seeds(seeds, |seed| {
        let mut rng = Rng::with_seed(seed);
        let (place, family) = (rng.usize(..2), Family::BOTH[rng.usize(..2)]);
        let pod: &Pod = &sandboxes[place];
        let ends =
            [(pod.address(family), 1024 + (seed % 60_000) as u16).into(), far_away(family, 443)];
        let header = header_for(pod, ends);
        let mut headers = headers.borrow_mut();
        headers.push(header.clone());
        let (own_firsts, their_firsts) = (vec![rng.u32(..)], vec![rng.u32(..)]);
        let mut attacker = Attacker {
            rng,
            wire: &wires[place],
            ends,
            header_length: header.len() as u32,
            own_firsts,
            their_firsts,
        };

        let mut accepted = Vec::new();
        for step in 0..30 {
            if step % 10 == 0 {
                // With 2, every handshake goes by a SYN cookie, as under a flood. Any later segment may
                // then open a connection.
                let mode = attacker.rng.choice(["1", "2"]).unwrap();
                egress.gateway.netns.sysctl("ipv4/tcp_syncookies", mode);
            }
            attacker.step();
            std::thread::sleep(pause);
            accepted.extend(
                listener.incoming().map_while(Result::ok).map(|stream| (stream, Vec::new())),
            );
            // The server reads at once, and sometimes hangs up, which leaves only the cookie.
            for (stream, received) in &mut accepted {
                stream.set_nonblocking(true).unwrap();
                SockRef::from(&*stream).set_linger(Some(Duration::ZERO)).unwrap();
                let before = received.len();
                let _ = stream.read_to_end(received);
                // On a busy machine, a segment of an earlier seed may come late.
                let is_named = headers.iter().rev().any(|header| received.starts_with(header));
                assert!(received.is_empty() || is_named, "{:?}", String::from_utf8_lossy(received));
                named.set(named.get() + usize::from(before == 0 && received.starts_with(&header)));
                with_data
                    .set(with_data.get() + usize::from(received.len() > header.len().max(before)));
            }
            accepted.retain(|_| attacker.rng.u8(..6) != 0);
        }
    });
    let attacks = headers.borrow().len();
    assert!(
        named.get() >= attacks / 20 && with_data.get() >= attacks / 30,
        "only {named:?} connections opened, and {with_data:?} had data"
    );
}
