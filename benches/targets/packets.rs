//! Throughput and round trips between two workloads of one node, over IPv4.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use itertools::Itertools;
use lab::objects::{attachment, endpoint, policy};
use lab::{Family::V4, Lab, PATIENCE, Workload, eventually};

use crate::kube_proxy::{self, BACKEND, Routed};
use crate::report::{Report, Samples};
use crate::{BINARY, site};

const ROUND: Duration = Duration::from_millis(700);

/// A client, what it dials, a server and where that listens.
type Path<'a> = (&'a Workload, SocketAddr, &'a Workload, SocketAddr);

pub fn run(report: &mut Report) {
    let lab = Lab::start(BINARY);
    let [plain, proxied] = ["plain", "proxied"].map(|name| Routed::new(&lab, name));
    kube_proxy::add_services(&lab);
    {
        // The rules outlive it.
        let (_proxy, _server) = (
            kube_proxy::start(&lab, &proxied.node, &[]),
            lab::dns::Resolver::start(&proxied.server, "", BACKEND),
        );
        eventually(|| proxied.client.try_ask(kube_proxy::service_address(0)));
    }

    let blue = lab.tenant("blue", 1, V4);
    let sizes = [("few", 4, 2), ("many", 250, 200)].map(|(name, policies, consumers)| {
        let node = lab.node(name);
        let mut server = lab.resolver(&node, name, &[&blue]);
        server.servers.clear();
        let client = lab.consumer(&node, name, &blue);
        site::add_interfaces(&node, (0..consumers).map(|number| format!("blue-{name}{number}")));
        site::apply_all(
            &lab,
            (0..consumers).map(|number| {
                attachment(&format!("{name}{number}"), &blue.vpc, name).label("crowd", name)
            }),
        );
        site::apply_all(
            &lab,
            (0..policies).flat_map(|number| {
                let endpoint = endpoint(
                    &format!("blue/{name}{number}"),
                    (Ipv4Addr::from(0x0a65_0000 + number), 53).into(),
                );
                [policy(endpoint.name(), &endpoint).selecting("crowd", name), endpoint]
            }),
        );
        let routes = lab
            .agent(&node)
            .as_shipped()
            .start()
            .metric(r#"serviceroute_routes{installed="true"}"#);
        assert_eq!(routes, f64::from(policies * consumers + 2));
        (client, server, node)
    });
    lab.control_plane.kill();

    let [few, many] = sizes.each_ref().map(|(client, server, _)| {
        (&client.workload, blue.frontend, &server.workload, blue.service)
    });
    let paths: [Path<'_>; 4] = [
        few,
        many,
        (&plain.client, BACKEND, &plain.server, BACKEND),
        (&proxied.client, kube_proxy::service_address(0), &proxied.server, BACKEND),
    ];
    let measures = [
        ("Local TCP throughput", throughput as fn(Path<'_>) -> f64, "Gbit/s"),
        ("Local UDP round trips", round_trips, "thousand/s"),
    ];
    for (name, measure, unit) in measures {
        // In turns, so that the machine's moods hit every path alike.
        let rounds = (0..report.scaled(11)).map(|_| paths.map(measure)).collect_vec();
        let [few, many, plain, proxied] = [0, 1, 2, 3]
            .map(|path| rounds.iter().map(|round| round[path]).collect::<Samples>().median());
        report.at_least(&format!("{name} against kernel forwarding"), 0.9, [few, plain], unit);
        report.at_least(&format!("{name}, 50,002 routes against 10"), 0.9, [many, few], unit);
        report.note(&format!("{name} through kube-proxy's rules"), format!("{proxied:.2} {unit}"));
    }
}

fn throughput((client, dialled, server, listening): Path<'_>) -> f64 {
    let listener = server.listen(listening);
    let mut stream = client.connect(dialled, PATIENCE).unwrap();
    let sink = thread::spawn(move || {
        let (mut stream, mut buffer) = (listener.accept().unwrap().0, vec![0; 1 << 18]);
        std::iter::repeat_with(|| stream.read(&mut buffer).unwrap())
            .take_while(|&length| length > 0)
            .sum::<usize>()
    });
    let (started, block) = (Instant::now(), vec![0; 1 << 18]);
    while started.elapsed() < ROUND {
        stream.write_all(&block).unwrap();
    }
    drop(stream);
    sink.join().unwrap() as f64 * 8e-9 / started.elapsed().as_secs_f64()
}

/// One thread plays both ends, so that the figure is the packets' path and not the scheduler's.
fn round_trips((client, dialled, server, listening): Path<'_>) -> f64 {
    let (client, server, mut buffer) = (client.udp(0, dialled), server.bind(listening), [0; 64]);
    let (started, mut count) = (Instant::now(), 0.0);
    while started.elapsed() < ROUND {
        client.send(&buffer).unwrap();
        let (_, from) = server.recv_from(&mut buffer).unwrap();
        server.send_to(&buffer, from).unwrap();
        client.recv(&mut buffer).unwrap();
        count += 1e-3;
    }
    count / started.elapsed().as_secs_f64()
}
