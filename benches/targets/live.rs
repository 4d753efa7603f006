//! The small and the large cell: one real agent against a real API server.

use std::fs;
use std::process::Command;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use itertools::Itertools;
use lab::objects::{API_VERSION, KINDS, Object};
use lab::{Agent, Background, Metrics, Node, until};
use serde_json::Value;

use crate::report::{Report, Samples, mebibytes, milliseconds};
use crate::site::Site;
use crate::{cell, churn};

/// The rows that both cells have. Returns the agent, which has seen nothing but the cell's churn,
/// and the floor.
fn under_churn(site: &Site, report: &mut Report) -> (Agent, Samples) {
    let (name, churn) = (site.shape.name, site.churn());
    let bare = site.bare_floor();
    let result = format!("p50 {:.2} ms, p99 {:.2} ms", bare.median(), bare.percentile(99));
    report.note(&format!("The floor with no agent, {name}"), result);
    drop(churn);

    let (agent, _churn) = (site.start_agent("exact"), site.churn());
    let events = || agent.metric("serviceroute_events_total");
    let (before, started) = (events(), Instant::now());
    let (floor, answer) = site.first_answers();
    // Each sample creates, readies and deletes a consumer.
    let others = events() - before - 3.0 * floor.0.len() as f64;
    let rates = [others / started.elapsed().as_secs_f64(), site.shape.churn as f64];
    report.at_least(&format!("The churn that was kept up, {name}"), 0.9, rates, "writes/s");
    for (percent, limit) in [(50, if name == "small" { 1.15 } else { 1.2 }), (99, 2.0)] {
        let measure = format!("First answer against the floor, {name}, p{percent}");
        report.at_most(&measure, limit, [&answer, &floor].map(|it| it.percentile(percent)), "ms");
    }
    (agent, floor)
}

/// The peak resident memory, and that of the kernel's maps.
pub fn memory(agent: &Agent, node: &Node) -> [f64; 2] {
    let files = fs::read_dir(format!("/proc/{}/fdinfo", agent.process.id())).unwrap();
    let open = files.filter_map(|file| fs::read_to_string(file.ok()?.path()).ok());
    // The agent does not keep every map open, and the programs name them all.
    let programs = open.filter_map(|text| {
        Some(text.lines().find_map(|it| it.strip_prefix("prog_id:"))?.trim().to_owned())
    });
    let show = |kind, id: &str| -> Value {
        serde_json::from_str(&lab::run(
            Command::new("bpftool").args(["--json", kind, "show", "id", id]),
        ))
        .unwrap()
    };
    let ids = |list: &Value| list.as_array().unwrap().iter().map(Value::to_string).collect_vec();
    let named = programs.flat_map(|id| ids(&show("prog", &id)["map_ids"]));
    // Those that grow are in slots, and pinned.
    let pins = fs::read_dir(node.pin_dir()).unwrap().map(|folder| folder.unwrap().path());
    let pins = pins
        .filter(|folder| folder.join("settings").exists())
        .flat_map(|folder| fs::read_dir(folder).unwrap());
    let pinned = pins.filter_map(|pin| {
        Some(aya::maps::MapInfo::from_pin(pin.ok()?.path()).ok()?.id().to_string())
    });
    let maps = named.chain(pinned).unique();
    let bytes: u64 = maps.map(|id| show("map", &id)["bytes_memlock"].as_u64().unwrap()).sum();
    [agent.process.status("VmHWM"), bytes / 1024].map(mebibytes)
}

pub fn small(report: &mut Report) {
    let site = Site::build(cell::SMALL, report);
    let (agent, _) = under_churn(&site, report);
    let [peak, maps] = memory(&agent, &site.node);
    report.row(
        "Peak resident memory, small",
        "at most 24 MiB",
        format!("{peak:.1} MiB"),
        Some(peak <= 24.0),
    );
    report.note("Kernel map memory, small", format!("{maps:.1} MiB"));
    reconciles_per_event(&site, &agent, report);
}

