//! What events cost while nobody listens: the shipped programs against a build without them.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use aya::programs::links::LinkOrder;
use aya::programs::tc::TcAttachOptions;
use aya::programs::{SchedClassifier, TcAttachType};
use aya::{Ebpf, EbpfLoader};
use lab::pods::route;
use lab::{Family::V4, Lab, repository};

use crate::BINARY;
use crate::report::Report;

const ROUND: Duration = Duration::from_millis(100);

pub fn run(report: &mut Report) {
    let lab = Lab::start(BINARY);
    let node = lab.pod_node("node-a");
    let [resolver, web] = ["dns/resolver", "shop/web"].map(|key| lab.pod(&node, key));
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    lab.api.apply(&route("dns", "dns/resolver"));
    drop(lab.pod_agent(&node).as_shipped().start());
    lab.control_plane.kill();

    let (sources, copy) = (repository().join("bpf"), lab.path("bpf"));
    build_without_events(&sources, &copy);
    let mut builds = [&sources, &copy].map(|folder| load(folder, &node.pin_dir()));
    let server = resolver.bind(resolver.backend(V4));
    // Only a new flow makes an event, so every query has a new port.
    let rate = |build: usize| {
        let program: &mut SchedClassifier =
            builds[build].program_mut("from_workload").unwrap().try_into().unwrap();
        let _links = [&resolver, &web].map(|pod| {
            let first = TcAttachOptions::TcxOrder(LinkOrder::first());
            let id = node.netns.enter(|| {
                program.attach_with_options(&pod.interface, TcAttachType::Ingress, first)
            });
            program.take_link(id.unwrap()).unwrap()
        });
        web.netns.enter(|| {
            let (started, mut count, mut buffer) = (Instant::now(), 0.0, [0; 64]);
            while started.elapsed() < ROUND {
                let client = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
                client.send_to(&buffer, V4.frontend()).unwrap();
                server
                    .recv_from(&mut buffer)
                    .and_then(|(_, from)| server.send_to(&buffer, from))
                    .unwrap();
                client.recv(&mut buffer).unwrap();
                count += 1e-3;
            }
            count / started.elapsed().as_secs_f64()
        })
    };
    report.alternated(
        "Queries with no listener, against a build without events",
        0.98,
        "thousand/s",
        rate,
    );
}

/// It needs clang, as `just bpf` does.
fn build_without_events(sources: &Path, copy: &Path) {
    lab::run(Command::new("cp").arg("--recursive").arg(sources).arg(copy));
    let text = fs::read_to_string(copy.join("observer.h")).unwrap();
    let without = text.replace("state && state->is_observed", "state && false");
    assert_ne!(text, without);
    fs::write(copy.join("observer.h"), without).unwrap();
    lab::run(&mut Command::new(copy.join("build.sh")));
}

/// On the maps that the agent left.
fn load(folder: &Path, pins: &Path) -> Ebpf {
    let mut build = EbpfLoader::new()
        .default_map_pin_directory(pins.join("maps-v4"))
        .load_file(folder.join("serviceroute.o"))
        .unwrap();
    <&mut SchedClassifier>::try_from(build.program_mut("from_workload").unwrap())
        .unwrap()
        .load()
        .unwrap();
    build
}
