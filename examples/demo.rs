//! A real control plane, two nodes and two tenants: `cargo run --example demo`.

use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use itertools::Itertools;
use lab::objects::{Object, attachment, endpoint, policy, router, vrf};
use lab::{Agent, Family::V6, Lab, Node, Tenant, Workload, dns, eventually, until};

/// Without root there is no node, and the agent only plans.
struct Site {
    name: &'static str,
    agent: Agent,
    node: Option<Node>,
}

fn main() -> ExitCode {
    // The lab runs this same program as the agent, which spares the demo a second build.
    if std::env::args().nth(1).as_deref() == Some("run") {
        return serviceroute::main();
    }
    println!("Starting etcd, kube-apiserver and an agent on each of two nodes.");
    let has_root = lab::can_isolate();
    if !has_root {
        println!("This is not root, so the agents run with --dry-run and no packet is sent.");
    }
    let lab = Lab::start(std::env::current_exe().unwrap());
    let sites = [("node-a", 1), ("node-b", 2)].map(|(name, id)| {
        lab.api.apply_all([router(name, id), vrf(&lab::resolvers_vpc(), name)]);
        let node = has_root.then(|| lab.node(name));
        let agent = node.as_ref().map_or_else(|| lab.dry_run(name), |node| lab.agent(node)).start();
        Site { name, agent, node }
    });

    let [blue, green] = [lab.tenant("blue", 1, V6), lab.tenant("green", 2, V6)];
    let _resolver =
        sites[0].node.as_ref().map(|node| lab.resolver(node, "resolver", &[&blue, &green]));
    lab.api.apply(&attachment("resolver", &lab::resolvers_vpc(), "node-a").resolver());
    for site in &sites {
        until(
            || site.agent.policies(),
            |all| all.iter().filter(|it| it["accepted"] == true).count() == 4,
        );
    }
    println!("\nTenants blue and green have two policies each, and share a resolver on node-a.");
    println!("Every workload has the address fd00::2 and dials {}.\n", V6.frontend());

    let first = start_workload(&lab, &sites[0], &blue, "web-1");
    let _others = [
        start_workload(&lab, &sites[0], &green, "web-1"),
        start_workload(&lab, &sites[1], &blue, "web-2"),
    ];

    let other = lab.api.apply(&endpoint("blue/other", V6.service(3)));
    let rival = policy("rival", &other).frontend(&blue.vpc, blue.frontend);
    println!("A new policy, blue/rival, claims the same address and port for blue's workloads.");
    show_verdict(&sites[0], &blue, "ConflictingPolicies", first.as_ref(), || {
        drop(lab.api.apply(&rival))
    });
    println!("blue/rival is deleted.");
    show_verdict(&sites[0], &blue, "Accepted", first.as_ref(), || lab.api.delete(&rival));
    ExitCode::SUCCESS
}

fn start_workload(lab: &Lab, site: &Site, tenant: &Tenant, name: &str) -> Option<Workload> {
    let attachment = attachment(name, &tenant.vpc, site.name).consumer();
    let workload = site.node.as_ref().map(|node| node.workload(&attachment));
    lab.api.apply_all([vrf(&tenant.vpc, site.name), attachment.clone().not_ready()]);
    println!("{} becomes ready on {}.", attachment.key(), site.name);

    show_requeues(site, || {
        let (api, started) = (&lab.api, Instant::now());
        thread::scope(|scope| {
            scope.spawn(|| api.set_status(&attachment));
            let outcome = match &workload {
                Some(workload) => first_answer(workload),
                None => planned_route(site, &attachment),
            };
            println!("  after {:.1?}: {outcome}", started.elapsed());
        });
    });
    workload
}

fn first_answer(workload: &Workload) -> String {
    let (socket, question) = (workload.udp(0, V6.frontend()), dns::question(dns::WHOAMI));
    socket.set_nonblocking(true).unwrap();
    let started = Instant::now();
    while socket.peek(&mut [0]).is_err() {
        assert!(started.elapsed() < lab::PATIENCE, "no answer came");
        socket.send(&question).unwrap();
        thread::sleep(std::time::Duration::from_micros(250));
    }
    let answer = workload.ask(V6.frontend());
    format!("its first DNS answer, from {} at {}", answer.producer, answer.service)
}

fn planned_route(site: &Site, attachment: &Object) -> String {
    let find = || site.agent.routes().into_iter().find(|it| it["consumer"] == attachment.key());
    let route = eventually(|| find().ok_or("it has no route"));
    format!("a {} route to {} is planned", text(&route["kind"]), text(&route["service"]))
}

fn show_verdict(
    site: &Site,
    tenant: &Tenant,
    reason: &str,
    workload: Option<&Workload>,
    change: impl FnOnce(),
) {
    show_requeues(site, || {
        change();
        let policy = until(|| site.agent.policy(&tenant.policies[0]), |it| it["reason"] == reason);
        println!("  {} is {reason}: {}", text(&policy["policy"]), text(&policy["message"]));
        if let Some(workload) = workload {
            let outcome =
                if workload.try_ask(tenant.frontend).is_ok() { "an answer" } else { "no answer" };
            println!("  blue/web-1 gets {outcome}");
        }
    });
}

/// From the agent's debug log.
fn show_requeues(site: &Site, action: impl FnOnce()) {
    let requeues = || site.agent.process.logged("requeued");
    let before = requeues().len();
    action();
    let policies = requeues()[before..]
        .iter()
        .map(|it| text(&it["policy"]).to_owned())
        .sorted()
        .dedup()
        .join(", ");
    println!("  requeued: {policies}\n");
}

fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}
