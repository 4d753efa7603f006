//! The tunnel over WireGuard against a plain WireGuard route, in the Linux 6.12 guest. Its CPUs are emulated.

use std::process::Command;

use lab::pods::route;
use lab::{Family::V4, Lab, Node, eventually, repository, run as output};
use serde_json::{Value, json};

use crate::BINARY;
use crate::packets::throughput;
use crate::report::{Report, Samples};

pub fn run(report: &mut Report) {
    let rates = crate::child("encrypted:host");
    let [ours, theirs] = [0, 1].map(|side| rates[side].as_f64().unwrap() * 1e3);
    let result = format!("{:.2}x ({ours:.1} against {theirs:.1} Mbit/s)", ours / theirs);
    report
        .note("Remote TCP throughput, encrypted, against plain WireGuard, under emulation", result);
}

/// In a process of its own, since the guest cannot see a lab in `/dev/shm`.
pub fn on_the_host() -> String {
    let lab = Lab::start(BINARY);
    let mut guest = Command::new(repository().join("tests/kernels/boot.sh"));
    guest.arg("6.12").arg(std::env::current_exe().unwrap()).args(["--child", "encrypted:guest"]);
    output(guest.envs(lab.control_plane.for_guest()))
}

pub fn in_the_guest() -> Value {
    let lab = Lab::start(BINARY);
    let nodes = ["node-a", "node-b", "plain-a", "plain-b"].map(|name| lab.pod_node(name));
    let pods = nodes.each_ref().map(|node| lab.pod(node, &format!("dns/{}", node.name)));
    join_by_wireguard(&lab, [&nodes[2], &nodes[3]]);
    pods[2..].iter().for_each(|pod| pod.netns.ip("link set eth0 mtu 1420"));
    lab.serve("dns/resolver", &[(&pods[1], "ready")]);
    lab.api.apply(&route("dns", "dns/resolver"));
    let _agents = [0, 1].map(|node| {
        lab.pod_agent(&nodes[node]).as_shipped().flag("--tunnel-encryption=required").start()
    });
    let server = lab::dns::Resolver::start(&pods[1], "", pods[1].backend(V4));
    eventually(|| pods[0].try_ask(V4.frontend()));
    drop(server);
    let paths = [(0, V4.frontend()), (2, pods[3].backend(V4))].map(|(client, dialled)| {
        (&*pods[client], dialled, &*pods[client + 1], pods[client + 1].backend(V4))
    });
    let rounds: Vec<_> = (0..15).map(|_| paths.map(throughput)).collect();
    json!([0, 1].map(|side| rounds.iter().map(|round| round[side]).collect::<Samples>().median()))
}

fn join_by_wireguard(lab: &Lab, nodes: [&Node; 2]) {
    let keys = nodes.map(|_| {
        let file = lab.path("key");
        std::fs::write(&file, output(Command::new("wg").arg("genkey"))).unwrap();
        let public =
            output(Command::new("wg").arg("pubkey").stdin(std::fs::File::open(&file).unwrap()));
        (file, public)
    });
    for side in [0, 1] {
        let (node, peer, pods) =
            (nodes[side], nodes[1 - side], format!("10.{}.0.0/16", 100 + nodes[1 - side].id));
        node.netns.ip(&format!("link add plain up type wireguard\nroute add {pods} dev plain"));
        let (private, public) = (keys[side].0.display(), &keys[1 - side].1);
        node.netns.run(&format!("wg set plain listen-port 51820 private-key {private} peer {public} endpoint {}:51820 allowed-ips {pods}", peer.address));
    }
}
