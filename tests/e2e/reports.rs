//! What agents report in their Leases, as `wait` and `status` read it.

use std::thread;

use itertools::Itertools;
use jiff::Timestamp;
use lab::objects::{self, LOCATOR, Object};
use lab::{Family::V4, Lab, PATIENCE, Relay, Signal, eventually, repository, until, until_eq};
use serde_json::{Value, json};

use crate::harness::{BINARY, scenarios};
use crate::probes::{expect, outcome};
use crate::site::{Site, Source};

scenarios! {
[Root] =>
    wait_does_not_count_a_stopped_agent_and_status_names_it,
    wait_confirms_a_revocation,
    a_node_without_a_lease_does_not_confirm_a_revocation,
    status_names_an_agent_that_cannot_watch,
    status_judges_leases_as_they_are_after_a_slow_list,
    wait_warns_of_a_selector_that_selects_nothing,
    a_route_without_a_kernel_route_to_its_peer_is_not_installed,
    an_edit_is_acknowledged_ahead_of_other_tenants_backlog,
    an_agent_that_may_not_write_its_lease_says_so_and_carries_on,
    agents_may_live_in_another_namespace,
    what_cannot_be_found_or_read_is_named;
}

fn node_a_lease() -> Object {
    Object::new("coordination.k8s.io/v1", "Lease", "serviceroute-system/serviceroute-node-a")
}

fn renew_lease(lab: &Lab, time: Timestamp) {
    lab.api.patch(&node_a_lease(), "", json!({"spec": {"renewTime": format!("{time:.6}")}}));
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
        let lease = node_a_lease();
        assert_eq!(lab.api.get(&lease)["metadata"]["ownerReferences"][0]["name"], "node-a");
        renew_lease(lab, "2020-01-01T00:00:00Z".parse().unwrap());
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

fn status_judges_leases_as_they_are_after_a_slow_list(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let (_producer, web) = (site.producer(0, "resolver"), site.consumer(0, "web"));
    expect(&site, "status", 0, "Nothing is wrong");
    site.agents.clear();
    renew_lease(lab, Timestamp::UNIX_EPOCH);
    // Numbers compress little, so the list of pods is where the relay stops.
    let padding = (0..40_000).join("");
    lab.api.patch(&web.object, "", json!({"metadata": {"annotations": {"padding": padding}}}));
    let relay = Relay::to(lab.control_plane.address);
    relay.hold_after(40_000);
    let kubeconfig = lab.control_plane.kubeconfig_with(relay.address, json!({"token": "admin"}));
    let mut command =
        site.command(&format!("status -o json --kubeconfig {}", kubeconfig.display()));

    let status = thread::spawn(move || outcome(&mut command).1);
    until_eq(|| relay.is_held(), true);
    renew_lease(lab, Timestamp::now());
    relay.set_held(false);
    let status: Value = serde_json::from_str(&status.join().unwrap()).unwrap();
    assert_eq!(status["nodes"][0]["running"], true, "{status}");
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

fn what_cannot_be_found_or_read_is_named(lab: &Lab) {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    let _web = site.consumer(0, "web");
    let [tenant, agent] =
        ["tenant", "agent"].map(|it| lab.control_plane.kubeconfig(it).display().to_string());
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
        (format!("status --kubeconfig {tenant}"), "cannot list ServiceRoutePolicy: forbidden"),
        (
            format!("status --agent-namespace blue --kubeconfig {agent}"),
            "cannot read the agents' Leases in blue: forbidden",
        ),
    ] {
        let said = outcome(&mut site.command(&arguments));
        assert!(said.0 == 2 && said.1.contains(words), "{arguments}: {said:?}");
    }
}
