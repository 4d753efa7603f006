//! The cost of one consumer event in process: decode, map, and reconcile.

use std::time::Instant;

use itertools::Itertools;
use lab::objects::Object;
use serde_json::{Value, json};
use serviceroute::{Key, Replay};

use crate::cell::{self, HERE, HUGE, LARGE, Shape};
use crate::report::{Report, Samples, mebibytes};

/// One tenant, whose two policies have all the consumers, on one node.
const fn single(name: &'static str, consumers: usize) -> Shape {
    Shape { name, policies: 6, attachments: consumers + 1, nodes: 1, churn: 0 }
}

const SHAPES: [Shape; 4] = [LARGE, HUGE, single("few", 100), single("many", 20_000)];

pub fn run(report: &mut Report) {
    let [large, huge, few, many] =
        SHAPES.map(|shape| crate::child(&format!("replay:{}", shape.name)));
    let pair = |field: &str, ours: &Value, baseline: &Value| {
        [ours, baseline].map(|it| it[field].as_f64().unwrap())
    };
    report.at_most(
        "CPU per consumer event, huge against large",
        2.0,
        pair("event", &huge, &large),
        "µs",
    );
    report.at_most(
        "CPU per consumer event, 20,000 consumers against 100",
        2.0,
        pair("event", &many, &few),
        "µs",
    );
    let peak = huge["peak"].as_f64().unwrap();
    report.row(
        "Peak resident memory, huge, in process",
        "at most 640 MiB",
        format!("{peak:.0} MiB"),
        Some(peak <= 640.0),
    );
}

pub fn in_process(name: &str) -> Value {
    let shape = SHAPES.into_iter().find(|shape| shape.name == name).unwrap();
    let mut replay = Replay::new(HERE);
    let encode = |object: Object| {
        let object = object.set("/metadata/uid", format!("{:036x}", fastrand::u128(..)));
        (object.kind().to_owned(), Key::new(object.namespace(), object.name()), object.to_string())
    };
    let tenants = (0..shape.tenants()).flat_map(|tenant| {
        let vpc = cell::vpc(tenant);
        cell::endpoints(tenant)
            .into_iter()
            .flat_map(move |endpoint| [cell::policy(&endpoint, &vpc), endpoint])
    });
    for (kind, key, json) in tenants
        .chain(shape.resolvers())
        .chain(shape.consumers())
        .chain(shape.platform())
        .map(encode)
    {
        replay.apply(&kind, &key, Some(&json)).unwrap();
    }
    for vpc in (0..shape.tenants()).map(cell::vpc) {
        replay
            .apply("VPC", &Key::new(vpc.namespace(), vpc.name()), Some(&vpc.to_string()))
            .unwrap();
    }
    replay.start();
    let peak = mebibytes(lab::process_status(std::process::id(), "VmHWM"));

    // Each is on this node, which is the dearer case, and comes and goes.
    let round = |_| {
        let newcomer = |number| {
            cell::consumer(
                &format!("new{number}"),
                &cell::vpc(fastrand::usize(..shape.tenants())),
                HERE,
            )
        };
        let events = (0..2_000).map(newcomer).map(encode).collect_vec();
        let started = Instant::now();
        for (kind, key, json) in &events {
            for version in [Some(json.as_str()), None] {
                assert_eq!(replay.apply(kind, key, version).unwrap(), 2);
            }
        }
        started.elapsed().as_secs_f64() * 1e6 / (2 * events.len()) as f64
    };
    json!({"event": (0..15).map(round).collect::<Samples>().median(), "peak": peak})
}
