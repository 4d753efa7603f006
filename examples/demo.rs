//! A real control plane and two nodes, with pods, a confined pod, and two tenants' VPCs: `cargo run --example demo`.

use std::io::Read;
use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use itertools::Itertools;
use lab::objects::{Object, attachment, endpoint, policy, router, vrf};
use lab::{
    Agent, Family::V4, Family::V6, Lab, Node, Tenant, Workload, builtin, dns, eventually, nri,
    pods, until,
};

/// Without root there is no node, and the agent only plans.
struct Site {
    name: &'static str,
    agent: Agent,
    node: Option<Node>,
}

fn main() -> ExitCode {
    // The lab runs this same program as the agent, which spares the demo a second build.
    if std::env::args().len() > 1 {
        return serviceroute::main();
    }
    println!("Starting etcd, kube-apiserver and an agent on each of two nodes.");
    let has_root = lab::can_isolate();
    if !has_root {
        println!("This is not root, so the agents run with --dry-run and no packet is sent.");
    }
    let lab = Lab::start(std::env::current_exe().unwrap());
    if has_root {
        show_pods(&lab)
    } else {
        plan_pods(&lab)
    }
    lab.reset();
    if has_root {
        show_confinement(&lab);
        lab.reset();
    }
    show_tenants(&lab, has_root);
    ExitCode::SUCCESS
}

fn apply_route(lab: &Lab) {
    println!(
        "\nOne ClusterServiceRoute leads the pods of namespace shop from {} to Service dns/resolver.\n",
        V4.frontend().ip()
    );
    let route = pods::route("dns", "dns/resolver")
        .set("/spec/from/namespaceSelector/matchLabels/tenant", "true");
    lab.api.apply_all([Object::new("v1", "Namespace", "shop").label("tenant", "true"), route]);
}

/// The demo plays the kubelet and the container runtime.
fn show_pods(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
    let resolver = lab.pod(&nodes[0], "dns/resolver-a").serving();
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    apply_route(lab);
    let mut agents = nodes.each_ref().map(|node| {
        let runtime = nri::Runtime::listen(lab.path("nri.sock"));
        let agent = lab.pod_agent(node).env("SERVICEROUTE_NRI_SOCKET", &runtime.socket).spawn();
        let plugin = runtime.accept(&[]);
        agent.public.wait_until_ready();
        (agent, plugin)
    });
    let _pods = [(0, "shop/web-1"), (1, "shop/web-2"), (1, "other/web")].map(|(node, key)| {
        let (pod, started) = (lab.starting_pod(&nodes[node], key, |pod| pod), Instant::now());
        agents[node].1.run(&pod.sandbox);
        println!(
            "Pod {key} starts on {}, after the agent has held it for {:.1?}.",
            nodes[node].name,
            started.elapsed()
        );
        match pod.try_ask(V4.frontend()) {
            Ok(answer) => println!(
                "  Its first query is answered by {} at {}.\n",
                answer.producer, answer.service
            ),
            Err(_) => println!("  Its first query gets no answer.\n"),
        }
        lab.api.set_status(pod.object());
        pod
    });
    show_command(lab, "explain pod/web -n other");
    show_command(lab, "wait csvcroute/dns");
    show_command(lab, "status");
}

fn show_confinement(lab: &Lab) {
    println!(
        "examples/egress.yaml confines the namespace sandboxes, and leads its connections to a gateway.\n"
    );
    let node = lab.pod_node("node-a");
    lab.api.apply_all(lab::objects::read(&lab::repository().join("examples/egress.yaml")));
    let [gateway, job] = ["egress/gateway", "sandboxes/job"].map(|key| lab.pod(&node, key));
    let ports = serde_json::json!([{"name": "captured", "protocol": "TCP", "port": 15001}]);
    let service = lab.api.apply(&pods::service("egress/gateway").set("/spec/ports", &ports));
    let slices = pods::slices(&service, &[(gateway.object(), "ready")]);
    lab.api.apply_all(slices.map(|slice| slice.set("/ports", &ports)));
    let (_agent, listener) = (lab.pod_agent(&node).start(), gateway.listen(([0; 4], 15001).into()));

    let _client = job.connect(([203, 0, 113, 7], 443).into(), lab::PATIENCE).unwrap();
    let mut header = [0; 256];
    let length = listener.accept().unwrap().0.read(&mut header).unwrap();
    println!("Pod sandboxes/job connects to 203.0.113.7:443, with no proxy setting.");
    println!("  The gateway reads: {}\n", describe_header(&header[..length]));
    println!("It sends a datagram to port 123 there.");
    println!("  {}\n", job.try_ask(([203, 0, 113, 7], 123).into()).unwrap_err());
    show_command(lab, "explain pod/job -n sandboxes --to 203.0.113.7:123");
}

/// Of the PROXY protocol, version 2, over IPv4.
fn describe_header(header: &[u8]) -> String {
    let (mut tlvs, mut texts) = (&header[28..], Vec::new());
    while let [_, _, length, rest @ ..] = tlvs {
        let text;
        (text, tlvs) = rest.split_at((*length).into());
        texts.push(String::from_utf8_lossy(text));
    }
    let (address, port) =
        (header[20..24].iter().join("."), u16::from_be_bytes([header[26], header[27]]));
    format!("{}/{} dialled {address}:{port} by route {}", texts[0], texts[1], texts[3])
}

fn plan_pods(lab: &Lab) {
    let resolver = lab.api.apply(&builtin::pod("dns/resolver-a", &["10.244.1.2", "fd44::2"]));
    let service = lab.api.apply(&pods::service("dns/resolver"));
    lab.api.apply_all(pods::slices(&service, &[(&resolver, "ready")]));
    lab.api.apply(&builtin::pod("shop/web-1", &["10.244.1.3"]));
    apply_route(lab);
    show_command(lab, "plan");
}

fn show_command(lab: &Lab, arguments: &str) {
    let output = lab.serviceroute().args(arguments.split(' ')).output().unwrap();
    println!(
        "$ serviceroute {arguments}\n{}",
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    );
}

fn show_tenants(lab: &Lab, has_root: bool) {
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
    println!("The same agent serves workloads in isolated VPCs, whose addresses overlap.");
    println!("Tenants blue and green have two policies each, and share a resolver on node-a.");
    println!("Every workload has the address fd00::2 and dials {}.\n", V6.frontend());

    let first = start_workload(lab, &sites[0], &blue, "web-1");
    let _others = [
        start_workload(lab, &sites[0], &green, "web-1"),
        start_workload(lab, &sites[1], &blue, "web-2"),
    ];

    let other = lab.api.apply(&endpoint("blue/other", V6.service(3)));
    let rival = policy("rival", &other).frontend(&blue.vpc, blue.frontend);
    println!("A new policy, blue/rival, claims the same address and port for blue's workloads.");
    show_verdict(&sites[0], &blue, "ConflictingPolicies", first.as_ref(), || {
        drop(lab.api.apply(&rival))
    });
    println!("blue/rival is deleted.");
    show_verdict(&sites[0], &blue, "Accepted", first.as_ref(), || lab.api.delete(&rival));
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
    let lines = requeues().split_off(before);
    let policies = lines
        .iter()
        .filter_map(|it| text(&it["subject"]).strip_prefix("serviceroutepolicy "))
        .sorted()
        .dedup()
        .join(", ");
    assert!(!policies.is_empty(), "the log names no policy: {lines:?}");
    println!("  requeued: {policies}\n");
}

fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}
