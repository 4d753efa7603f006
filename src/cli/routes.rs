//! `serviceroute routes`

use anstyle::Style;
use anyhow::Context;

use super::Exit;
use super::admin::{self, Admin};
use super::options::Cluster;
use super::output::{
    BAD, Format, PLAIN, Table, dials, print_json, print_tables, producers, spread,
};
use super::plan::{keep_pods, unserved, unserved_pods};
use crate::model::{Installation, Key, Packets};
use crate::offline::Plan;

const COUNT_COLUMNS: [&str; 4] = ["REQUESTS", "REPLIES", "DROPS", "INSTALLED"];

#[derive(clap::Args)]
pub struct Args {
    /// Show only the routes that this attachment consumes or produces
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "pod")]
    attachment: Option<Key>,
    #[command(flatten)]
    admin: Admin,
    /// The form of the output
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    output: Format,
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let agent = args.admin.find(cluster).await?;
    let json = admin::read(agent.get("/routes").await?).await?;
    let mut plan: Plan =
        serde_json::from_slice(&json).context("what answers is not an agent's admin address")?;
    if let Some(pod) = &agent.pod {
        plan.policies.clear();
        keep_pods(&mut plan, |consumer, _| consumer == pod);
        plan.cluster_service_routes
            .retain(|route| !route.routes.is_empty() || !route.unserved.is_empty());
    }
    if let Some(attachment) = &args.attachment {
        plan.cluster_service_routes.clear();
        for policy in &mut plan.policies {
            policy.routes.retain(|route| {
                route.consumer == *attachment
                    || route.producers.iter().any(|producer| producer.attachment == *attachment)
            });
            policy.unserved.retain(|unserved| unserved.consumer == *attachment);
        }
        plan.policies.retain(|policy| !policy.routes.is_empty() || !policy.unserved.is_empty());
    }
    match args.output {
        Format::Json => print_json(&plan),
        Format::Table => print_tables(
            &[pod_table(&plan), unserved_pods(&plan), policy_table(&plan), unserved(&plan)],
            "No routes on this node. `serviceroute explain` says why a workload has none.",
        ),
    }?;
    Ok(Exit::Yes)
}

fn pod_table(plan: &Plan) -> Table {
    let mut table = Table::new(
        &[&["ROUTE", "POD", "DIALS", "SERVICE", "PRODUCERS"][..], &COUNT_COLUMNS].concat(),
    );
    for plan in &plan.cluster_service_routes {
        for route in &plan.routes {
            let (style, counts) = count_cells(route.installation.as_ref());
            let cells = [
                plan.route.clone(),
                route.consumer.to_string(),
                route.target().to_string(),
                route.destination(),
                spread(route.producers, route.local_producers),
            ];
            table.row_of(style, cells.into_iter().chain(counts));
        }
    }
    table
}

fn policy_table(plan: &Plan) -> Table {
    let mut table = Table::new(
        &[&["POLICY", "KIND", "CONSUMER", "DIALS", "PRODUCERS"][..], &COUNT_COLUMNS].concat(),
    );
    for policy in &plan.policies {
        for route in &policy.routes {
            let (style, counts) = count_cells(route.installation.as_ref());
            let cells = [
                policy.policy.to_string(),
                route.kind.to_string(),
                route.consumer.to_string(),
                dials(route),
                producers(route),
            ];
            table.row_of(style, cells.into_iter().chain(counts));
        }
    }
    table
}

fn count_cells(installation: Option<&Installation>) -> (Style, [String; COUNT_COLUMNS.len()]) {
    let why = installation.and_then(|installation| installation.why.as_ref());
    let (style, state) = why.map_or((PLAIN, "yes".into()), |why| (BAD, format!("no: {why}")));
    let Packets { requests, replies, drops } =
        installation.and_then(|installation| installation.packets).unwrap_or_default();
    (style, [requests.to_string(), replies.to_string(), drops.to_string(), state])
}
