//! Confined pods, their catch-all routes, and the header that names them.

mod admission;
mod any_frame;
mod callers;
mod catch_all;
mod confinement;
mod flow_log;
mod handshakes;
mod starts;

use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};

use lab::objects::{self, Object};
use lab::{Agent, Cni, Family, Lab, Netns, Node, Outside, PATIENCE, Pod, pods, repository, run};
use serde_json::json;
use socket2::SockRef;

pub fn scenarios() -> Vec<libtest_mimic::Trial> {
    let files = [
        handshakes::scenarios,
        confinement::scenarios,
        any_frame::scenarios,
        callers::scenarios,
        catch_all::scenarios,
        starts::scenarios,
        admission::scenarios,
        flow_log::scenarios,
    ];
    files.into_iter().flat_map(|scenarios| scenarios()).collect()
}

const CONFINED: &str = "serviceroute.dev/confined";
const GATEWAY_PORT: u16 = 15001;

/// Two nodes under `examples/egress.yaml`, with the gateway and the resolver on the first.
struct Egress<'a> {
    lab: &'a Lab,
    agents: Vec<Agent>,
    /// The namespace, the route for DNS and the one for the gateway.
    objects: Vec<Object>,
    gateway: Pod,
    resolver: Pod,
    cni: Option<Cni>,
    outsides: [Outside; 2],
    nodes: [Node; 2],
}

impl<'a> Egress<'a> {
    fn start(lab: &'a Lab, flags: &[&str]) -> Self {
        let mut egress = Self::new(lab, None);
        egress.restart(flags);
        egress
    }

    /// Without agents yet.
    fn new(lab: &'a Lab, cni: Option<Cni>) -> Self {
        let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
        let outsides = nodes.each_ref().map(Node::with_outside);
        let objects = objects::read(&repository().join("examples/egress.yaml"));
        let objects = objects.iter().map(|object| lab.api.apply(object)).collect();
        let [gateway, resolver] = ["egress/gateway", "kube-system/resolver"]
            .map(|key| running_pod(lab, &nodes[0], cni, key));
        lab.serve("kube-system/kube-dns", &[(&resolver, "ready")]);
        let ports = json!([{"name": "captured", "protocol": "TCP", "port": GATEWAY_PORT}]);
        let service = lab.api.apply(&pods::service("egress/gateway").set("/spec/ports", &ports));
        let slices = pods::slices(&service, &[(gateway.object(), "ready")]);
        lab.api.apply_all(slices.map(|slice| slice.set("/ports", &ports)));
        let resolver = resolver.serving();
        Self { lab, agents: Vec::new(), objects, gateway, resolver, cni, outsides, nodes }
    }

    fn restart(&mut self, flags: &[&str]) {
        self.agents.clear();
        let start = |node| {
            flags.iter().fold(self.lab.pod_agent(node), |setup, flag| setup.flag(flag)).start()
        };
        self.agents = self.nodes.each_ref().map(start).into();
    }

    /// Returns once its node has applied all that concerns it.
    fn pod(&self, node: usize, key: &str) -> Pod {
        let pod = running_pod(self.lab, &self.nodes[node], self.cni, key);
        self.wait_for(&pod);
        pod
    }

    /// One on each node.
    fn sandboxes(&self) -> [Pod; 2] {
        [self.pod(0, "sandboxes/near"), self.pod(1, "sandboxes/far")]
    }

    fn wait_for(&self, pod: &Pod) {
        let (namespace, name) = (pod.object().namespace(), pod.object().name());
        let node = pod.object()["spec"]["nodeName"].as_str().unwrap();
        let agent = &self.agents[usize::from(node == self.nodes[1].name)];
        let mut wait = self.lab.serviceroute();
        wait.args(["wait", &format!("pod/{name}"), "-n", namespace]);
        run(wait.args(["--admin-addr", &agent.admin.address]).env("NODE_NAME", node));
    }

    /// The gateway's socket, for both families.
    fn listen(&self) -> TcpListener {
        let listener = self.gateway.listen(([0; 16], GATEWAY_PORT).into());
        SockRef::from(&listener).set_read_timeout(Some(PATIENCE)).unwrap();
        listener
    }

    /// On both nodes together.
    fn packets(&self, outcome: &str) -> f64 {
        self.agents.iter().map(|agent| crate::probes::packets(agent, outcome)).sum()
    }
}

