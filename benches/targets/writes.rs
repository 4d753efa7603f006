//! How many API writes one change of a policy costs, with twenty agents watching.

use std::thread::sleep;
use std::time::Duration;

use itertools::Itertools;
use lab::{Family::V6, Lab};

use crate::BINARY;
use crate::cell::{self, LARGE, SPREAD_TENANTS};
use crate::report::Report;

const AGENTS: usize = 20;
const NODES_WITH_ROUTES: usize = 5;

pub fn run(report: &mut Report) {
    let lab = Lab::start(BINARY);
    let blue = lab.tenant("blue", 1, V6);
    let nodes = (0..AGENTS).map(|number| lab.node(&cell::node(number))).collect_vec();
    let populate = |(number, node)| {
        [
            lab.resolver(node, &format!("r{number}"), &[]),
            lab.consumer(node, &format!("w{number}"), &blue),
        ]
    };
    let _workloads = nodes[..NODES_WITH_ROUTES].iter().enumerate().map(populate).collect_vec();
    let agents = nodes.iter().map(|node| lab.agent(node).as_shipped().start()).collect_vec();
    let attempts = || {
        sleep(Duration::from_secs(3));
        let total = |kind| {
            agents
                .iter()
                .map(|it| {
                    it.metric(&format!(r#"serviceroute_status_writes_total{{kind="{kind}"}}"#))
                })
                .sum::<f64>()
        };
        ["condition", "acknowledgment"].map(total)
    };

    let (before, changes) = (attempts(), report.scaled(10));
    let change = |number| {
        lab.api.apply(
            &blue.policies[0]
                .clone()
                .set("/spec/frontend/address", format!("fd53::{}", number + 1)),
        );
        attempts()
    };
    let after = (0..changes).fold(before, |_, number| change(number));
    let [conditions, acknowledgments] =
        [0, 1].map(|kind| (after[kind] - before[kind]) / changes as f64);
    report.row(
        "API writes per policy change, 20 agents, failed attempts included",
        &format!("about 1, plus {NODES_WITH_ROUTES} for the nodes with routes"),
        format!("{conditions:.1} for `Accepted`, plus {acknowledgments:.1}"),
        Some(conditions < 1.5 && acknowledgments < 1.5 * NODES_WITH_ROUTES as f64),
    );

    // An acknowledgment is renewed after 5/8 of its ten minutes on average, and a report every 15 s.
    let acknowledgments = (2 * LARGE.presences().len()) as f64 / 375.0;
    let reports = (2 * SPREAD_TENANTS * LARGE.nodes) as f64 / 15.0;
    let result = format!("{acknowledgments:.0} acknowledgments and {reports:.0} reports");
    report.note("Idle writes a second, whole large cell, calculated", result);
}
