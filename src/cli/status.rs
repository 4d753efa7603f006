//! `serviceroute status`

use std::collections::BTreeMap;

use anyhow::Context;
use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use super::Exit;
use super::options::{AgentNamespace, Cluster, Fabric};
use super::output::{
    BAD, DOUBTFUL, Format, GOOD, PLAIN, Table, cut_short, print_json, print_tables,
};
use crate::api::Kind;
use crate::k8s::lease::{self, Lease, Report, Tunnel};
use crate::k8s::watch::{Collection, Failure};
use crate::model::clock::Shift;
use crate::offline::Plan;
use crate::sources::pods::store::Pod;

#[derive(clap::Args)]
pub struct Args {
    /// The form of the output
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    output: Format,
    #[command(flatten)]
    agents: AgentNamespace,
    #[command(flatten)]
    fabric: Fabric,
}

#[derive(Default, Serialize)]
struct Status {
    healthy: bool,
    nodes: Vec<Node>,
    #[serde(rename = "confinedPods")]
    confined_pods: usize,
    problems: Vec<String>,
    /// They leave the cluster healthy.
    warnings: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    node: String,
    running: bool,
    version: Option<String>,
    last_contact: Option<Timestamp>,
    nri: Option<bool>,
    tunnel: Option<Tunnel>,
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let (client, namespace) = (cluster.connect().await?, &args.agents.agent_namespace);
    let mut snapshot = args.fabric.snapshot();
    snapshot.add_cluster(&client, &[]).await?;
    let (mut nodes, mut status) = (BTreeMap::new(), Status::default());
    match Collection::of(Kind::NODE)
        .list(&client, |head, _| drop(nodes.insert(head.key().name().to_owned(), None)))
        .await
    {
        Err(Failure::Forbidden(_)) => status
            .warnings
            .push("this account may not list Nodes, so one without an agent goes unseen".into()),
        listed => drop(listed.context("cannot list Node")?),
    }
    // Last, because listing a large cluster can take longer than a Lease lasts.
    let leases = lease::list(&client, namespace).await;
    let leases =
        leases.with_context(|| format!("cannot read the agents' Leases in {namespace}"))?;
    let now = Timestamp::now();
    if leases.is_empty() {
        status.problems.push(format!("no agent has a Lease in {namespace}; is one installed there? --agent-namespace names another"));
    }
    nodes.extend(leases.into_iter().map(|lease| (lease.node.clone(), Some(lease))));

    let stores = snapshot.stores();
    for pod in stores.pods.pods_to_confine().filter(|pod| !pod.node.is_empty()) {
        status.add_confined(pod, nodes.get(&*pod.node).and_then(Option::as_ref));
    }
    nodes.into_iter().for_each(|(node, lease)| status.add_node(node, lease, now));
    status.check_encryption();
    status.add_plan(&Plan::of(&stores, now));
    status
        .warnings
        .extend(stores.pods.cluster_ip_warnings().into_iter().map(|(_, warning)| warning));
    status.healthy = status.problems.is_empty();
    match args.output {
        Format::Json => print_json(&status),
        Format::Table => print_tables(&status.tables(now), ""),
    }?;
    Ok(if status.healthy { Exit::Yes } else { Exit::No })
}

impl Status {
    fn add_node(&mut self, node: String, lease: Option<Lease>, now: Timestamp) {
        let absence = lease.as_ref().map_or(Some("it has no agent"), |lease| lease.absence(now));
        let problems = match (absence, &lease) {
            (None, Some(lease)) => faults(&lease.report),
            _ => absence
                .map(|absence| {
                    format!("{absence}, so nothing new is routed there and nothing is withdrawn")
                })
                .into_iter()
                .collect(),
        };
        self.problems.extend(problems.iter().map(|problem| format!("node {node}: {problem}")));
        let Some(Lease { renewed, report, .. }) = lease else {
            return self.nodes.push(Node { node, ..Node::default() });
        };
        if absence.is_none() {
            self.warnings.extend(doubts(&report).map(|doubt| format!("node {node}: {doubt}")));
        }
        let Report { version, nri, tunnel, .. } = report;
        let (version, last_contact) = (Some(version), Some(renewed));
        self.nodes.push(Node {
            node,
            running: absence.is_none(),
            version,
            last_contact,
            nri,
            tunnel,
        });
    }

    fn add_confined(&mut self, pod: &Pod, lease: Option<&Lease>) {
        let why_not = match pod.exempt {
            Some(exempt) => exempt.to_string(),
            None if lease.is_some_and(|lease| lease.report.unconfined.is_some()) => {
                return self.confined_pods += 1;
            }
            None => format!("node {} has no agent that confines pods", pod.node),
        };
        self.problems.push(format!("pod {} is not confined: {why_not}", pod.key));
    }