impl Drop for Egress<'_> {
    /// A lab's reset leaves `kube-system` alone.
    fn drop(&mut self) {
        if std::thread::panicking() {
            let metrics = self.agents.iter().filter_map(|it| it.public.try_get("/metrics"));
            let metrics: String = metrics.map(|(_, text)| text).collect();
            let is_a_count =
                |it: &&str| it.starts_with("serviceroute_packets") && !it.ends_with(" 0");
            metrics.lines().filter(is_a_count).for_each(|line| eprintln!("{line}"));
            return;
        }
        let service = pods::service("kube-system/kube-dns");
        let slices = pods::slices(&service, &[]);
        let objects = slices.iter().chain([&service, self.resolver.object()]);
        objects.for_each(|object| self.lab.api.delete(object));
    }
}

fn running_pod(lab: &Lab, node: &Node, cni: Option<Cni>, key: &str) -> Pod {
    let pod =
        lab.starting_pod_on(node, cni, key, |pod| pod.set("/spec/serviceAccountName", "runner"));
    lab.api.set_status(pod.object());
    pod
}

/// A host that exists nowhere.
fn far_away(family: Family, port: u16) -> SocketAddr {
    let address = if family == Family::V4 { "203.0.113.7" } else { "2001:db8::7" };
    SocketAddr::new(address.parse().unwrap(), port)
}

fn each_family(pods: &[Pod]) -> impl Iterator<Item = (&Pod, Family)> {
    pods.iter().flat_map(|pod| Family::BOTH.map(|family| (pod, family)))
}

/// What the PROXY protocol's specification makes of this connection.
fn header_for(pod: &Pod, [from, to]: [SocketAddr; 2]) -> Vec<u8> {
    let octets = |end: SocketAddr| match end {
        SocketAddr::V4(end) => end.ip().octets().to_vec(),
        SocketAddr::V6(end) => end.ip().octets().to_vec(),
    };
    let mut body = [octets(from), octets(to)].concat();
    body.extend([from.port(), to.port()].into_iter().flat_map(u16::to_be_bytes));
    let pod = pod.object();
    for (kind, text) in
        (0xe0..).zip([pod.namespace(), pod.name(), &pod.uid(), "sandbox-egress", "runner"])
    {
        body.extend([&[kind, 0, text.len() as u8], text.as_bytes()].concat());
    }
    let family = if from.is_ipv4() { 0x11 } else { 0x21 };
    [b"\r\n\r\n\0\r\nQUIT\n\x21", &[family][..], &(body.len() as u16).to_be_bytes(), &body].concat()
}

/// Opens a connection to the gateway, and checks its header, which one read must give whole.
#[track_caller]
fn connect_named(
    pod: &Pod,
    dialled: SocketAddr,
    listener: &TcpListener,
) -> crate::services::Connection {
    let client = pod.connect(dialled, PATIENCE / 4).unwrap();
    let server = listener.accept().unwrap().0;
    assert_eq!(read_once(&server), header_for(pod, [client.local_addr().unwrap(), dialled]));
    let connection = crate::services::Connection { client, server };
    connection.assert_open();
    connection
}

#[track_caller]
fn read_once(mut stream: &TcpStream) -> Vec<u8> {
    let mut buffer = vec![0; 2048];
    stream.set_read_timeout(Some(PATIENCE / 4)).unwrap();
    let length = stream.read(&mut buffer).unwrap();
    buffer[..length].into()
}

/// Counts the frames that get past the agent's program on one of a node's links, but for those by
/// which a pod finds its neighbours. Netfilter's first hook comes straight after the program.
struct Escapes {
    node: Netns,
    table: String,
}

impl Escapes {
    fn on(node: &Node, interface: &str) -> Self {
        let table = format!("netdev past_{interface}");
        node.netns.run(&format!(
            "nft add table {table} ; add chain {table} in {{ type filter hook ingress device {interface} priority 0 ; }} ;
            add rule {table} in meta protocol arp accept ;
            add rule {table} in icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert }} accept ;
            add rule {table} in counter"
        ));
        Self { node: node.netns.clone(), table }
    }

    fn count(&self) -> u64 {
        let rules = self.node.run(&format!("nft list table {}", self.table));
        rules.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
    }
}
