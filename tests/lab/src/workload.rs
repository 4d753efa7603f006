//! A workload: a network namespace behind one of a node's interfaces.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use serde_json::json;
use socket2::SockRef;

use crate::objects::{Attachment, Object};
use crate::{Background, Cni, Netns, Node, Wire, tap, until};

const GATEWAY_MAC: &str = "ee:ee:ee:ee:ee:ee";

pub struct Workload {
    pub netns: Netns,
    /// The node's end of its link.
    pub interface: String,
    node: Netns,
    /// How many ports `new_udp` has tried.
    sockets: AtomicU32,
    _cable: Option<Background>,
}

impl Workload {
    pub(crate) fn on_veth(node: &Netns, attachment: &Attachment) -> Self {
        let (netns, interface) = (Netns::create(), attachment.host_interface());
        node.ip(&format!(
            "link add {interface} address {GATEWAY_MAC} up type veth peer eth0 netns {}",
            netns.path()
        ));
        Self::configure(node, netns, attachment, None)
    }

    pub(crate) fn on_tap(node: &Netns, attachment: &Attachment) -> Self {
        let (netns, interface) = (Netns::create(), attachment.host_interface());
        let cable =
            tap::join([node.enter(|| tap::open(interface)), netns.enter(|| tap::open("eth0"))]);
        node.ip(&format!("link set {interface} address {GATEWAY_MAC} up"));
        Self::configure(node, netns, attachment, Some(cable))
    }

    pub(crate) fn wired(node: &Node, cni: Cni, interface: &str, addresses: [IpAddr; 2]) -> Self {
        let netns = Netns::create();
        cni.wire(node, &netns, interface, addresses);
        let node = node.netns.clone();
        until(|| node.run(&format!("ip link show dev {interface}")), |link| !link.contains("DOWN"));
        wait_for_address(&netns, &addresses[1].to_string());
        Self { netns, interface: interface.into(), node, sockets: 0.into(), _cable: None }
    }

    /// Moves its sockets to a network stack of its own, which speaks through a packet socket on `eth0`, with
    /// that link's MAC, batches and partial checksums. gVisor does so and takes the addresses off the
    /// link, while Kata leaves them.
    pub fn move_to_own_stack(&mut self, addresses: [IpAddr; 2], leaves_addresses: bool) {
        let link = self.netns.run("ip -brief link show dev eth0");
        let (mac, stack) = (link.split_whitespace().nth(2).unwrap(), Netns::create());
        if leaves_addresses {
            // Packet sockets come first, so only the kernel's own stack is shut out.
            self.netns.run("nft add table netdev vm ; add chain netdev vm in { type filter hook ingress device eth0 priority 0 ; policy drop ; }");
        } else {
            self.netns.ip("address flush dev eth0");
        }
        let ends =
            [Wire::with_offloads(&self.netns, "eth0"), stack.enter(|| tap::with_offloads("eth0"))];
        stack.ip(&format!("link set eth0 address {mac}"));
        let attachment = Object(json!({"status": {"hostInterface": self.interface}}));
        let addresses = addresses.map(|address| address.to_string());
        let attachment = attachment.with_addresses(&[&addresses[0], &addresses[1]]);
        *self = Self::configure(&self.node, stack, &attachment, Some(tap::join(ends)));
    }

    /// The workload knows its gateway's MAC, and the node is told nothing about the workload.
    fn configure(
        node: &Netns,
        netns: Netns,
        attachment: &Attachment,
        cable: Option<Background>,
    ) -> Self {
        let addresses: String =
            attachment.addresses().map(|cidr| add_address(cidr, "eth0")).collect();
        netns.ip(&format!(
            "link set lo up
            link set eth0 up
            {addresses}
            neighbour add fe80::1 lladdr {GATEWAY_MAC} dev eth0
            neighbour add 169.254.1.1 lladdr {GATEWAY_MAC} dev eth0
            route add default via fe80::1 dev eth0
            route add default via 169.254.1.1 dev eth0 onlink"
        ));
        let interface = attachment.host_interface().to_owned();
        // The kernel finishes both in the background, and drops packets until then.
        until(|| node.run(&format!("ip link show dev {interface}")), |link| !link.contains("DOWN"));
        attachment.addresses().for_each(|cidr| wait_for_address(&netns, cidr));
        Self { netns, interface, node: node.clone(), sockets: 0.into(), _cable: cable }
    }

