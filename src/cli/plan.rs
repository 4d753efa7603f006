//! `serviceroute plan`

use itertools::Itertools;

use super::options::{Cluster, Input, ip_address, namespace, qualify};
use super::output::{
    BAD, DOUBTFUL, GOOD, PLAIN, POD_ROUTE_COLUMNS, ROUTE_COLUMNS, Table, as_text, cut_short,
    pod_route_cells, print, print_json, print_tables, route_cells,
};
use super::{Exit, mermaid};
use crate::model::Key;
use crate::offline::Plan;
use crate::sources::Stores;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// Show only this namespace's policies and pods; also the namespace of objects in files that name none
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    /// Show only this node's routes and unserved consumers
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Show only what leads to this Service or ServiceEndpoint, or to an endpoint with this address
    #[arg(long, value_name = "NAMESPACE/NAME|ADDRESS")]
    service: Option<String>,
    /// Exit 1 if anything shown is rejected, or leaves a consumer unserved
    #[arg(long)]
    strict: bool,
    /// The form of the output
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Yaml,
    Mermaid,
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let (snapshot, home) = args.input.load(cluster, args.namespace.as_deref(), &[]).await?;
    let stores = snapshot.stores();
    drop(snapshot);
    let mut plan = Plan::of(&stores, args.input.now());
    if let Some(namespace) = &args.namespace {
        plan.policies.retain(|policy| policy.policy.namespace() == namespace);
        keep_pods(&mut plan, |pod, _| pod.namespace() == namespace);
    }
    if let Some(node) = &args.node {
        cut_to_node(&mut plan, &stores, node);
    }
    if let Some(service) = &args.service {
        cut_to_service(&mut plan, &stores, service, &home)?;
    }
    drop(stores);
    match args.output {
        Format::Table => print_tables(&tables(&plan), "No policies or routes."),
        Format::Json => print_json(&plan),
        Format::Yaml => print(&serde_saphyr::to_string(&plan)?),
        Format::Mermaid => print(&mermaid::diagram(&plan)),
    }?;
    let faults = if args.strict { faults(&plan) } else { Vec::new() };
    let answer = if faults.is_empty() { Exit::Yes } else { Exit::No };
    cut_short(faults).for_each(|fault| anstream::eprintln!("{BAD}{}{BAD:#}", as_text(&fault)));
    Ok(answer)
}

/// A line for each policy or route that is rejected, or that leaves a consumer unserved.
pub fn faults(plan: &Plan) -> Vec<String> {
    let policies = plan.policies.iter().filter_map(|policy| match policy.unserved.first() {
        _ if !policy.accepted => Some(format!(
            "policy {} is rejected: {}: {}",
            policy.policy, policy.reason, policy.message
        )),
        first => first.map(|first| {
            format!(
                "policy {} leaves {} unserved, such as {}: {}",
                policy.policy,
                policy.unserved.len(),
                first.consumer,
                first.reason
            )
        }),
    });
    let routes = plan.cluster_service_routes.iter().filter_map(|route| {
        // Where a pod will run decides what it gets.
        let mut refused = route
            .unserved
            .iter()
            .filter(|unserved| !unserved.node.is_empty())
            .dedup_by(|a, b| a.consumer == b.consumer);
        match refused.next() {
            _ if !route.accepted => Some(format!(
                "route {} is rejected: {}: {}",
                route.route, route.reason, route.message
            )),
            first => first.map(|first| {
                format!(
                    "route {} leaves {} unserved, such as {}: {}",
                    route.route,
                    refused.count() + 1,
                    first.consumer,
                    first.message
                )
            }),
        }
    });
    routes.chain(policies).collect()
}

/// `is_wanted` is given each pod and its node.
pub fn keep_pods(plan: &mut Plan, is_wanted: impl Fn(&Key, &str) -> bool) {
    plan.confined_pods.retain(|confined| is_wanted(&confined.pod, &confined.node));
    for route in &mut plan.cluster_service_routes {
        route.routes.retain(|pod_route| is_wanted(&pod_route.consumer, &pod_route.node));
        route.unserved.retain(|unserved| is_wanted(&unserved.consumer, &unserved.node));
    }
}

