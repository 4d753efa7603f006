//! A quiet tenant's first answer, right behind the costliest events that a huge tenant can cause.

use std::thread::sleep;
use std::time::Duration;

use itertools::Itertools;
use lab::objects::{self, API_VERSION, Object, attachment, endpoint, policy};
use lab::{Agent, Family::V6, Lab, Node, Tenant, Workload};

use crate::cell::{HERE, node};
use crate::report::{Report, Samples, mebibytes};
use crate::{BINARY, first_answer, site};

const NODES: usize = 100;
/// After each event, one after another.
const NEWCOMERS: usize = 5;

struct Scene<'a> {
    lab: &'a Lab,
    node: &'a Node,
    quiet: Tenant,
    newcomers: Vec<Workload>,
}

pub fn run(report: &mut Report) {
    report.progress("  writing the cell");
    let lab = Lab::start(BINARY);
    let (here, consumers) = (lab.node(HERE), report.scaled(20_000));
    let quiet = lab.tenant("quiet", 1, V6);
    let _resolver = lab.resolver(&here, "resolver", &[&quiet]);
    let newcomers = (0..NEWCOMERS).map(|number| here.workload(&newcomer(&quiet, number))).collect();
    let scene = Scene { lab: &lab, node: &here, quiet, newcomers };

    // The huge tenant's consumers are on the first hundred nodes. Its Spread producers are on
    // another hundred, and on ours.
    let huge = lab.api.apply(&objects::vpc("huge/main", "2"));
    let consumer = |number: usize| {
        let consumer = attachment(&format!("w{number}"), &huge, &node(number % NODES)).consumer();
        consumer
            .label("shard", &(number / 10).to_string())
            .label("tenth", &(number / NODES % 10).to_string())
    };
    let producer = |role: &str, number: usize, at: usize| {
        attachment(&format!("{role}{number}"), &lab::resolvers_vpc(), &node(at))
            .resolver()
            .label("role", role)
    };
    let spread =
        (0..10 * NODES).map(|it| producer("s", it, if it < 10 { 0 } else { NODES + it / 10 }));
    let singles = [producer("n", 0, 0), producer("n", 1, 0)];
    let local = (0..consumers)
        .step_by(NODES)
        .map(consumer)
        .chain(spread.clone().take(10))
        .chain(singles.clone());
    site::add_interfaces(&here, local.map(|it| it.host_interface().into()));
    let router = |at: usize| objects::router(&node(at), at as u16 + 1);
    let fabric = (0..2 * NODES).flat_map(|at| {
        [router(at), objects::vrf(&huge, &node(at)), objects::vrf(&lab::resolvers_vpc(), &node(at))]
    });
    site::apply_all(
        &lab,
        (0..consumers).map(consumer).chain(spread).chain(singles.clone()).chain(fabric),
    );
    here.netns.ip(&format!("route add {}::/48 via fd99::2", objects::LOCATOR));
    let [wide, narrow] = [("s", 2), ("n", 3)].map(|(role, number)| {
        endpoint(&format!("huge/{role}"), V6.service(number)).selecting("role", role)
    });
    let [wide, narrow] = [wide.spread(8080), narrow].map(|it| lab.api.apply(&it));

    let toggle = |object: &Object, round: usize| match round % 2 {
        0 => lab.api.delete(object),
        _ => drop(lab.api.apply(object)),
    };
    let policies = lab.api.apply(&policy("wide", &wide).pinned(&huge));
    let agent = scene.start_agent(&[]);
    scene.behind(
        report,
        &agent,
        "a BGPRouter, under 1,000 Spread producers and 20,000 remote consumers",
        |round| toggle(&router(NODES + 1), round),
    );
    scene.behind(report, &agent, "that policy itself", |round| toggle(&policies, round));
    lab.api.delete(&policies);

    let shard = |number: usize| {
        policy(&format!("narrow-{number}"), &narrow)
            .pinned(&huge)
            .selecting("shard", &number.to_string())
    };
    site::apply_all(&lab, (0..consumers / 10).map(shard));
    scene.behind(report, &agent, "a producer of 2,000 policies in one VPC of 20,000", |round| {
        toggle(&singles[0], round)
    });
    scene.behind(report, &agent, "a request for those 20,000 routes", |_| {
        let admin = agent.admin.clone();
        std::thread::spawn(move || admin.get("/routes"));
    });
    scene.acknowledge_behind_a_backlog(report, &singles[0]);
    report.note(
        "Peak resident memory in those shapes",
        format!("{:.0} MiB", mebibytes(agent.process.status("VmHWM"))),
    );
    drop(agent);

    // With the map full there is no first answer to time.
    let agent = scene.start_agent(&["--max-routes=1000"]);
    let extra = consumer(1).set("/metadata/name", "extra");
    let work = || agent.metric("workqueue_work_duration_seconds_sum");
    let before = work();
    (1..=100).for_each(|round| toggle(&extra, round));
    let each = (work() - before) * 1e3 / 100.0;
    report.row(
        "Work for a consumer's event with the routes map full, retries included",
        "at most 50 ms",
        format!("{each:.2} ms"),
        Some(each <= 50.0),
    );
    drop(agent);
    lab.api
        .request(
            "DELETE",
            &format!("/apis/{API_VERSION}/namespaces/huge/serviceroutepolicies"),
            None,
        )
        .unwrap();

    let copy = |number: usize| {
        policy(&format!("copy-{number}"), &narrow).pinned(&huge).selecting("tenth", "0")
    };
    site::apply_all(&lab, (0..200).map(copy));
    lab.api.patch(&narrow, "", serde_json::json!({"spec": {"deliveryMode": "NodeLocal"}}));
    let agent = scene.start_agent(&[]);
    scene.behind(
        report,
        &agent,
        "one more of 200 copies of a policy over 2,000 consumers",
        |round| toggle(&copy(200), round + 1),
    );
    let rival = copy(201).frontend(&huge, V6.service(3));
    scene.behind(report, &agent, "a policy that conflicts with them all", |round| {
        toggle(&rival, round + 1)
    });
}

