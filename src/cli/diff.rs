//! `serviceroute diff`

use std::collections::HashSet;

use itertools::{EitherOrBoth, Itertools, chain};

use super::Exit;
use super::options::{Cluster, Input, namespace};
use super::output::{BAD, DOUBTFUL, GOOD, ROUTE_COLUMNS, Table, print_tables, route_cells};
use crate::{Key, Plan, PlannedRoute, PolicyPlan};

#[derive(clap::Args)]
#[command(mut_arg("files", |files| files.required(true)))]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// The namespace of objects in the files that name none
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let (live, namespace) = args.input.load_cluster(cluster, args.namespace.as_deref()).await?;
    let manifests = args.input.load_files(&namespace)?;
    let now = args.input.now();
    let tables = compare(&live.plan(now), &live.after_applying(&manifests)?.plan(now));
    print_tables(&tables, "No verdict or route would change.")?;
    Ok(if tables.iter().all(Table::is_empty) { Exit::Yes } else { Exit::No })
}

fn compare(before: &Plan, after: &Plan) -> [Table; 3] {
    let mut verdicts = Table::new(&["POLICY", "NOW", "AFTER", "MESSAGE"]);
    let mut routes = Table::new(&[&[""], &ROUTE_COLUMNS[..], &["UNTIL"]].concat());
    let mut warnings = Table::new(&[]);
    for pair in before
        .policies
        .iter()
        .merge_join_by(&after.policies, |old, new| old.policy.cmp(&new.policy))
    {
        // Applying never deletes, so every policy is there afterwards.
        let (old, Some(new)) = pair.left_and_right() else { continue };
        let key = &new.policy;
        if old.is_none_or(|old| {
            (old.reason, &old.conflicts_with) != (new.reason, &new.conflicts_with)
        }) {
            let was = old.map_or("(absent)".into(), |old| old.reason.to_string());
            verdicts
                .row(if new.accepted { GOOD } else { BAD }, [key, &was, &new.reason, &new.message]);
        }
        compare_routes(key, old.map_or(&[], |old| &old.routes), &new.routes, &mut routes);
        warn(old, new, &mut warnings);
    }
    [verdicts, routes, warnings]
}

fn compare_routes(policy: &Key, old: &[PlannedRoute], new: &[PlannedRoute], table: &mut Table) {
    let mut row = |style, sign: &str, it: &PlannedRoute| {
        let until = it.valid_until.map_or("-".into(), |time| time.to_string());
        table.row_of(style, chain!([sign.into()], route_cells(policy, it), [until]));
    };
    for pair in old
        .iter()
        .merge_join_by(new, |old, new| (&old.consumer, old.kind).cmp(&(&new.consumer, new.kind)))
    {
        if matches!(pair, EitherOrBoth::Both(old, new) if old == new) {
            continue;
        }
        let (old, new) = pair.left_and_right();
        old.into_iter().for_each(|old| row(BAD, "-", old));
        new.into_iter().for_each(|new| row(GOOD, "+", new));
    }
}

fn warn(old: Option<&PolicyPlan>, new: &PolicyPlan, warnings: &mut Table) {
    let key = &new.policy;
    let rivals = new
        .conflicts_with
        .iter()
        .filter(|rival| old.is_none_or(|old| !old.conflicts_with.contains(rival)))
        .join(", ");
    if !rivals.is_empty() {
        warnings.row(
            DOUBTFUL,
            [&format!(
                "warning: {key} would be in conflict with {rivals}, and have no routes on any node"
            )],
        );
    }
    let known: HashSet<_> =
        old.iter().flat_map(|old| &old.unserved).map(|it| &it.consumer).collect();
    for unserved in new.unserved.iter().filter(|unserved| !known.contains(&unserved.consumer)) {
        warnings.row(
            DOUBTFUL,
            [&format!(
                "warning: {key} would leave {} unserved: {}",
                unserved.consumer, unserved.reason
            )],
        );
    }
}
