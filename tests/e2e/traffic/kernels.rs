//! Debian's kernels, under QEMU.

use std::io::ErrorKind::ConnectionRefused;
use std::time::Instant;

use lab::{Lab, PATIENCE, dns, repository, run};

use crate::guest::{boot, run_scenarios};
use crate::site::{Site, Source, dialling};

use crate::harness::{BINARY, scenarios};

scenarios! {
    [Root] => packets_are_carried_split_and_refused;
    [Root, Kernel("6.12")] => the_main_scenarios_pass_on_linux_6_12;
    [Root, Kernel("6.1"), Program("bpftool")] => linux_6_1_verifies_the_programs_and_is_told_that_it_lacks_tcx;
}

/// Each start of an agent takes many seconds there, so one scenario does the work of several.
const ON_6_12: [&str; 2] = [
    "traffic::kernels::packets_are_carried_split_and_refused",
    "traffic::sizes::a_large_datagram_reaches_a_remote_producer_with_a_small_link",
];

/// It stands in for 6.6's, and has no tcx to attach them with.
fn linux_6_1_verifies_the_programs_and_is_told_that_it_lacks_tcx(lab: &Lab) {
    let object = repository().join("bpf/serviceroute.o");
    let script = r#"bpftool prog loadall "$0" /sys/fs/bpf/programs && ls /sys/fs/bpf/programs
        ! "$1" run --node a --kubeconfig "$2" 2>&1"#;
    let kubeconfig = lab.control_plane.kubeconfig("agent");
    let output =
        run(boot("6.1").args(["sh", "-c", script]).arg(object).arg(BINARY).arg(kubeconfig));
    assert!(output.lines().count() == 9 && output.contains("this kernel lacks tcx;"), "{output}");
}

/// Only the emulated kernel has such devices.
fn assert_netkit_is_named(site: &Site<'_>) {
    let pod = site.lab.starting_pod(&site.nodes[0], "blue/on-netkit", |pod| pod);
    pod.unplug();
    site.nodes[0].netns.ip(&format!(
        "link add lxc0 type netkit\nlink set nk0 netns {} name eth0",
        pod.netns.path()
    ));
    site.lab.api.set_status(pod.object());
    lab::until(
        || site.agents[0].admin.get("/routes").1,
        |routes| routes.contains("bpf.datapathMode"),
    );
}

fn packets_are_carried_split_and_refused(lab: &Lab) {
    for source in [Source::Pods, Source::Srv6] {
        let mut site = Site::new(lab, source);
        let mut producer = site.producer(0, "resolver");
        let consumers = [site.consumer(0, "web-a"), site.consumer(1, "web-b")];
        site.start(&["--audit-interval=10s"]);
        let verified = crate::hook::descriptor_facts(&site.agents[0], "verified_insns:");
        assert!(verified.into_iter().max().unwrap() < 100_000, "a verifier's limit is a million");
        if source == Source::Pods && !lab.control_plane.is_own() {
            assert_netkit_is_named(&site);
        }
        let mut streams = Vec::new();
        for (web, family) in dialling(&consumers) {
            dns::ask(&web.udp(0, family.frontend()), dns::LARGE, PATIENCE).unwrap();
            streams.push(web.connect(family.frontend(), PATIENCE).unwrap());
            let stray = web.udp(0, (family.frontend().ip(), 22).into());
            assert_eq!(
                dns::ask(&stray, dns::WHOAMI, PATIENCE).unwrap_err().kind(),
                ConnectionRefused
            );
        }
        producer.servers.clear();
        super::sizes::echo_over_tcp(&producer, &consumers, 1 << 18);
        site.grants.iter().for_each(|grant| lab.api.delete(grant));
        site.settle();
        streams.iter().for_each(crate::services::assert_reset);
        site.assert_no_leaks();

        let (_link, took) = site.nodes[0].netns.enter(|| {
            let started = Instant::now();
            (crate::hook::drop_everything("outside", true), started.elapsed())
        });
        println!("attaching a program took {took:.1?}");
        drop((consumers, producer, site));
        lab.reset();
    }
}

fn the_main_scenarios_pass_on_linux_6_12(lab: &Lab) {
    run_scenarios(lab, &ON_6_12)
        .lines()
        .filter_map(|line| line.split_once("attaching"))
        .for_each(|(_, rest)| println!("On Linux 6.12, attaching{rest}"));
}
