//! The world around the product: kubectl's configuration and manifests, and clients that misbehave.

mod crds;
mod kubeconfigs;
mod listeners;
mod manifests;

use std::process::Command;

use lab::{Lab, assets};

use crate::probes::outcome;

pub fn scenarios() -> Vec<libtest_mimic::Trial> {
    [crds::scenarios(), kubeconfigs::scenarios(), listeners::scenarios(), manifests::scenarios()]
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
