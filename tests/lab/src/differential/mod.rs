//! Random changes to a Service and its pods, through the real EndpointSlice controller. After each, one
//! pod dials both a route and the real kube-proxy's ClusterIP: with new sockets, with old ones, and with
//! ends that only read. The two must fare alike, but for what docs/services.md lists.

mod changes;
mod cluster;
mod sockets;

use std::collections::BTreeMap;

use crate::Lab;
use cluster::Cluster;
use sockets::Pairs;

/// Returns how often each outcome was seen. It panics at the first difference.
pub fn compare(lab: &Lab, seed: u64, steps: usize) -> BTreeMap<&'static str, usize> {
    let (mut cluster, mut rng) = (Cluster::start(lab), fastrand::Rng::with_seed(seed));
    let mut pairs = Pairs::default();
    for step in 0..steps {
        let change = cluster.change(step, &mut rng);
        pairs.compare(&cluster, &format!("seed {seed}, step {step}: {change}"));
    }
    pairs.seen
}

/// Gives one entry every combination of conditions, beside each kind of other entry.
pub fn compare_conditions(lab: &Lab) -> BTreeMap<&'static str, usize> {
    let (mut cluster, mut pairs) = (Cluster::start(lab), Pairs::default());
    for conditions in changes::all_conditions() {
        cluster.write_conditions(&conditions);
        pairs.compare(&cluster, &format!("conditions {conditions:?}"));
    }
    pairs.seen
}