fn cut_to_service(plan: &mut Plan, stores: &Stores, text: &str, home: &str) -> anyhow::Result<()> {
    plan.confined_pods.clear();
    let endpoint =
        |policy: &Key| stores.attachments.policies().get(policy).map(|policy| &policy.endpoint);
    if let Ok(address) = ip_address(text) {
        plan.policies.retain(|policy| {
            endpoint(&policy.policy)
                .and_then(|key| stores.attachments.endpoint(key))
                .is_some_and(|endpoint| endpoint.address == address)
        });
        plan.cluster_service_routes.clear();
        return Ok(());
    }
    let service = qualify(text, home)?;
    plan.policies.retain(|policy| endpoint(&policy.policy) == Some(&service));
    plan.cluster_service_routes.retain_mut(|planned| {
        let Some(route) = stores.pods.route(&Key::new("", &planned.route)) else { return false };
        planned.routes.retain(|pod_route| pod_route.service == service);
        planned
            .unserved
            .retain(|unserved| route.service_for(unserved.consumer.namespace()) == service);
        planned.producers.retain(|producer| producer.service == service);
        route.service_for(service.namespace()) == service
    });
    Ok(())
}

fn cut_to_node(plan: &mut Plan, stores: &Stores, node: &str) {
    keep_pods(plan, |_, own| own == node);
    for policy in &mut plan.policies {
        policy.routes.retain(|route| route.node == node);
        policy.unserved.retain(|unserved| {
            stores
                .attachments
                .attachments()
                .get(&unserved.consumer)
                .is_some_and(|attachment| attachment.node == node)
        });
    }
}

fn tables(plan: &Plan) -> [Table; 7] {
    let mut verdicts = Table::new(&["POLICY", "REASON", "ROUTES", "MESSAGE"]);
    let mut routes = Table::new(&ROUTE_COLUMNS);
    for policy in &plan.policies {
        verdicts.row(
            if policy.accepted { GOOD } else { BAD },
            [&policy.policy, &policy.reason, &policy.routes.len(), &policy.message],
        );
        for route in &policy.routes {
            routes.row_of(PLAIN, route_cells(&policy.policy, route));
        }
    }
    let mut route_verdicts = Table::new(&["ROUTE", "REASON", "PODS", "MESSAGE"]);
    let mut pod_routes = Table::new(&POD_ROUTE_COLUMNS);
    for planned in &plan.cluster_service_routes {
        let pods = planned.routes.iter().map(|route| &route.consumer).dedup().count();
        route_verdicts.row(
            if planned.accepted { GOOD } else { BAD },
            [&planned.route, &planned.reason, &pods, &planned.message],
        );
        planned
            .routes
            .iter()
            .for_each(|route| pod_routes.row_of(PLAIN, pod_route_cells(&planned.route, route)));
    }
    [
        route_verdicts,
        pod_routes,
        unserved_pods(plan),
        confined_pods(plan),
        verdicts,
        routes,
        unserved(plan),
    ]
}

fn confined_pods(plan: &Plan) -> Table {
    let mut table = Table::new(&["CONFINED POD", "NODE"]);
    plan.confined_pods
        .iter()
        .for_each(|confined| table.row(PLAIN, [&confined.pod, &confined.node]));
    table
}

pub fn unserved_pods(plan: &Plan) -> Table {
    let mut table = Table::new(&["ROUTE", "UNSERVED POD", "DIALS", "REASON", "MESSAGE"]);
    for route in &plan.cluster_service_routes {
        for unserved in &route.unserved {
            table.row(
                DOUBTFUL,
                [
                    &route.route,
                    &unserved.consumer,
                    &unserved.dials,
                    &unserved.reason,
                    &unserved.message,
                ],
            );
        }
    }
    table
}

pub fn unserved(plan: &Plan) -> Table {
    let mut table = Table::new(&["POLICY", "UNSERVED CONSUMER", "REASON"]);
    for policy in &plan.policies {
        for unserved in &policy.unserved {
            table.row(DOUBTFUL, [&policy.policy, &unserved.consumer, &unserved.reason]);
        }
    }
    table
}
