//! `serviceroute plan`

use super::options::{Cluster, Input, namespace};
use super::output::{
    BAD, DOUBTFUL, GOOD, PLAIN, ROUTE_COLUMNS, Table, print, print_json, print_tables, route_cells,
};
use super::{Exit, mermaid};
use crate::Plan;
use crate::cell::Cell;
use crate::plan::Planner;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// Show only this namespace's policies; also the namespace of objects in files that name none
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    /// Show only this node's routes and unserved consumers
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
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
    let cell = args.input.load(cluster, args.namespace.as_deref()).await?.0.cell();
    let mut plan = Planner::new(&cell, args.input.now()).document();
    if let Some(namespace) = &args.namespace {
        plan.policies.retain(|policy| policy.policy.namespace() == namespace);
    }
    if let Some(node) = &args.node {
        cut_to_node(&mut plan, &cell, node);
    }
    match args.output {
        Format::Table => print_tables(&tables(&plan), "No policies."),
        Format::Json => print_json(&plan),
        Format::Yaml => print(&serde_saphyr::to_string(&plan)?),
        Format::Mermaid => print(&mermaid::diagram(&plan)),
    }?;
    Ok(Exit::Yes)
}

fn cut_to_node(plan: &mut Plan, cell: &Cell, node: &str) {
    for policy in &mut plan.policies {
        policy.routes.retain(|route| route.node == node);
        policy.unserved.retain(|unserved| {
            cell.attachments().get(&unserved.consumer).is_some_and(|it| it.node == node)
        });
    }
}

fn tables(plan: &Plan) -> [Table; 3] {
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
    [verdicts, routes, unserved(plan)]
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