    fn check_encryption(&mut self) {
        let with = |test: fn(&Tunnel) -> bool| {
            let nodes = self.nodes.iter().filter(|node| node.tunnel.as_ref().is_some_and(test));
            cut_short(nodes.map(|node| node.node.clone()).collect()).join(", ")
        };
        let (strict, keyless) =
            (with(|tunnel| tunnel.requires_encryption), with(|tunnel| !tunnel.encrypted));
        if !strict.is_empty() && !keyless.is_empty() {
            self.problems.push(format!("encryption is required on {strict}, so nothing passes to or from {keyless}, where it is off or the kernel lacks WireGuard"));
        }
    }

    fn add_plan(&mut self, plan: &Plan) {
        self.problems.extend(super::plan::faults(plan));
        let idle = plan
            .cluster_service_routes
            .iter()
            .filter(|plan| plan.accepted && plan.routes.is_empty() && plan.unserved.is_empty());
        self.warnings.extend(idle.map(|plan| {
            format!("route {} serves no pod; `serviceroute explain pod/NAME` says why", plan.route)
        }));
    }

    fn tables(&self, now: Timestamp) -> [Table; 2] {
        let mut nodes =
            Table::new(&["NODE", "AGENT", "VERSION", "LAST CONTACT", "NRI", "TUNNEL", "ENCRYPTED"]);
        for node in &self.nodes {
            let age = |time| {
                humantime::format_duration(std::time::Duration::from_secs(
                    now.remaining(time).as_secs(),
                ))
            };
            let tunnel = node.tunnel.as_ref().map(|tunnel| match tunnel.unreachable.len() {
                _ if !tunnel.has_key => "no key".into(),
                0 => "ok".into(),
                count => format!("{count} unreachable"),
            });
            let cells = [
                Some(node.node.clone()),
                Some(if node.running { "running" } else { "absent" }.into()),
                node.version.clone(),
                node.last_contact.map(|time| format!("{} ago", age(time))),
                node.nri.filter(|_| node.running).map(|is_connected| {
                    if is_connected { "connected" } else { "not connected" }.into()
                }),
                tunnel.filter(|_| node.running),
                node.tunnel
                    .as_ref()
                    .map(|tunnel| if tunnel.encrypted { "yes" } else { "no" }.into()),
            ];
            nodes.row_of(
                if node.running { PLAIN } else { BAD },
                cells.map(|cell| cell.unwrap_or("-".into())),
            );
        }
        let mut lines = Table::new(&[]);
        cut_short(self.problems.clone())
            .for_each(|problem| lines.row(BAD, [&format!("problem: {problem}")]));
        cut_short(self.warnings.clone())
            .for_each(|warning| lines.row(DOUBTFUL, [&format!("warning: {warning}")]));
        if self.healthy && self.confined_pods > 0 {
            lines.row(PLAIN, [&format!("Pods confined: {}", self.confined_pods)]);
        }
        if self.healthy {
            lines.row(GOOD, [&"Nothing is wrong."]);
        }
        [nodes, lines]
    }
}

fn faults(report: &Report) -> Vec<String> {
    let tunnel = report.tunnel.as_ref().and_then(|tunnel| match &tunnel.unreachable[..] {
        _ if !tunnel.has_key => Some("the tunnel has no key; the agent's log says why".into()),
        [] => None,
        nodes => Some(format!(
            "no answer through the tunnel from {}; is {} open between the nodes?",
            cut_short(nodes.iter().map(ToString::to_string).collect()).join(", "),
            match &tunnel.blocked_ports[..] {
                [] => "its UDP port".into(),
                ports => format!("UDP port {}", ports.iter().join(" and ")),
            }
        )),
    });
    let unpublished = report.tunnel.iter().flat_map(|tunnel| &tunnel.unpublished).map(|cause| {
        format!("other nodes may refuse its packets, since it cannot write its ServiceRouteNode: {cause}")
    });
    let fence = report.fence_failure.iter().map(|cause| {
        format!("a pod that starts unseen is not stopped, since nftables refuses the agent's table: {cause}")
    });
    let troubles = report.troubles.iter().map(|trouble| {
        format!("{} routes of {} carry nothing: {}", trouble.count, trouble.route, trouble.why)
    });
    let watch = report
        .watch_failure
        .as_ref()
        .map(|failure| format!("its routes may be out of date, since it cannot follow {failure}"));
    watch
        .into_iter()
        .chain(tunnel)
        .chain(unpublished)
        .chain(fence)
        .chain(report.unconfined.iter().flatten().cloned())
        .chain(troubles)
        .collect()
}

fn doubts(report: &Report) -> impl Iterator<Item = String> {
    let nri = (report.nri == Some(false))
        .then(|| "without NRI, a new pod's first packets may come before its routes".into());
    let unheld =
        report.unheld.iter().map(|pod| format!("pod {pod} was not held until it had its routes"));
    let left_out = report
        .left_out
        .iter()
        .map(|what| format!("objects over their namespace's allowance count as absent: {what}"));
    nri.into_iter().chain(unheld).chain(left_out)
}