fn newcomer(tenant: &Tenant, number: usize) -> Object {
    attachment(&format!("new{number}"), &tenant.vpc, HERE).consumer()
}

impl Scene<'_> {
    fn start_agent(&self, flags: &[&str]) -> Agent {
        flags
            .iter()
            .fold(self.lab.agent(self.node).as_shipped(), |agent, flag| agent.flag(flag))
            .start()
    }

    /// `event` is given the number of its round, so that it can go back and forth.
    fn behind(&self, report: &mut Report, agent: &Agent, name: &str, event: impl Fn(usize)) {
        let api = &self.lab.api;
        let watcher = first_answer::bare_watcher(
            api,
            &format!("/apis/{API_VERSION}/namespaces/quiet/vpcattachments"),
        );
        let attachments = (0..NEWCOMERS)
            .map(|it| newcomer(&self.quiet, it).set("/status/podName", first_answer::MARK))
            .collect_vec();
        let round = |round| {
            api.apply_all(attachments.iter().map(|it| it.clone().without("/status")));
            lab::until_eq(|| agent.metric("workqueue_depth"), 0.0);
            event(round);
            let time = |(attachment, workload)| {
                first_answer::time(&watcher, (workload, V6.frontend(), "resolver"), || {
                    api.set_status(attachment)
                })
                .1
            };
            let times = attachments.iter().zip(&self.newcomers).map(time).collect_vec();
            attachments.iter().for_each(|it| api.delete(it));
            sleep(Duration::from_millis(300));
            times
        };
        let times: Samples = (0..4).flat_map(round).collect();
        let result = format!("worst {:.1} ms, p50 {:.1} ms", times.percentile(100), times.median());
        report.row(
            &format!("A quiet tenant's first answer behind {name}"),
            "at most 50 ms",
            result,
            Some(times.percentile(100) <= 50.0),
        );
    }

    fn acknowledge_behind_a_backlog(&self, report: &mut Report, resolver: &Object) {
        let api = &self.lab.api;
        api.apply(&newcomer(&self.quiet, 0));
        api.delete(resolver);
        let started = std::time::Instant::now();
        let late = api.apply(&policy("late", &self.quiet.endpoints[0]).pinned(&self.quiet.vpc));
        lab::until_eq(|| api.get(&late)["status"]["nodes"][0]["ready"].clone(), true);
        let took = started.elapsed().as_secs_f64();
        let measure = "A new policy's acknowledgment, behind a resolver's replacement under 2,000";
        report.row(measure, "at most 2 s", format!("{took:.2} s"), Some(took <= 2.0));
        [&late, &newcomer(&self.quiet, 0)].into_iter().for_each(|it| api.delete(it));
    }
}
