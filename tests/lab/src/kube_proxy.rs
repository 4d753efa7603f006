//! The real kube-proxy.

use std::process::Command;

use crate::{Lab, Node, Process, assets};

/// Told to leave alone the connection-tracking settings, some of which are the whole machine's.
pub fn start(lab: &Lab, node: &Node, mode: &str, flags: &[&str]) -> Process {
    let mut command = Command::new(assets::program("kube-proxy"));
    command.args(["--proxy-mode", mode, "--oom-score-adj=0", "--conntrack-max-per-core=0"]);
    command.args(["--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0"]);
    command
        .args(["--hostname-override", &node.name, "--kubeconfig"])
        .arg(lab.control_plane.kubeconfig("admin"));
    node.netns.enter(|| Process::spawn(command.args(flags), lab.path("kube-proxy.log")))
}

/// A node that sends ClusterIPs to its packet filter, rather than refuse them for want of a route.
pub fn node(lab: &Lab, name: &str) -> Node {
    let node = lab.pod_node(name);
    node.netns.ip("route add default via 10.250.0.254");
    node
}