    /// Makes it a producer for a service address, with a link that has finished coming up.
    pub fn accept(&self, service: IpAddr) {
        self.netns.ip(&add_address(&service.to_string(), "lo"));
        self.become_neighbour();
        wait_for_address(&self.netns, &service.to_string());
    }

    /// Gives the node addresses on its link, from which to look for it.
    pub fn become_neighbour(&self) {
        self.node.ip(&as_gateway(&self.interface));
    }

    /// Makes its interface a port of a bridge that acts as its gateway, as the `bridge` plugin would.
    pub fn join_bridge(&self, bridge: &str) {
        if !self.node.run("ip link").contains(&format!(" {bridge}: ")) {
            self.node.ip(&format!(
                "link add {bridge} address {GATEWAY_MAC} up type bridge mcast_snooping 0"
            ));
            self.node.ip(&as_gateway(bridge));
        }
        self.node.ip(&format!("link set {} master {bridge}", self.interface));
    }

    pub fn disable_offloads(&self) {
        self.netns.disable_offloads("eth0");
        self.node.disable_offloads(&self.interface);
    }

    /// A socket that is connected, so that only packets from `server` reach it. Port 0 picks one.
    pub fn udp(&self, port: u16, server: SocketAddr) -> UdpSocket {
        let any = if server.is_ipv4() { "0.0.0.0" } else { "::" };
        let socket = self.once_free(|| UdpSocket::bind((any, port)));
        socket.connect(server).unwrap();
        socket
    }

    /// The same from a port that no socket has had of late, so that no node takes it for an earlier one.
    pub fn new_udp(&self, server: SocketAddr) -> UdpSocket {
        let any = if server.is_ipv4() { "0.0.0.0" } else { "::" };
        let ports = std::iter::repeat_with(|| {
            32_768 + (self.sockets.fetch_add(1, Ordering::Relaxed) % 28_000) as u16
        });
        let socket = self
            .netns
            .enter(|| ports.take(100).find_map(|port| UdpSocket::bind((any, port)).ok()))
            .unwrap();
        socket.connect(server).unwrap();
        socket
    }

    pub fn bind(&self, address: SocketAddr) -> UdpSocket {
        let socket = self.once_free(|| UdpSocket::bind(address));
        socket.set_read_timeout(Some(crate::PATIENCE)).unwrap();
        socket
    }

    pub fn listen(&self, address: SocketAddr) -> TcpListener {
        self.once_free(|| TcpListener::bind(address))
    }

    /// A dropped socket may keep its port for a moment: see [`crate::close`].
    fn once_free<S>(&self, bind: impl Fn() -> io::Result<S>) -> S {
        crate::eventually(|| match self.netns.enter(&bind) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(error),
            bound => Ok(bound.unwrap()),
        })
    }

    /// A health check on this port passes for as long as the result lives.
    pub fn pass_check(&self, port: u16) -> Background {
        let listener = self.listen(SocketAddr::from(([0; 16], port)));
        SockRef::from(&listener).set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        Background::spawn(move |is_running| {
            while is_running() {
                drop(listener.accept());
            }
        })
    }

    pub fn connect(&self, server: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
        let stream = self.netns.enter(|| TcpStream::connect_timeout(&server, patience))?;
        stream.set_read_timeout(Some(patience))?;
        stream.set_write_timeout(Some(patience))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    /// Deletes its interface before returning, which dropping it does not.
    pub fn unplug(&self) {
        self.node.ip(&format!("link delete {}", self.interface));
    }
}

/// Only an IPv6 address becomes local later than it is added.
fn wait_for_address(netns: &Netns, cidr: &str) {
    if let Some(address) = cidr.split('/').next().filter(|address| address.contains(':')) {
        until(
            || netns.run(&format!("ip -6 route show table local {address}")),
            |it| !it.is_empty(),
        );
    }
}

fn as_gateway(interface: &str) -> String {
    add_address("fe80::1/64", interface) + &add_address("169.254.1.1", interface)
}

fn add_address(address: &str, interface: &str) -> String {
    let at_once = if address.contains(':') { "nodad" } else { "" };
    format!("address replace {address} dev {interface} {at_once}\n")
}