pub fn large(report: &mut Report) {
    let site = Site::build(cell::LARGE, report);
    let ((agent, floor), started) = (under_churn(&site, report), Instant::now());
    let resident = || mebibytes(agent.process.status("VmRSS"));
    let (before, length) = (resident(), Duration::from_secs(report.scaled(600) as u64));
    idle(&site, &agent, report);
    {
        let _churn = site.churn();
        let (own_floor, answer) = site.replacements(&agent);
        let measure = "The shared resolver's replacement against the floor, large, p50";
        report.at_most(measure, 2.0, [answer.median(), floor.median()], "ms");
        report.note(
            "The floor during those replacements",
            format!("p50 {:.2} ms", own_floor.median()),
        );
        flapping(&site, &floor, report);
        report.progress("  soaking");
        sleep(length.saturating_sub(started.elapsed()));
        let measure = format!("Resident memory after {length:?} of all that, against before");
        report.at_most(&measure, 1.05, [resident(), before], "MiB");
    }
    let [peak, maps] = memory(&agent, &site.node);
    let result = format!("{:.1} MiB ({peak:.1} and {maps:.1})", peak + maps);
    report.row(
        "Peak resident memory plus kernel maps, large",
        "at most 60 MiB",
        result,
        Some(peak + maps <= 60.0),
    );
    drop(agent);
    modes(&site, report);
    start_to_ready(&site, report);
    only_resolver(&site, report);
}

