//! Seeing, confirming and limiting.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::Instant;

use lab::objects::{self, LOCATOR, Object};
use lab::{
    Agent, Family::V4, Lab, PATIENCE, Signal, Traffic, Wire, dns, eventually, repository, until,
    until_eq,
};
use serde_json::{Value, json};

use crate::frames::Segment;
use crate::harness::{BINARY, scenarios};
use crate::site::{Site, Source};

scenarios! {
    [Root] =>
        observe_names_both_ends_of_a_flow_and_the_reason_for_a_drop,
        observe_tells_apart_tenants_with_one_address_and_names_a_stray_replys_producer,
        a_listener_that_stops_reading_loses_events_and_is_told_how_many,
        wait_does_not_count_a_stopped_agent_and_status_names_it,
        wait_confirms_a_revocation,
        a_node_without_a_lease_does_not_confirm_a_revocation,
        status_names_an_agent_that_cannot_watch,
        wait_warns_of_a_selector_that_selects_nothing,
        a_route_without_a_kernel_route_to_its_peer_is_not_installed,
        an_edit_is_acknowledged_ahead_of_other_tenants_backlog,
        an_agent_that_may_not_write_its_lease_says_so_and_carries_on,
        agents_may_live_in_another_namespace,
        a_limit_holds_for_each_pod_and_spares_open_connections,
        what_cannot_be_found_or_read_is_named;
    [Root, Program("nft")] => new_flows_leave_a_silent_node_but_not_one_whose_agent_restarts;
}

