//! What no pod, tenant or sender can get.

mod encryption;
mod receiver;
mod records;
mod tenants;
mod unknown_pods;

use std::net::UdpSocket;

use lab::objects::Object;
use lab::{Netns, Node, Wire};

pub fn scenarios() -> Vec<libtest_mimic::Trial> {
    let files = [
        encryption::scenarios,
        receiver::scenarios,
        records::scenarios,
        unknown_pods::scenarios,
        tenants::scenarios,
    ];
    files.into_iter().flat_map(|scenarios| scenarios()).chain(encryption::in_a_guest()).collect()
}

/// For scenarios about the tunnel's format in the clear, on a machine that has WireGuard.
pub const CLEAR: &str = "--tunnel-encryption=off";
/// Where a tunnel packet's VXLAN header starts, over IPv4.
pub const VXLAN: usize = 14 + 20 + 8;
const TUNNEL_PORT: u16 = 8479;

/// The VXLAN header and all after it, of the next request in the clear.
pub fn capture_request(wire: &Wire) -> Vec<u8> {
    let is_request = |frame: &[u8]| {
        frame.len() > VXLAN + 50
            && frame[36..38] == TUNNEL_PORT.to_be_bytes()
            && frame[VXLAN + 6] & 3 == 0
    };
    wire.capture(is_request).split_off(VXLAN)
}

fn replay(packet: &[u8], from: &Netns, to: &Node) {
    from.enter(|| UdpSocket::bind("0.0.0.0:0"))
        .unwrap()
        .send_to(packet, (to.address, TUNNEL_PORT))
        .unwrap();
}

pub fn secret() -> Object {
    Object::new("v1", "Secret", "serviceroute-system/serviceroute-tunnel")
}

pub fn record(node: &str) -> Object {
    Object::new(lab::pods::API_VERSION, "ServiceRouteNode", node)
}
