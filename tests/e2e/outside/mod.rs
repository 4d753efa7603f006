//! The world around the product: kubectl's configuration and manifests, and clients that misbehave.

mod kubeconfigs;
mod listeners;
mod manifests;

use std::process::Command;

use lab::{Lab, assets};

pub fn scenarios() -> Vec<libtest_mimic::Trial> {
    [kubeconfigs::scenarios(), listeners::scenarios(), manifests::scenarios()]
        .into_iter()
        .flatten()
        .collect()
}

fn kubectl(lab: &Lab) -> Command {
    let mut command = Command::new(assets::program("kubectl"));
    command
        .env("KUBECONFIG", lab.control_plane.kubeconfig("admin"))
        .env("KUBECACHEDIR", lab.path("cache"));
    command
}

/// The exit status, and everything printed.
fn outcome(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}
