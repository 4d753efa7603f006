//! The real kube-proxy in nftables mode, on a node of its own. Its job is similar, not the same.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

use itertools::Itertools;
use lab::builtin::{self, service, slice};
use lab::dns::Resolver;
use lab::objects::{Object, attachment};
use lab::{Lab, Node, Process, Workload, assets, eventually, resolvers_vpc};
use serde_json::json;

use crate::report::{Report, Samples};
use crate::{BINARY, first_answer, site};

const SERVICES: u32 = 2_000;
pub const BACKEND: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(10, 70, 0, 2)), 53);

/// A client and a server that the node routes between.
pub struct Routed {
    pub client: Workload,
    pub server: Workload,
    pub node: Node,
}

impl Routed {
    pub fn new(lab: &Lab, name: &str) -> Self {
        let node = lab.node(name);
        let client = node.workload(&attachment("client", &resolvers_vpc(), name).consumer());
        let server = node.workload(&attachment("server", &resolvers_vpc(), name).resolver());
        node.netns.sysctl("ipv4/ip_forward", "1");
        node.netns.ip("route add 10.0.0.2 dev dns-client\nroute add 10.70.0.2 dev dns-server\nroute add default via 10.250.0.254");
        lab.api.apply(&builtin::node(name, &node.address.to_string(), "203.0.113.1"));
        Self { client, server, node }
    }
}

/// Told to leave alone the connection-tracking settings, some of which are the whole machine's.
pub fn start(lab: &Lab, node: &Node, flags: &[&str]) -> Process {
    let mut command = Command::new(assets::program("kube-proxy"));
    command.args(["--proxy-mode=nftables", "--oom-score-adj=0", "--conntrack-max-per-core=0"]);
    command.args(["--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0"]);
    command
        .args(["--hostname-override", &node.name, "--kubeconfig"])
        .arg(lab.control_plane.kubeconfig("admin"));
    node.netns.enter(|| Process::spawn(command.args(flags), lab.path("kube-proxy.log")))
}

pub fn service_address(number: u32) -> SocketAddr {
    (Ipv4Addr::from(0x0a60_1000 + number), 53).into()
}

/// Each has `BACKEND`, over UDP and TCP. Returns their slices.
pub fn add_services(lab: &Lab) -> Vec<Object> {
    let ports = json!([{"name": "udp", "port": 53, "protocol": "UDP"}, {"name": "tcp", "port": 53, "protocol": "TCP"}]);
    let services = (0..SERVICES).map(|number| {
        service(&format!("shop/s{number}"), &service_address(number).ip().to_string(), json!(null))
            .set("/spec/ports", &ports)
    });
    let services = site::apply_all(lab, services);
    site::apply_all(
        lab,
        services.iter().map(|it| slice(it.name(), it, &[BACKEND.ip()], true).set("/ports", &ports)),
    )
}

pub fn run(report: &mut Report) {
    let lab = Lab::start(BINARY);
    let (routed, slices) = (Routed::new(&lab, "proxied"), add_services(&lab));
    let _server = Resolver::start(&routed.server, "backend", BACKEND);
    let mut unused =
        (1..SERVICES).map(|number| (service_address(number), &slices[number as usize]));

    let settings = [
        ("its default sync period", &[][..], 30),
        ("a sync period of 0", &["--iptables-min-sync-period=0s"], 200),
    ];
    let results = settings.map(|(setting, flags, count)| {
        let timed = unused.by_ref().take(report.scaled(count)).collect_vec();
        site::apply_all(
            &lab,
            timed.iter().map(|(_, slice)| (*slice).clone().set("/endpoints", json!([]))),
        );
        let _proxy = start(&lab, &routed.node, flags);
        eventually(|| routed.client.try_ask(service_address(0)));
        eventually(|| {
            routed.client.try_ask(timed[0].0).err().ok_or("the rules are not written yet")
        });

        let watcher =
            first_answer::bare_watcher(&lab.api, "/apis/discovery.k8s.io/v1/endpointslices");
        let time = |(address, slice): (SocketAddr, &Object)| {
            let slice = slice.clone().label("write", first_answer::MARK);
            first_answer::time(&watcher, &routed.client, address, || drop(lab.api.apply(&slice))).1
        };
        let samples: Samples = timed.into_iter().map(time).collect();
        let result =
            format!("p50 {:.1} ms, p99 {:.1} ms", samples.median(), samples.percentile(99));
        report.note(&format!("kube-proxy's first answer at {setting}"), result);
        samples
    });
    if report.first_answer.is_none() {
        report.progress("  run the group `small` or `large` first to compare it with ours");
    }
    if let Some(ours) = report.first_answer.clone() {
        for percent in [50, 99] {
            let better = results[0].percentile(percent).min(results[1].percentile(percent));
            report.at_most(
                &format!("First answer against kube-proxy's better setting, p{percent}"),
                1.0,
                [ours.percentile(percent), better],
                "ms",
            );
        }
    }
}
