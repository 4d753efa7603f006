//! Wires a pod as each of the common CNIs does.

use std::net::IpAddr;

use crate::{Netns, Node};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cni {
    Calico,
    /// Its programs answer ARP, for which permanent neighbours stand in.
    Cilium,
    Aws,
    Azure,
    Flannel,
}

const RANDOM_MAC: &str = "02:7c:1f:93:5a:e4";

impl Cni {
    pub const ALL: [Self; 5] = [Self::Calico, Self::Cilium, Self::Aws, Self::Azure, Self::Flannel];

    /// `link` is to be the node's end of the pod's `eth0`.
    pub(crate) fn wire(self, node: &Node, pod: &Netns, link: &str, [v4, v6]: [IpAddr; 2]) {
        let (host, path, id) = (&node.netns, pod.path(), node.id);
        let (mac, mtu) = match self {
            Self::Calico => ("ee:ee:ee:ee:ee:ee", 1500),
            Self::Azure => ("aa:aa:aa:aa:aa:aa", 1500),
            Self::Cilium => (RANDOM_MAC, 1500),
            Self::Aws => (RANDOM_MAC, 9001),
            Self::Flannel => (RANDOM_MAC, 1450),
        };
        if self == Self::Aws {
            // It comes first here, so that an agent which takes any veth takes this one.
            host.ip(&format!("link add v4{link} up type veth peer v4if0 netns {path}"));
            pod.ip("link set v4if0 up\naddress add 169.254.172.2/22 dev v4if0");
        }
        host.ip(&format!(
            "link add {link} address {mac} mtu {mtu} up type veth peer eth0 mtu {mtu} netns {path}"
        ));
        let lengths = if self == Self::Flannel { [16, 64] } else { [32, 128] };
        pod.ip(&format!(
            "link set lo up
            link set eth0 up
            address add {v4}/{} dev eth0
            address add {v6}/{} dev eth0 nodad",
            lengths[0], lengths[1]
        ));

        let router = format!("10.{}.255.1", 100 + id);
        let by = |gateway: &str, options: &str| {
            pod.ip(&format!(
                "route replace {gateway} dev eth0 scope link
                route add default via {gateway} {options}
                route add default via fe80::1 dev eth0 {options}"
            ));
        };
        let know = |gateway: &str| {
            pod.ip(&format!(
                "neighbour add {gateway} lladdr {mac} dev eth0
                neighbour add fe80::1 lladdr {mac} dev eth0"
            ));
        };
        let routes = format!("route add {v4} dev {link}\nroute add {v6} dev {link}");
        match self {
            Self::Calico | Self::Azure => {
                host.ip(&format!("{routes}\naddress add fe80::1/64 dev {link} nodad"));
                host.sysctl(&format!("ipv4/conf/{link}/proxy_arp"), "1");
                host.sysctl(&format!("ipv4/neigh/{link}/proxy_delay"), "0");
                by("169.254.1.1", "");
            }
            Self::Cilium => {
                know(&router);
                by(&router, "mtu 1450");
            }
            Self::Aws => {
                host.ip(&format!(
                    "{routes}
                    rule add to {v4} lookup main priority 512
                    rule add from {v4} lookup 2 priority 1536"
                ));
                host.run(&format!("tc qdisc add dev {link} clsact"));
                know("169.254.1.1");
                by("169.254.1.1", "");
            }
            Self::Flannel => {
                if !host.run("ip link").contains(" cni0: ") {
                    host.ip(&format!(
                        "link add cni0 address 02:00:00:00:0c:01 up type bridge mcast_snooping 0
                        address add {router}/16 dev cni0
                        address add fd44:{id}::1/64 dev cni0 nodad
                        address add fe80::1/64 dev cni0 nodad"
                    ));
                }
                host.ip(&format!(
                    "link set {link} master cni0\nlink set {link} type bridge_slave hairpin on"
                ));
                by(&router, "");
            }
        }
    }
}
