//! Cells too large for an API server: the cost of an event in process, and of planning from a file.

use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use itertools::Itertools;
use lab::objects::Object;
use nix::sys::resource::{UsageWho, getrusage};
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
    report.at_most(
        "CPU per producer event and policy that it affects, huge against large",
        2.0,
        pair("producer", &huge, &large),
        "µs",
    );
    for format in ["table", "json"] {
        let plan = crate::child(&format!("plan:{format}"));
        let sizes = ["peak", "input"].map(|field| plan[field].as_f64().unwrap());
        report.at_most(
            &format!("Peak memory of `plan -o {format}` against its input, huge"),
            3.0,
            sizes,
            "MiB",
        );
    }
    let peak = huge["peak"].as_f64().unwrap();
    report.row(
        "Peak resident memory, huge, in process",
        "at most 640 MiB",
        format!("{peak:.0} MiB"),
        Some(peak <= 640.0),
    );
}

fn objects(shape: Shape) -> impl Iterator<Item = Object> {
    let tenants = (0..shape.tenants()).flat_map(|tenant| {
        let vpc = cell::vpc(tenant);
        let [udp, tcp] = cell::endpoints(tenant);
        [cell::policy(&udp, &vpc), cell::policy(&tcp, &vpc), udp, tcp, vpc]
    });
    let identify = |object: Object| match object.kind() {
        "VPC" => object,
        _ => object.set("/metadata/uid", format!("{:036x}", fastrand::u128(..))),
    };
    tenants.chain(shape.resolvers()).chain(shape.consumers()).chain(shape.platform()).map(identify)
}

/// The huge cell, as one List in one file.
pub fn plan_from_a_file(format: &str) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = BufWriter::new(file.as_file());
    write!(
        writer,
        r#"{{"kind": "List", "items": [{}]}}"#,
        objects(HUGE).map(|it| it.0).format(",")
    )
    .unwrap();
    writer.flush().unwrap();
    let mut plan = Command::new(crate::BINARY);
    assert!(
        plan.args(["plan", "--strict", "-o", format, "-f"])
            .arg(file.path())
            .stdout(Stdio::null())
            .status()
            .unwrap()
            .success()
    );
    let peak = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() as u64;
    json!({"peak": mebibytes(peak), "input": mebibytes(file.as_file().metadata().unwrap().len() / 1024)})
}

pub fn in_process(name: &str) -> Value {
    let shape = SHAPES.into_iter().find(|shape| shape.name == name).unwrap();
    let mut replay = Replay::new(HERE);
    let encode = |object: Object| {
        (object.kind().to_owned(), Key::new(object.namespace(), object.name()), object.to_string())
    };
    for (kind, key, json) in objects(shape).map(encode) {
        replay.apply(&kind, &key, Some(&json)).unwrap();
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
    let event = (0..15).map(round).collect::<Samples>().median();

    // Another node's resolver, which all the policies share.
    let (kind, key, json) = encode(cell::resolver("spare", &cell::node(1)));
    let flap = |round: usize| {
        let started = Instant::now();
        replay.apply(&kind, &key, round.is_multiple_of(2).then_some(&json)).unwrap();
        started.elapsed().as_secs_f64() * 1e6 / shape.policies as f64
    };
    json!({"event": event, "producer": (0..10).map(flap).collect::<Samples>().median(), "peak": peak})
}
