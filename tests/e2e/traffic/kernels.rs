//! Debian's kernels, under QEMU.

use std::process::Command;

use lab::{Lab, repository, run};

use crate::harness::scenarios;

scenarios! {
    [Root, Kernel("6.12")] => the_main_scenarios_pass_on_linux_6_12;
    [Root, Kernel("6.1"), Program("bpftool")] => the_programs_pass_the_verifier_of_linux_6_1;
}

const ON_6_12: [&str; 5] = [
    "remote::traffic_crosses_nodes",
    "pods::binding::a_new_pods_first_query_is_answered_from_either_node",
    "traffic::refusals::a_withdrawal_resets_the_open_flows",
    "traffic::sizes::a_large_datagram_reaches_a_remote_producer_with_a_small_link",
    "traffic::sizes::the_tunnel_carries_all_that_fits_both_ends_without_icmp",
];

fn boot(series: &str) -> Command {
    let mut command = Command::new(repository().join("tests/kernels/boot.sh"));
    command.arg(series);
    command
}

/// It stands in for 6.6's, and has no tcx to attach them with.
fn the_programs_pass_the_verifier_of_linux_6_1(_: &Lab) {
    let object = repository().join("src/dataplane/bpf/serviceroute.o");
    let script = r#"bpftool prog loadall "$0" /sys/fs/bpf/programs && ls /sys/fs/bpf/programs"#;
    let loaded = run(boot("6.1").args(["sh", "-c", script]).arg(object));
    assert_eq!(loaded.lines().count(), 6, "{loaded}");
}

fn the_main_scenarios_pass_on_linux_6_12(lab: &Lab) {
    let mut command = boot("6.12");
    command.envs(lab.control_plane.for_guest()).arg(std::env::current_exe().unwrap());
    let output = run(command.args(["--test-threads=1", "--exact"]).args(ON_6_12));
    assert!(output.contains(&format!("ok. {} passed", ON_6_12.len())), "{output}");
}
