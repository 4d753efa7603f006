//! `serviceroute diff`

use std::collections::HashSet;

use itertools::{EitherOrBoth, Itertools, chain};

use super::Exit;
use super::options::{Cluster, Input, namespace};
use super::output::{
    BAD, DOUBTFUL, GOOD, POD_ROUTE_COLUMNS, ROUTE_COLUMNS, Table, cut_short, pod_route_cells,
    print_tables, route_cells,
};
use crate::api::{Kind, Workloads};
use crate::model::Key;
use crate::offline::{Plan, Snapshot};
use crate::sources::attachments::plan::{PlannedRoute, PolicyPlan};
use crate::sources::pods::plan::PodRoute;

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
    let client = cluster.connect().await?;
    let manifests =
        args.input.load_files(args.namespace.as_deref().unwrap_or(client.default_namespace()))?;
    manifests.skipped().check(&client).await?;
    let granting = [(Kind::ROUTE, Workloads::Pods), (Kind::POLICY, Workloads::Attachments)];
    let wanted: Vec<_> = granting
        .into_iter()
        .filter(|(kind, _)| manifests.has(*kind))
        .map(|(_, workloads)| workloads)
        .collect();
    let (live, now) = (args.input.load_cluster(&client, &wanted).await?, args.input.now());
    let survey = |snapshot: &Snapshot| {
        let stores = snapshot.stores();
        (Plan::of(&stores, now), stores.pods.takeover_warnings())
    };
    let ((before, known), (after, takeovers)) =
        (survey(&live), survey(&live.after_applying(&manifests)?));
    let takeovers = takeovers.difference(&known).map(|takeover| format!("warning: {takeover}"));
    let of_sandboxes = [compare_confinement(&before, &after), listed(takeovers.collect())];
    let tables =
        chain!(compare_pods(&before, &after), of_sandboxes, compare(&before, &after)).collect_vec();
    print_tables(&tables, "No verdict or route would change.")?;
    Ok(if tables.iter().all(Table::is_empty) { Exit::Yes } else { Exit::No })
}

fn compare_pods(before: &Plan, after: &Plan) -> [Table; 3] {
    let mut verdicts = Table::new(&["ROUTE", "NOW", "AFTER", "MESSAGE"]);
    let mut routes = Table::new(&[&[""], &POD_ROUTE_COLUMNS[..], &["UNTIL"]].concat());
    let mut warnings = Vec::new();
    let pairs = before
        .cluster_service_routes
        .iter()
        .merge_join_by(&after.cluster_service_routes, |old, new| old.route.cmp(&new.route));
    for (old, new) in pairs.filter_map(|pair| Some((pair.clone().left(), pair.right()?))) {
        if old.is_none_or(|old| old.reason != new.reason) {
            let was = old.map_or("(absent)".into(), |old| old.reason.to_string());
            verdicts.row(
                if new.accepted { GOOD } else { BAD },
                [&new.route, &was, &new.reason, &new.message],
            );
        }
        let place = |route: &PodRoute| (route.consumer.clone(), route.target());
        let cells =
            |route: &PodRoute| (pod_route_cells(&new.route, route).into(), route.valid_until);
        compare_routes(old.map_or(&[], |old| &old.routes), &new.routes, place, cells, &mut routes);
        let known: HashSet<_> = old
            .iter()
            .flat_map(|old| &old.unserved)
            .map(|unserved| (&unserved.consumer, &unserved.dials))
            .collect();
        let refused = new
            .unserved
            .iter()
            .filter(|unserved| !known.contains(&(&unserved.consumer, &unserved.dials)));
        warnings.extend(refused.map(|unserved| {
            format!(
                "warning: {} would refuse {} at {}: {}",
                new.route, unserved.consumer, unserved.dials, unserved.message
            )
        }));
    }
    [verdicts, routes, listed(warnings)]
}

fn compare_confinement(before: &Plan, after: &Plan) -> Table {
    let mut table = Table::new(&["", "CONFINED POD", "NODE"]);
    for pair in before.confined_pods.iter().merge_join_by(&after.confined_pods, Ord::cmp) {
        match pair {
            EitherOrBoth::Left(old) => table.row(BAD, [&"-", &old.pod, &old.node]),
            EitherOrBoth::Right(new) => table.row(GOOD, [&"+", &new.pod, &new.node]),
            EitherOrBoth::Both(..) => {}
        }
    }
    table
}

fn compare(before: &Plan, after: &Plan) -> [Table; 3] {
    let mut verdicts = Table::new(&["POLICY", "NOW", "AFTER", "MESSAGE"]);
    let mut routes = Table::new(&[&[""], &ROUTE_COLUMNS[..], &["UNTIL"]].concat());
    let mut warnings = Vec::new();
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
        let place = |route: &PlannedRoute| (route.consumer.clone(), route.kind);
        let cells = |route: &PlannedRoute| (route_cells(key, route).into(), route.valid_until);
        compare_routes(old.map_or(&[], |old| &old.routes), &new.routes, place, cells, &mut routes);
        warn(old, new, &mut warnings);
    }
    [verdicts, routes, listed(warnings)]
}

fn listed(warnings: Vec<String>) -> Table {
    let mut lines = Table::new(&[]);
    cut_short(warnings).for_each(|warning| lines.row(DOUBTFUL, [&warning]));
    lines
}

/// Both lists are sorted by `place`. `cells` gives a route's row and its deadline.
fn compare_routes<R: PartialEq, P: Ord>(
    old: &[R],
    new: &[R],
    place: impl Fn(&R) -> P,
    cells: impl Fn(&R) -> (Vec<String>, Option<jiff::Timestamp>),
    table: &mut Table,
) {
    let mut row = |style, sign: &str, route: &R| {
        let (cells, until) = cells(route);
        table.row_of(
            style,
            chain!([sign.into()], cells, [until.map_or("-".into(), |time| time.to_string())]),
        );
    };
    for pair in old.iter().merge_join_by(new, |old, new| place(old).cmp(&place(new))) {
        if matches!(pair, EitherOrBoth::Both(old, new) if old == new) {
            continue;
        }
        let (old, new) = pair.left_and_right();
        old.into_iter().for_each(|old| row(BAD, "-", old));
        new.into_iter().for_each(|new| row(GOOD, "+", new));
    }
}

fn warn(old: Option<&PolicyPlan>, new: &PolicyPlan, warnings: &mut Vec<String>) {
    let key = &new.policy;
    let rivals = new
        .conflicts_with
        .iter()
        .filter(|rival| old.is_none_or(|old| old.conflicts_with.binary_search(rival).is_err()));
    let rivals = cut_short(rivals.map(Key::to_string).collect()).join(", ");
    if !rivals.is_empty() {
        warnings.push(format!(
            "warning: {key} would be in conflict with {rivals}, and have no routes on any node"
        ));
    }
    let known: HashSet<_> =
        old.iter().flat_map(|old| &old.unserved).map(|unserved| &unserved.consumer).collect();
    for unserved in new.unserved.iter().filter(|unserved| !known.contains(&unserved.consumer)) {
        warnings.push(format!(
            "warning: {key} would leave {} unserved: {}",
            unserved.consumer, unserved.reason
        ));
    }
}