/// This node then has the producer's half of every route in the cell.
fn only_resolver(site: &Site, report: &mut Report) {
    site.shape.resolvers().skip(1).for_each(|resolver| site.lab.api.delete(&resolver));
    site.node.netns.ip(&format!("route add {}::/48 via fd99::2", lab::objects::LOCATOR));
    let agent = site.lab.agent(&site.node).as_shipped().start();
    let routes = agent.metric(r#"serviceroute_routes{installed="true"}"#);
    let [peak, _] = memory(&agent, &site.node);
    let measure = "Peak resident memory, the large cell's only resolver node";
    report.row(
        measure,
        "at most 64 MiB",
        format!("{peak:.1} MiB, with {routes} routes"),
        Some(peak <= 64.0),
    );
}

fn reconciles(agent: &Agent) -> f64 {
    until(|| agent.public.metrics(), |it| it.sum("workqueue_depth") == 0.0)
        .sum(r#"controller_runtime_reconcile_total{controller="serviceroutepolicy"}"#)
}

fn reconciles_per_event(site: &Site, agent: &Agent, report: &mut Report) {
    const EVENTS: usize = 100;
    sleep(Duration::from_secs(1));
    let before = reconciles(agent);
    for number in 0..EVENTS {
        let tenant = cell::vpc(number % site.shape.tenants());
        site.lab.api.apply(&cell::consumer(
            &format!("x{number}"),
            &tenant,
            &cell::node(number % site.shape.nodes),
        ));
    }
    sleep(Duration::from_secs(1));
    let each = (reconciles(agent) - before) / EVENTS as f64;
    report.row(
        "Reconciles per consumer event",
        "2, the policies that select it",
        format!("{each}"),
        Some(each == 2.0),
    );
}

fn idle(site: &Site, agent: &Agent, report: &mut Report) {
    let _acknowledgments = churn::acknowledgments(&site.lab.api, site.shape, &site.policies);
    sleep(Duration::from_secs(1));
    let read = || (reconciles(agent), agent.metric("serviceroute_events_total"));
    let (before, length) = (read(), Duration::from_secs(report.scaled(60) as u64));
    sleep(length);
    let (reconciles, events) = (read().0 - before.0, read().1 - before.1);
    report.row(
        &format!("Reconciles in an idle {length:?} with renewals"),
        "0",
        format!("{reconciles}, for {events} events"),
        Some(reconciles == 0.0),
    );
}

/// A busy agent raises the floor, so this is judged against the ordinary one.
fn flapping(site: &Site, floor: &Samples, report: &mut Report) {
    let flaps = churn::flapping(&site.lab.api, &site.flapper);
    let (_, answer) = site.first_answers();
    let measure =
        "First answer while a shared producer flaps, against the ordinary floor, large, p99";
    report.at_most(measure, 5.0, [&answer, floor].map(|it| it.percentile(99)), "ms");
    drop(flaps);
    site.lab.api.set_status(&site.flapper.clone().not_ready());
}

fn modes(site: &Site, report: &mut Report) {
    let waits = ["exact", "conservative", "all"].map(|mode| {
        let (agent, _churn, _policies) =
            (site.start_agent(mode), site.churn(), churn::new_policies(&site.lab.api));
        let (before, http) = (agent.public.metrics(), agent.public.clone());
        let scraper = Background::spawn(move |is_running| {
            let scrape = || {
                (
                    sleep(Duration::from_millis(fastrand::u64(200..400))),
                    http.metrics().sum("workqueue_depth"),
                )
                    .1
            };
            std::iter::repeat_with(scrape).take_while(|_| is_running()).collect::<Samples>()
        });
        let (_, answer) = site.first_answers();
        let (depth, after) = (scraper.finish().median(), agent.public.metrics());
        let [p50, p99] = [0.5, 0.99].map(|share| queue_wait(&before, &after, share));
        let result = format!(
            "p50 {p50:.2} ms, p99 {p99:.2} ms, median depth {depth}; first answer p50 {:.1} ms",
            answer.median()
        );
        let target = if mode == "exact" { "median depth 0" } else { "report" };
        report.row(
            &format!("Queue wait, `{mode}`"),
            target,
            result,
            (mode == "exact").then_some(depth == 0.0),
        );
        p99
    });
    report.at_least("Queue wait p99, `all` against `exact`", 10.0, [waits[2], waits[0]], "ms");
}

/// In milliseconds, interpolated within a bucket as Prometheus does.
fn queue_wait(before: &Metrics, after: &Metrics, share: f64) -> f64 {
    const NAME: &str = "workqueue_queue_duration_seconds_bucket";
    let bound = |labels: &str| {
        labels.split("le=\"").nth(1).unwrap().split('"').next().unwrap().parse::<f64>().unwrap()
    };
    let buckets = after
        .series(NAME)
        .zip(before.series(NAME))
        .filter(|((labels, _), _)| labels.contains("serviceroutepolicy"))
        .map(|((labels, now), (_, then))| (bound(labels), now - then));
    let buckets = [(0.0, 0.0)].into_iter().chain(buckets).collect_vec();
    let rank = share * buckets[buckets.len() - 1].1;
    let ((low, below), (high, within)) =
        buckets.into_iter().tuple_windows().find(|(_, (_, count))| *count >= rank).unwrap();
    1e3 * (low + (high - low) * (rank - below) / (within - below))
}

/// A restart, which finds its interfaces hooked. The bare list reads all kinds at once, as the agent does.
fn start_to_ready(site: &Site, report: &mut Report) {
    let api = &site.lab.api;
    let list = |kind| {
        let mut next = String::new();
        loop {
            let page = api
                .text(
                    "GET",
                    &format!("{}?limit=500&continue={next}", Object::collection(API_VERSION, kind)),
                    None,
                )
                .unwrap();
            match page.rsplit_once(r#""continue":""#).and_then(|(_, rest)| rest.split('"').next()) {
                Some(token) if !token.is_empty() => next = token.into(),
                _ => break,
            }
        }
    };
    let restart = || {
        let (started, agent) = (Instant::now(), site.lab.agent(&site.node).as_shipped().spawn());
        while agent.public.get("/readyz").0 != 200 {
            sleep(Duration::from_millis(10));
        }
        milliseconds(started.elapsed())
    };
    let bare = || {
        let started = Instant::now();
        thread::scope(|scope| drop(KINDS.map(|kind| scope.spawn(move || list(kind)))));
        milliseconds(started.elapsed())
    };
    let (ours, baseline): (Vec<_>, Vec<_>) = (0..3).map(|_| (restart(), bare())).unzip();
    report.at_most(
        "Restart to ready against a bare paged list, large",
        1.5,
        [ours, baseline].map(|it| Samples::from_iter(it).median()),
        "ms",
    );
}
