//! `serviceroute explain`

use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use itertools::Itertools;

use super::options::{Cluster, Input, ip_address, namespace, qualify, strip_kind};
use super::output::{BAD, GOOD, HEADING, PLAIN, Table, cut_short, dials, print_tables, producers};
use super::{Exit, explain_pod};
use crate::api::Workloads;
use crate::model::Key;
use crate::sources::attachments::plan::{PlannedRoute, Planner};
use crate::sources::attachments::store::{Attachment, Policy, Store};

#[derive(clap::Args)]
pub struct Args {
    /// A Pod, or a VPCAttachment
    #[arg(value_name = "pod/NAME|NAMESPACE/ATTACHMENT")]
    workload: String,
    /// Consider only the routes and policies for this address; with a port, say what becomes of a pod's packets to it
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = destination)]
    to: Option<(IpAddr, Option<u16>)>,
    #[command(flatten)]
    input: Input,
    /// The namespace of a pod or a bare attachment name, and of objects in files that name none
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let pod = strip_kind(&args.workload, &["pod"]);
    let source = if pod.is_some() { Workloads::Pods } else { Workloads::Attachments };
    let (snapshot, namespace) =
        args.input.load(cluster, args.namespace.as_deref(), &[source]).await?;
    let stores = snapshot.stores();
    // A namespace may be called `pod` too.
    let is_attachment = args
        .workload
        .parse::<Key>()
        .is_ok_and(|key| stores.attachments.attachments().get(&key).is_some());
    if let Some(name) = pod.filter(|_| !is_attachment) {
        return explain_pod::run(
            &stores.pods,
            &qualify(name, &namespace)?,
            args.to,
            args.input.now(),
        );
    }
    let to = args.to.map(|(address, _)| address);
    let (store, key) = (stores.attachments, qualify(&args.workload, &namespace)?);
    let attachment = store.attachments().get(&key);
    let attachment = attachment.with_context(|| {
        format!("there is no VPCAttachment {key}; `kubectl get vpcattachments -A` lists them")
    })?;

    let planner = Planner::new(&store, args.input.now());
    let mut routes = Table::new(&["ROUTE FROM", "DIALS", "SERVICE", "KIND", "PRODUCERS"]);
    let mut misses = Table::new(&["NO ROUTE FROM", "CHECK", "WHY"]);
    let nearby = store.policies().iter().filter(|policy| is_near(&store, policy, attachment, to));
    for policy in nearby.sorted_by_key(|policy| &policy.key) {
        match planner.trace(policy, attachment).map(|route| PlannedRoute::new(&route)) {
            Ok(route) => routes.row(
                GOOD,
                [&policy.key, &dials(&route), &route.service, &route.kind, &producers(&route)],
            ),
            Err(miss) => misses.row(BAD, [&policy.key, &miss.check, &miss.why]),
        }
    }

    let mut summary = Table::new(&[]);
    summary.row(HEADING, [&describe(attachment)]);
    if routes.is_empty() && misses.is_empty() {
        let purpose = to.map(|address| format!(" for {address}")).unwrap_or_default();
        summary.row(
            BAD,
            [&format!(
                "No policy{purpose} is in namespace {} or selects across the cell.",
                key.namespace()
            )],
        );
    }
    let answer = if routes.is_empty() { Exit::No } else { Exit::Yes };
    print_tables(&[summary, routes, misses, reached_by(&planner, attachment)], "").map(|()| answer)
}

fn destination(text: &str) -> Result<(IpAddr, Option<u16>), String> {
    match text.parse::<SocketAddr>() {
        Ok(socket) if socket.port() != 0 => Ok((socket.ip().to_canonical(), Some(socket.port()))),
        _ => ip_address(text)
            .map(|address| (address, None))
            .map_err(|expected| format!("{expected}, with or without a port")),
    }
}

/// Who may reach the attachment as a producer.
fn reached_by(planner: &Planner<'_>, producer: &Attachment) -> Table {
    let (store, mut table) = (planner.store, Table::new(&["REACHED THROUGH", "BY"]));
    let endpoints = store.pools_matching(producer).into_iter().flat_map(|pool| pool.endpoints());
    let policies = endpoints.flat_map(|endpoint| store.policies().of_endpoint(endpoint)).sorted();
    for policy in policies.filter_map(|key| store.policies().get(key)) {
        let paths = planner.outcome(policy).routes.into_iter().map(|route| route.path);
        let leading_here = paths
            .filter(|path| path.producers.iter().any(|chosen| chosen.peer.key == producer.key));
        let consumers =
            leading_here.map(|path| path.consumer.key.to_string()).dedup().collect_vec();
        if !consumers.is_empty() {
            table.row(PLAIN, [&policy.key, &cut_short(consumers).join(", ")]);
        }
    }
    table
}

/// Another tenant's pinned policies could never apply, and there may be thousands of them.
fn is_near(store: &Store, policy: &Policy, attachment: &Attachment, to: Option<IpAddr>) -> bool {
    let service = store.endpoint(&policy.endpoint).map(|endpoint| endpoint.address);
    (policy.vpc.is_none() || policy.key.namespace() == attachment.key.namespace())
        && (to.is_none() || policy.frontend.or(service).is_none_or(|dialled| Some(dialled) == to))
}

fn describe(attachment: &Attachment) -> String {
    let Attachment { key, node, interface, vpc, vpc_identity, .. } = attachment;
    match attachment.not_ready {
        Some(cause) => format!("{key} is not ready: {cause}"),
        None => format!(
            "{key} is ready on node {node}, interface {interface}, in VPC {} ({vpc_identity})",
            vpc.name()
        ),
    }
}
