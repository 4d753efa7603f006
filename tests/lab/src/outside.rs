//! Where a node's default route ends, so that a packet which leaks is seen and goes no further.

use std::net::{IpAddr, UdpSocket};

use crate::{Netns, Node, Wire};

pub struct Outside {
    wire: Wire,
    node: Netns,
    _netns: Netns,
}

impl Node {
    pub fn forward(&self) {
        self.netns.sysctl("ipv4/ip_forward", "1");
        self.netns.sysctl("ipv6/conf/all/forwarding", "1");
    }

    /// Makes it forward, and gives it a default route.
    pub fn with_outside(&self) -> Outside {
        let netns = Netns::create();
        self.forward();
        self.netns.ip(&format!("link add outside up type veth peer eth0 netns {}", netns.path()));
        netns.ip("link set eth0 up");
        self.netns.ip("address add fd98::1/64 dev outside nodad
            address add 10.98.0.1/24 dev outside
            neighbour add fd98::2 lladdr 02:00:00:00:00:98 dev outside
            neighbour add 10.98.0.2 lladdr 02:00:00:00:00:98 dev outside
            route add default via fd98::2
            route add default via 10.98.0.2");
        crate::until(|| self.netns.run("ip link show dev outside"), |link| !link.contains("DOWN"));
        Outside { wire: Wire::open(&netns, "eth0"), node: self.netns.clone(), _netns: netns }
    }
}

impl Outside {
    /// How many packets for this address have left the node since the last call.
    pub fn leaks_to(&self, address: IpAddr) -> usize {
        const MARKER: &[u8] = b"nothing was sent after this";
        let socket = self.node.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        socket.send_to(MARKER, "192.0.2.9:9").unwrap();
        let has_leaked = |frame: &[u8]| match address {
            IpAddr::V4(address) => frame[12..14] == [8, 0] && frame[30..34] == address.octets(),
            IpAddr::V6(address) => {
                frame[12..14] == [0x86, 0xdd] && frame[38..54] == address.octets()
            }
        };
        let frames = std::iter::repeat_with(|| {
            self.wire.capture(|frame| frame.ends_with(MARKER) || has_leaked(frame))
        });
        frames.take_while(|frame| !frame.ends_with(MARKER)).count()
    }
}
