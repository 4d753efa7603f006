//! The real kube-proxy, and the one event that costs both it and us: a Service gets a new backend.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

pub use lab::kube_proxy::{node, start};
use lab::objects::Object;
use lab::pods::{route, service, slices};
use lab::{Family::V4, Lab, Pod, eventually};

use crate::report::{Report, Samples};
use crate::{BINARY, first_answer, site};

pub const SERVICES: u32 = 2_000;
pub const MODES: [&str; 2] = ["nftables", "iptables"];

pub fn service_address(number: u32) -> SocketAddr {
    (Ipv4Addr::from(0x0a60_1000 + number), 53).into()
}

pub fn nth_service(number: u32) -> Object {
    service(&format!("dns/s{number}")).set("/spec/clusterIP", service_address(number).ip())
}

/// Its IPv4 slice.
pub fn nth_slice(number: u32, backend: &Pod) -> Object {
    let [slice, _] = slices(&nth_service(number), &[(backend.object(), "ready")]);
    slice
}

pub fn add_services(lab: &Lab, backend: &Pod) {
    site::apply_all(lab, (0..SERVICES).flat_map(|it| [nth_service(it), nth_slice(it, backend)]));
}

pub fn run(report: &mut Report) {
    let lab = Lab::start(BINARY);
    let nodes = ["routes", MODES[0], MODES[1]].map(|name| node(&lab, name));
    let pods = nodes.each_ref().map(|node| {
        ["client", "one", "other"]
            .map(|name| lab.pod(node, &format!("dns/{name}-{}", node.name)).serving())
    });
    add_services(&lab, &pods[0][1]);
    // Every Service has a route, as every Service has kube-proxy's rules.
    let nth_route = |number| {
        let route = route(&format!("s{number}"), &format!("dns/s{number}"));
        let tenant = if number == 0 { "dns".into() } else { format!("tenant-{number}") };
        route.set("/spec/from/namespaceSelector/matchLabels/kubernetes.io~1metadata.name", tenant)
    };
    site::apply_all(&lab, (0..SERVICES).map(nth_route));
    let watcher = first_answer::bare_watcher(&lab.api, "/apis/discovery.k8s.io/v1/endpointslices");

    let swaps = |[client, backends @ ..]: &[Pod; 3], server, count| -> Samples {
        lab.api.apply(&nth_slice(0, &backends[1]));
        eventually(|| {
            client
                .try_ask(server)
                .ok()
                .filter(|it| it.producer == backends[1].object().name())
                .ok_or(())
        });
        sleep(Duration::from_secs(3));
        let swap = |backend: &Pod| {
            let slice = nth_slice(0, backend).label("write", first_answer::MARK);
            first_answer::pause();
            let question = (&client.workload, server, backend.object().name());
            let (_, took) = first_answer::time(&watcher, question, || drop(lab.api.apply(&slice)));
            // The next write should find the peer idle.
            sleep(Duration::from_secs_f64(took / 2e3));
            took
        };
        backends.iter().cycle().take(count).map(swap).collect()
    };
    let count = report.scaled(100);
    let ours = {
        let agent = lab.pod_agent(&nodes[0]).as_shipped().start();
        site::let_writes_settle(&agent, "condition");
        swaps(&pods[0], V4.frontend(), count)
    };
    let theirs = [1, 2].map(|at| {
        let _proxy = start(&lab, &nodes[at], &nodes[at].name, &["--iptables-min-sync-period=0s"]);
        swaps(&pods[at], service_address(0), count)
    });

    for ((mode, program), samples) in MODES.into_iter().zip(["nft", "iptables"]).zip(&theirs) {
        let version = lab::run(Command::new(program).arg("--version"));
        let version = version.split(' ').nth(1).unwrap();
        let result =
            format!("p50 {:.1} ms, p99 {:.1} ms", samples.median(), samples.percentile(99));
        report.note(
            &format!("A new backend's first answer under kube-proxy, {mode} {version}"),
            result,
        );
    }
    for percent in [50, 99] {
        let better = theirs[0].percentile(percent).min(theirs[1].percentile(percent));
        let measure = format!(
            "A new backend's first answer, kube-proxy's faster mode against ours, p{percent}"
        );
        report.at_least(&measure, 10.0, [better, ours.percentile(percent)], "ms");
    }
    let [nftables, iptables] = theirs;
    report.curves = vec![
        ("serviceroute", ours),
        ("kube-proxy, nftables", nftables),
        ("kube-proxy, iptables", iptables),
    ];
}
