//! Debian's kernels, under QEMU.

use std::process::Command;

use lab::{Lab, repository, run};

pub fn boot(series: &str) -> Command {
    let mut command = Command::new(repository().join("tests/kernels/boot.sh"));
    command.arg(series);
    command
}

/// On Linux 6.12, against this lab's API server. Returns what they printed.
pub fn run_scenarios(lab: &Lab, names: &[&str]) -> String {
    let mut command = boot("6.12");
    command.envs(lab.control_plane.for_guest()).arg(std::env::current_exe().unwrap());
    let output = run(command.arg("--test-threads=1").env("LAB_SCENARIOS", names.join(",")));
    assert!(output.contains(&format!("ok. {} passed", names.len())), "{output}");
    output
}