/// The exit status, and everything printed.
fn outcome(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[track_caller]
fn expect(site: &Site<'_>, arguments: &str, status: i32, words: &str) {
    until(|| outcome(&mut site.command(arguments)), |it| it.0 == status && it.1.contains(words));
}

/// What `observe` prints while `action` runs.
fn observe(lab: &Lab, agent: &Agent, flags: &str, action: impl FnOnce()) -> String {
    let mut command = lab.serviceroute();
    command.args(["observe", "--admin-addr", &agent.admin.address]).args(flags.split(' '));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let greeting = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(greeting.starts_with("Listening"), "{greeting}");
    action();
    assert!(eventually(|| child.try_wait().unwrap().ok_or("it still listens")).success());
    std::io::read_to_string(child.stdout.take().unwrap()).unwrap()
}

fn observe_names_both_ends_of_a_flow_and_the_reason_for_a_drop(lab: &Lab) {
    Site::each(lab, |site| {
        let _producer = site.producer(0, "resolver");
        let [other, web] = [site.consumer(1, "other"), site.consumer(1, "web")];
        site.settle();
        let (socket, wrong) = (web.udp(0, V4.frontend()), (V4.frontend().ip(), 22).into());
        let lines = observe(lab, &site.agents[1], "--count 2 -o json", || {
            (0..3).for_each(|_| drop(dns::ask(&socket, dns::WHOAMI, PATIENCE).unwrap()));
            web.connect(wrong, PATIENCE).unwrap_err();
        });
        let [opened, dropped] = [0, 1]
            .map(|line| Object(serde_json::from_str(lines.lines().nth(line).unwrap()).unwrap()));
        let route = if site.source == Source::Pods { "dns" } else { "blue/dns-udp-v4" };
        let expected = json!({
            "time": opened["time"], "verdict": "opened", "route": route, "consumer": "blue/web", "producer": "dns/resolver",
            "protocol": "udp", "source": socket.local_addr().unwrap(), "destination": V4.frontend(),
        });
        assert_eq!(*opened, expected);
        let fields = ["verdict", "reason", "consumer", "protocol", "destination"]
            .map(|field| &dropped[field]);
        assert_eq!(fields, ["dropped", "not_allowed", "blue/web", "tcp", "198.18.0.53:22"]);
        assert!(dropped["route"].is_string() && dropped["producer"].is_null());

        let workload =
            if site.source == Source::Pods { "--route dns" } else { "--attachment blue/web" };
        let line = observe(lab, &site.agents[1], &format!("--count 1 --drops {workload}"), || {
            web.ask(V4.frontend());
            if site.source != Source::Pods {
                other.try_ask(wrong).unwrap_err();
            }
            web.try_ask(wrong).unwrap_err();
        });
        assert!(
            line.contains("dropped not_allowed  blue/web ")
                && line.contains("-> 198.18.0.53:22/udp"),
            "{line}"
        );
    });
}

fn observe_tells_apart_tenants_with_one_address_and_names_a_stray_replys_producer(lab: &Lab) {
    let node = lab.node("node-a");
    let [blue, green] = [lab.tenant("blue", 1, V4), lab.tenant("green", 2, V4)];
    let resolver = lab.resolver(&node, "resolver", &[&blue, &green]);
    let consumers = [&blue, &green].map(|tenant| lab.consumer(&node, "web", tenant));
    let agent = lab.agent(&node).start();

    let sockets = consumers.each_ref().map(|web| web.udp(4000, blue.frontend));
    let client = sockets[0].local_addr().unwrap();
    assert_eq!(sockets[1].local_addr().unwrap(), client);
    let line = observe(lab, &agent, "--count 1 --attachment green/web", || {
        sockets.iter().for_each(|it| drop(dns::ask(it, dns::WHOAMI, PATIENCE).unwrap()));
    });
    let expected = format!("green/web {client} -> {}/udp dns/resolver", green.frontend);
    assert!(line.contains(&expected) && !line.contains("blue"), "{line}");

    let unasked = (client.ip(), 4001).into();
    let stray = Segment::Udp.frame([blue.service, unasked], b"");
    let [line, json] = ["--count 1", "--count 1 -o json"].map(|flags| {
        observe(lab, &agent, flags, || Wire::open(&resolver.netns, "eth0").send(&stray))
    });
    let expected = format!("dropped no_flow  dns/resolver {} -> {unasked}/udp\n", blue.service);
    assert!(line.ends_with(&expected), "{line}");
    let event: Value = serde_json::from_str(&json).unwrap();
    assert!(event["producer"] == "dns/resolver" && event["consumer"].is_null(), "{event}");
}

fn a_listener_that_stops_reading_loses_events_and_is_told_how_many(lab: &Lab) {
    const SENT: u64 = 200_000;
    let mut site = Site::new(lab, Source::Srv6);
    site.start(&[]);
    let web = site.consumer(0, "web");
    site.settle();
    let agent = &site.agents[0];
    let mut stream = TcpStream::connect(&agent.admin.address).unwrap();
    stream
        .write_all(b"GET /events HTTP/1.0\r\n\r\n")
        .and(stream.set_read_timeout(Some(PATIENCE)))
        .unwrap();
    stream.read_exact(&mut [0; 12]).unwrap();

    let (before, wire) = (agent.process.status("RssAnon"), Wire::open(&web.netns, "eth0"));
    let frame = Segment::Udp.frame(["10.0.0.2:4000".parse().unwrap(), V4.frontend()], b"");
    (0..SENT).for_each(|_| wire.send(&frame));
    let late = site.consumer(0, "late");
    agent.wait_for(&late.object);
    assert!(agent.process.status("RssAnon") < before + 4096);

    let mut lines = BufReader::new(stream)
        .lines()
        .map(Result::unwrap)
        .filter_map(|line| serde_json::from_str::<Value>(&line).ok());
    let (mut seen, mut lost) = (0, 0);
    while seen + lost < SENT {
        lines.next().unwrap()["lost"].as_u64().map_or_else(|| seen += 1, |count| lost += count);
    }
    assert!(seen > 0 && lost > 0 && seen + lost == SENT, "{seen} and {lost}");
}

fn wait_does_not_count_a_stopped_agent_and_status_names_it(lab: &Lab) {
    Site::each(lab, |site| {
        let (_producer, _consumers) = (site.producer(0, "resolver"), site.consumers());
        let wait = format!("wait {} --timeout=0s", site.subject());
        expect(site, &wait, 0, "installed on every node that needs it (2)");
        expect(site, "status", 0, "Nothing is wrong");

        site.agents[1].process.signal(Signal::SIGTERM);
        eventually(|| site.agents[1].process.exit_status().ok_or("it still runs"));
        let said = outcome(&mut site.command(&wait));
        assert!(said.0 == 1 && said.1.contains("node-b: its agent has stopped"), "{said:?}");
        let status: Value =
            serde_json::from_str(&outcome(&mut site.command("status -o json")).1).unwrap();
        assert_eq!(
            [&status["healthy"], &status["nodes"][0]["running"], &status["nodes"][1]["running"]],
            [false, true, false]
        );

        // One that is killed has no time to say so.
        site.agents.clear();
        let lease = Object::new(
            "coordination.k8s.io/v1",
            "Lease",
            "serviceroute-system/serviceroute-node-a",
        );
        assert_eq!(lab.api.get(&lease)["metadata"]["ownerReferences"][0]["name"], "node-a");
        lab.api.patch(&lease, "", json!({"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}}));
        expect(site, &wait, 1, "node-a: its agent has not renewed its Lease");
        lab.api.delete(&lease);
        expect(site, "status", 1, "node node-a: it has no agent");
    });
}

fn wait_confirms_a_revocation(lab: &Lab) {
    Site::each(lab, |site| {
        let (_producer, consumers) = (site.producer(0, "resolver"), site.consumers());
        expect(site, &format!("wait {}", site.subject()), 0, "installed");
        let wait = format!("wait --for delete {} --timeout=0s", site.subject());
        expect(site, &wait, 1, "it has not been deleted");
        site.agents[1].process.signal(Signal::SIGSTOP);
        lab.api.delete(&site.grants[0]);
        until(
            || outcome(&mut site.command(&wait)),
            |it| it.0 == 1 && it.1.contains("node-b") && !it.1.contains("node-a"),
        );
        site.agents[1].process.signal(Signal::SIGCONT);
        expect(site, &wait, 0, "withdrawn on every node (2)");
        assert!(consumers.iter().all(|web| web.try_ask(lab::Family::V6.frontend()).is_err()));
    });
}

fn wait_warns_of_a_selector_that_selects_nothing(lab: &Lab) {
    Site::each(lab, |site| {
        let _consumers = site.consumers();
        let wait = format!("wait {} --timeout=0s", site.subject());
        expect(site, &wait, 1, "blue/web-a is ");
        expect(site, "plan --strict", 1, "leaves 2 unserved");
        expect(site, "status", 1, "leaves 2 unserved");
        let selector =
            if site.source == Source::Pods { "from/podSelector" } else { "attachmentSelector" };
        lab.api.apply(
            &site.grants[0].clone().set(&format!("/spec/{selector}/matchLabels/tpyo"), "true"),
        );
        expect(site, &wait, 0, "warning: ");
        expect(site, &format!("{wait} --require-routes"), 1, "selects nothing");
    });
}

fn a_route_without_a_kernel_route_to_its_peer_is_not_installed(lab: &Lab) {
    let mut site = Site::new(lab, Source::Srv6);
    site.start(&[]);
    let (_producer, web) = (site.producer(0, "resolver"), site.consumer(1, "web"));
    site.settle();
    site.nodes[1].netns.ip(&format!("route delete {LOCATOR}:1::/64"));
    site.settle_with(|route| {
        route["node"] == "node-a"
            || route["why"].as_str().is_some_and(|why| why.contains("no route to SID"))
    });
    expect(
        &site,
        &format!("wait {} --timeout=0s", site.subject()),
        1,
        "node-b has not installed all its routes",
    );
    expect(&site, "status", 1, "no route to SID");
    let admin = &site.agents[1].admin;
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| admin.get(&format!("/wait/blue/web?timeout={PATIENCE:?}")));
        assert_eq!(admin.get("/wait/blue/web?timeout=200ms").0, 504);
        site.nodes[1].netns.ip(&format!("route add {LOCATOR}:1::/64 via fd99::1"));
        assert_eq!(waiter.join().unwrap().0, 200);
    });
    site.settle();
    web.ask(V4.frontend());
}

fn new_flows_leave_a_silent_node_but_not_one_whose_agent_restarts(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    lab.api.apply(&site.grants[0].clone().set("/spec/to/locality", "Any"));
    site.start(&[]);
    let (mut near, _far, web) =
        (site.producer(0, "near"), site.producer(1, "far"), site.consumer(0, "web"));
    site.settle();
    let answering = || {
        (0..40)
            .map(|_| web.try_ask(V4.frontend()).ok().map(|it| it.producer))
            .collect::<std::collections::BTreeSet<_>>()
    };
    let both = [Some("far".into()), Some("near".into())].into();

    site.agents.pop();
    let checks = site.packets("peer_check");
    until(|| site.packets("peer_check"), |&now| now >= checks + 8.0);
    assert_eq!(
        (answering(), site.agents[0].metric("serviceroute_tunnel_peers_unreachable")),
        (Clone::clone(&both), 0.0)
    );
    site.agents.push(site.setup(1).start());

    site.nodes[1].netns.run("nft add table inet wall ; add chain inet wall arriving { type filter hook input priority 0 ; } ; add rule inet wall arriving udp dport 8479 drop");
    until_eq(|| site.agents[0].metric("serviceroute_tunnel_peers_unreachable"), 1.0);
    assert_eq!(answering(), [Some("near".into())].into());
    expect(&site, "status", 1, "node node-a: no answer through the tunnel from node-b");
    site.dismiss(&near);
    expect(
        &site,
        "wait csvcroute/dns --timeout=0s",
        1,
        "node node-b does not answer through the tunnel",
    );

    site.nodes[1].netns.run("nft delete table inet wall");
    near.servers.clear();
    let _near = site.serve(near);
    until_eq(answering, both);
    expect(&site, "status", 0, "Nothing is wrong");
}

fn an_edit_is_acknowledged_ahead_of_other_tenants_backlog(lab: &Lab) {
    let node = lab.node("node-a");
    let [busy, quiet] = [lab.tenant("busy", 1, V4), lab.tenant("quiet", 2, V4)];
    let _workloads = [lab.resolver(&node, "resolver", &[]), lab.consumer(&node, "web", &quiet)];
    let nowhere = objects::endpoint("busy/none", busy.service);
    lab.api.apply_all((0..600).map(|number| objects::policy(&format!("p{number}"), &nowhere)));
    let agent = lab.agent(&node).start();

    let policy = lab.api.apply(&quiet.policies[0].clone().set("/spec/region", "east"));
    until_eq(|| lab.api.get(&policy)["status"]["nodes"][0]["observedGeneration"].clone(), 2);
    assert!(
        agent.metric(r#"serviceroute_status_writes_total{kind="condition"}"#) < 300.0,
        "it waited for the backlog"
    );
}

fn a_node_without_a_lease_does_not_confirm_a_revocation(lab: &Lab) {
    Site::each(lab, |site| {
        let (workload, fault) = match site.source {
            Source::Pods => (
                lab::builtin::pod("blue/far", &["10.9.0.1"]).set("/spec/nodeName", "node-c"),
                "node-c: it has no agent for pods",
            ),
            _ => (
                objects::attachment("far", &lab::resolvers_vpc(), "node-c"),
                "node-c: it has attachments, but no agent's Lease",
            ),
        };
        let unheard = lab.api.apply(&workload);
        lab.api.delete(&site.grants[0]);
        let wait = format!("wait --for delete {} --timeout=0s", site.subject());
        expect(site, &wait, 1, fault);
        lab.api.delete(&unheard);
        expect(site, &wait, 0, "withdrawn on every node (2)");
    });
}

fn status_names_an_agent_that_cannot_watch() {
    let lab = &Lab::start(BINARY);
    let mut site = Site::new(lab, Source::Srv6);
    site.start(&["--watch-timeout=2s"]);
    let _producer = site.producer(0, "resolver");
    expect(&site, "status", 0, "Nothing is wrong");
    let [_, binding] = lab::rbac("agent");
    lab.api.delete(&binding);
    expect(
        &site,
        "status",
        1,
        "node node-a: its routes may be out of date, since it cannot follow",
    );
    lab.api.apply(&binding);
    expect(&site, "status", 0, "Nothing is wrong");
}

fn an_agent_that_may_not_write_its_lease_says_so_and_carries_on() {
    let lab = &Lab::start(BINARY);
    objects::read(&lab::repository().join("config/agent/lease.yaml"))
        .iter()
        .for_each(|it| lab.api.delete(it));
    let mut site = Site::new(lab, Source::Srv6);
    site.start(&[]);
    let (_producer, consumers) = (site.producer(0, "resolver"), site.consumers());
    until(|| site.agents[0].process.log(), |log| log.contains("cannot write this agent's Lease"));
    consumers[1].ask(V4.frontend());
    expect(&site, &format!("wait {}", site.subject()), 0, "installed");
    expect(&site, "status", 1, "no agent has a Lease in serviceroute-system");
}

/// It has a lab of its own, since the roles would outlast it.
fn agents_may_live_in_another_namespace() {
    let lab = &Lab::start(BINARY);
    let roles = ["config/agent/lease.yaml", "config/pods/rbac.yaml"]
        .iter()
        .flat_map(|file| objects::read(&repository().join(file)))
        .filter(|role| !role.namespace().is_empty());
    lab.api.apply_all(roles.map(|role| role.set("/metadata/namespace", "routing")));
    let mut site = Site::new(lab, Source::Pods);
    site.start(&["--agent-namespace=routing"]);
    let (_producer, consumers) = (site.producer(0, "resolver"), site.consumers());
    consumers[1].ask(V4.frontend());
    expect(&site, "status --agent-namespace=routing", 0, "Nothing is wrong");
    expect(&site, "wait csvcroute/dns --agent-namespace=routing", 0, "installed");
    expect(&site, "status", 1, "--agent-namespace names another");
    assert!(lab.api.list("/api/v1/namespaces/serviceroute-system/secrets").is_empty());
}

fn a_limit_holds_for_each_pod_and_spares_open_connections(lab: &Lab) {
    const LIMIT: f64 = 50.0;
    let mut site = Site::new(lab, Source::Pods);
    lab.api.apply(&site.grants[0].clone().set("/spec/limits/newFlowsPerSecond", LIMIT as u32));
    site.start(&[]);
    let (_producer, [greedy, modest]) =
        (site.producer(1, "resolver"), [site.consumer(0, "greedy"), site.consumer(0, "modest")]);
    site.settle();
    let started = Instant::now();
    let open = [Traffic::tcp(&greedy, V4.frontend()), Traffic::udp(&greedy, V4.frontend())];
    // Both families draw on one allowance.
    for port in 0..2_000 {
        greedy
            .udp(10_000 + port, lab::Family::BOTH[usize::from(port % 2)].frontend())
            .send(b"")
            .unwrap();
    }
    let opened = site.agents[0].metric("serviceroute_route_flows_total");
    assert!(
        (LIMIT..=LIMIT * (1.0 + started.elapsed().as_secs_f64())).contains(&opened),
        "{opened}"
    );
    assert_eq!(opened + site.packets("rate_limited"), 2_002.0);
    let drops = site.agents[0].metric(r#"serviceroute_route_drops_total{route="dns"}"#);
    assert_eq!(drops, site.packets("rate_limited"));
    (0..LIMIT as u32).for_each(|_| drop(modest.ask(V4.frontend())));
    open.into_iter().for_each(Traffic::assert_none_lost);
}

fn what_cannot_be_found_or_read_is_named(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let _web = site.consumer(0, "web");
    let tenant = lab.control_plane.kubeconfig("tenant").display().to_string();
    for (arguments, words) in [
        ("observe --pod blue/absent".into(), "there is no Pod blue/absent"),
        ("observe --pod web -n blue".into(), "no agent runs on a node node-a"),
        ("routes --node node-z".into(), "`serviceroute status` lists the nodes"),
        ("observe --admin-addr 127.0.0.1:1".into(), "no agent answers at 127.0.0.1:1"),
        (
            format!("observe --route dsn --admin-addr {}", site.agents[0].admin.address),
            "the agent knows no route dsn",
        ),
        (
            format!("routes --admin-addr {}", site.agents[0].public.address),
            "not an agent's admin address",
        ),
        ("wait csvcroute/dsn".into(), "there is no ClusterServiceRoute dsn"),
        ("explain pod/absent".into(), "there is no Pod default/absent"),
        (
            format!("observe --node node-a --kubeconfig {tenant}"),
            "cannot list the agents' pods in serviceroute-system: forbidden",
        ),
        (
            format!("status --kubeconfig {tenant}"),
            "cannot read the agents' Leases in serviceroute-system: forbidden",
        ),
    ] {
        let said = outcome(&mut site.command(&arguments));
        assert!(said.0 == 2 && said.1.contains(words), "{arguments}: {said:?}");
    }
}
