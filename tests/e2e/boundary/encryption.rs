//! WireGuard, in a guest whose kernel has it.

use std::time::Duration;

use lab::{Family, Family::V4, Lab, PATIENCE, Traffic, Wire, until, until_eq, within};
use serde_json::{Value, json};

use super::{CLEAR, capture_request, record, replay, secret};
use crate::harness::{Need, scenarios, trial};
use crate::probes::expect;
use crate::site::{Site, Source};

scenarios! {
    [Root, Kernel("6.12"), Program("nft"), Program("ethtool")] => wireguard_carries_the_tunnel_on_linux_6_12;
    [Root] => a_kernel_without_wireguard_publishes_no_key_and_cannot_require_it;
}

/// Each start of an agent takes many seconds there.
const AUDIT: &str = "--audit-interval=10s";

pub fn in_a_guest() -> Option<libtest_mimic::Trial> {
    let scenario = routes_cross_wireguard_through_restarts_and_a_rotation;
    let trial = trial("boundary::encryption", "routes_cross_wireguard", &[Need::Root], scenario);
    std::env::var_os("LAB_API_SERVER").map(|_| trial)
}

fn wireguard_carries_the_tunnel_on_linux_6_12(lab: &Lab) {
    crate::guest::run_scenarios(
        lab,
        &[
            "boundary::encryption::routes_cross_wireguard",
            "sandboxes::callers::each_connection_begins_with_its_header",
        ],
    );
}

fn a_kernel_without_wireguard_publishes_no_key_and_cannot_require_it(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let has_wireguard = site.nodes[0].netns.run("ip link").contains("serviceroute1");
    assert_eq!(keys(&site, 0).len(), usize::from(has_wireguard));
    expect(&site, "status -o json", 0, &format!(r#""encrypted": {has_wireguard}"#));
    site.agents.clear();
    let mut strict = site.setup(0).flag("--tunnel-encryption=required").process();
    let expected = if has_wireguard { "ready" } else { "this kernel lacks WireGuard" };
    until(|| strict.log(), |log| log.contains(expected));
    until_eq(|| strict.exit_status().is_some(), !has_wireguard);
}

fn keys(site: &Site<'_>, node: usize) -> Vec<Value> {
    let spec = site.lab.api.get(&record(&site.nodes[node].name))["spec"].take();
    spec["keys"].as_array().cloned().unwrap_or_default()
}

/// The UDP ports of the next frames between the nodes, and whether a query's name could be read in any.
fn capture(site: &Site<'_>) -> (Vec<u16>, bool) {
    let wire = Wire::open(&site.nodes[1].netns, "eth0");
    let frames: Vec<_> = (0..100)
        .map(|_| {
            wire.capture(|frame| frame.len() > 100 && frame[12..14] == [8, 0] && frame[23] == 17)
        })
        .collect();
    let mut ports: Vec<_> =
        frames.iter().map(|frame| u16::from_be_bytes([frame[36], frame[37]])).collect();
    ports.sort();
    ports.dedup();
    (ports, frames.iter().any(|frame| frame.windows(6).any(|bytes| bytes == b"whoami")))
}

fn routes_cross_wireguard_through_restarts_and_a_rotation(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    let (mut producer, web) = (site.producer(0, "resolver"), [site.consumer(1, "web")]);
    // As in the middle of an upgrade, only one node has a key.
    site.agents =
        vec![site.setup(0).flag(AUDIT).start(), site.setup(1).flag(AUDIT).flag(CLEAR).start()];
    let kinds = [Traffic::tcp, Traffic::from_new_ports];
    let traffic: Vec<_> = Family::BOTH
        .iter()
        .zip(kinds)
        .map(|(family, start)| start(&web[0], family.frontend()))
        .collect();
    traffic.iter().for_each(|traffic| traffic.set_pause(Duration::from_millis(50)));
    let in_the_clear = capture_request(&Wire::open(&site.nodes[1].netns, "eth0"));
    assert_eq!(capture(&site), (vec![8479], true));

    site.agents.pop();
    site.agents.push(site.setup(1).flag(AUDIT).start());
    until_eq(|| capture(&site), (vec![8480], false));
    let first_keys = [0, 1].map(|node| keys(&site, node));
    site.agents.clear();
    assert_eq!(capture(&site), (vec![8480], false));
    site.start(&[AUDIT]);
    assert_eq!([0, 1].map(|node| keys(&site, node)), first_keys);

    lab.api.patch(&secret(), "", json!({"stringData": {"key": "another secret of enough length"}}));
    until_eq(|| capture(&site), (vec![8481], false));
    within(PATIENCE * 2, || match [0, 1].map(|node| keys(&site, node)) {
        [a, b] if a.len() + b.len() == 2 && a != first_keys[0] && b != first_keys[1] => Ok(()),
        keys => Err(keys),
    });
    traffic.into_iter().for_each(Traffic::assert_none_lost);

    // A request that cannot be delivered comes back that way too.
    let mut crashed = site.producer(0, "crashed");
    until_eq(|| web[0].ask(V4.frontend()).producer, "crashed");
    crashed.servers.clear();
    within(PATIENCE, || {
        assert_eq!(web[0].ask(V4.frontend()).producer, "resolver");
        (site.packets("returned") > 0.0).then_some(()).ok_or("none has come back")
    });
    site.dismiss(&crashed);
    site.settle();

    // The token of the former secret is still good.
    let before = site.packets("bad_sender");
    replay(&in_the_clear, &site.nodes[1].netns, &site.nodes[0]);
    until_eq(|| site.packets("bad_sender"), before + 1.0);

    // A device that is deleted comes back, with a new key.
    site.nodes[0].netns.ip("link delete serviceroute2");
    lab::eventually(|| web[0].try_ask(V4.frontend()));
    [&producer, &web[0]].into_iter().for_each(|end| end.disable_offloads());
    crate::traffic::assert_all_sizes_cross(&site, &mut producer, &web);

    let listener = producer.listen(producer.backend(V4));
    let stream = web[0].connect(V4.frontend(), PATIENCE).unwrap();
    let served = listener.accept().unwrap().0;
    site.nodes[0].netns.run("nft add table inet wall ; add chain inet wall in { type filter hook input priority 0 ; } ; add rule inet wall in udp dport 8480 drop");
    expect(&site, "status", 1, "from node-a; is UDP port 8480 and 8481 open");
    site.nodes[0].netns.run("nft delete table inet wall");
    expect(&site, "status", 0, "Nothing is wrong");
    lab.api.delete(&site.grants[0]);
    [&stream, &served].into_iter().for_each(crate::services::assert_reset);
}
