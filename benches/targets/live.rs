//! The small and the large cell: one real agent against a real API server.

use std::fs;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use itertools::Itertools;
use lab::objects::{API_VERSION, KINDS, Object};
use lab::{Agent, Background, Metrics, until};

use crate::report::{Report, Samples, mebibytes, milliseconds};
use crate::site::Site;
use crate::{cell, churn};

/// The rows that both cells have. Returns the agent, which has seen nothing but the cell's churn.
fn under_churn(site: &Site, report: &mut Report) -> Agent {
    let (agent, name) = (site.start_agent("exact"), site.shape.name);
    let _churn = site.churn();
    let (floor, answer) = site.first_answers();
    for percent in [50, 99] {
        let measure = format!("First answer against the floor, {name}, p{percent}");
        report.at_most(&measure, 2.0, [&answer, &floor].map(|it| it.percentile(percent)), "ms");
    }
    report.first_answer = Some(answer);
    agent
}

fn memory(report: &mut Report, agent: &Agent, name: &str, limit: f64) {
    let peak = mebibytes(agent.process.status("VmHWM"));
    report.row(
        &format!("Peak resident memory, {name}"),
        &format!("at most {limit} MiB"),
        format!("{peak:.1} MiB"),
        Some(peak <= limit),
    );

    let files = fs::read_dir(format!("/proc/{}/fdinfo", agent.process.id())).unwrap();
    let maps = files.filter_map(|file| {
        let text = fs::read_to_string(file.ok()?.path()).ok()?;
        let field = |name| {
            text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
        };
        field("map_id:").zip(field("memlock:"))
    });
    let bytes: u64 = maps.unique_by(|(id, _)| *id).map(|(_, bytes)| bytes).sum();
    report
        .note(&format!("Kernel map memory, {name}"), format!("{:.1} MiB", mebibytes(bytes / 1024)));
}

pub fn small(report: &mut Report) {
    let site = Site::build(cell::SMALL, report);
    let agent = under_churn(&site, report);
    memory(report, &agent, "small", 24.0);
    reconciles_per_event(&site, &agent, report);
}

pub fn large(report: &mut Report) {
    let site = Site::build(cell::LARGE, report);
    let (agent, started) = (under_churn(&site, report), Instant::now());
    {
        report.progress("  soaking");
        let (_churn, resident) = (site.churn(), || mebibytes(agent.process.status("VmRSS")));
        let (before, length) = (resident(), Duration::from_secs(report.scaled(600) as u64));
        sleep(length.saturating_sub(started.elapsed()));
        report.at_most(
            &format!("Resident memory after {length:?} of churn, against before"),
            1.05,
            [resident(), before],
            "MiB",
        );
    }
    idle(&site, &agent, report);
    memory(report, &agent, "large", 64.0);
    drop(agent);

    flapping(&site, report);
    modes(&site, report);
    start_to_ready(&site, report);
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

fn flapping(site: &Site, report: &mut Report) {
    let (_agent, _churn) = (site.start_agent("exact"), site.churn());
    let flaps = churn::flapping(&site.lab.api, &site.flapper);
    let (floor, answer) = site.first_answers();
    report.at_most(
        "First answer while a shared producer flaps, large, p99",
        5.0,
        [&answer, &floor].map(|it| it.percentile(99)),
        "ms",
    );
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
        let (floor, answer) = site.first_answers();
        let (depth, after) = (scraper.finish().median(), agent.public.metrics());
        let [p50, p99] = [0.5, 0.99].map(|share| queue_wait(&before, &after, share));
        let result = format!("p50 {p50:.2} ms, p99 {p99:.2} ms, median depth {depth}");
        let target = if mode == "exact" { "median depth 0" } else { "report" };
        report.row(
            &format!("Queue wait, `{mode}`"),
            target,
            result,
            (mode == "exact").then_some(depth == 0.0),
        );
        report.curves.extend(
            (mode == "exact").then_some(("floor", floor)).into_iter().chain([(mode, answer)]),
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
    let (ours, baseline): (Vec<_>, Vec<_>) = (0..5).map(|_| (restart(), bare())).unzip();
    report.at_most(
        "Restart to ready against a bare paged list, large",
        1.5,
        [ours, baseline].map(|it| Samples::from_iter(it).median()),
        "ms",
    );
}
