//! A hostile day. In each fault no valid route loses a packet, no withdrawn access outlives the
//! recovery, the cause shows in the log and the metrics, and the audit finds nothing to repair.

use std::fs;
use std::time::Duration;

use jiff::{Timestamp, ToSpan};
use lab::objects::{self, Object, attachment, policy};
use lab::{Agent, AgentSetup, Family::V6, Instance, Lab, Node, Relay, Signal, Tenant, Traffic};
use lab::{Background, eventually, until, until_eq, within};
use serde_json::{Value, json};

use crate::harness::{BINARY, scenarios};
use crate::probes::{accepted, let_writes_settle};

scenarios! {
    [Root] =>
        status_writes_fail_for_minutes,
        the_token_rotates,
        the_api_server_is_killed,
        the_api_server_is_frozen,
        the_watch_gets_a_410_and_its_first_relist_is_cut_short,
        the_api_server_answers_429,
        access_is_denied_for_a_while,
        the_watch_goes_silent,
        an_installed_policy_stops_decoding,
        the_agent_is_killed_in_its_first_pass,
        the_crds_come_late_and_have_fields_that_we_do_not_know;
    [Root, Program("faketime")] =>
        two_nodes_clocks_differ;
}

/// Blue, whose endpoints are Spread, keeps its access and is asking all along. Green loses its access during the fault.
struct Day {
    traffic: [Traffic; 2],
    agent: Agent,
    tenants: [Tenant; 2],
    workloads: [Instance; 3],
    node: Node,
}

impl Day {
    fn begin(lab: &Lab, adjust: impl for<'a> FnOnce(AgentSetup<'a>) -> AgentSetup<'a>) -> Self {
        let node = lab.node("node-a");
        let [blue, green] =
            [lab.tenant_with("blue", 1, V6, |it| it.spread(53)), lab.tenant("green", 2, V6)];
        let resolver = lab.resolver(&node, "resolver", &[&blue, &green]);
        let workloads =
            [lab.consumer(&node, "web", &blue), lab.consumer(&node, "web", &green), resolver];
        let agent = adjust(lab.agent(&node)).start();
        workloads[1].ask(green.frontend);
        let traffic = [Traffic::udp, Traffic::tcp].map(|start| start(&workloads[0], blue.frontend));
        Self { traffic, agent, tenants: [blue, green], workloads, node }
    }

    fn through(lab: &Lab, relay: &Relay, flag: &str) -> Self {
        let kubeconfig =
            lab.control_plane.kubeconfig_with(relay.address, json!({"token": "agent"}));
        Self::begin(lab, |agent| agent.kubeconfig(kubeconfig).flag(flag))
    }

    fn greens_policy(&self) -> &Object {
        &self.tenants[1].policies[0]
    }

    #[track_caller]
    fn wait_for_sign(&self, words: &str, metric: &str) {
        until(|| self.agent.process.log(), |log| log.contains(words));
        until(|| self.agent.metric(metric), |&count| count > 0.0);
        assert_eq!(self.agent.public.get("/readyz").0, 200);
    }

    #[track_caller]
    fn wait_for_watch_failure(&self, words: &str) {
        self.wait_for_sign(words, r#"serviceroute_watch_errors_total{kind="ServiceRoutePolicy"}"#);
    }

    #[track_caller]
    fn end(self) {
        self.agent.wait_for_routes(3);
        assert!(self.workloads[1].try_ask(V6.frontend()).is_err());
        self.agent.assert_no_repairs();
        self.traffic.into_iter().for_each(Traffic::assert_none_lost);
    }
}

const SHORT_WATCHES: &str = "--watch-timeout=2s";

fn the_api_server_is_killed() {
    let lab = Lab::start(BINARY);
    let day = Day::begin(&lab, |agent| agent);
    lab.control_plane.kill();
    day.wait_for_watch_failure("cannot reach the API server");
    lab.control_plane.restart();
    lab.api.delete(day.greens_policy());
    day.end();
}

fn the_api_server_is_frozen() {
    let lab = Lab::start(BINARY);
    let day = Day::begin(&lab, |agent| agent.flag(SHORT_WATCHES));
    lab.control_plane.signal(Signal::SIGSTOP);
    day.wait_for_watch_failure("the API server was silent");

    // What needs no API server still works.
    let web = &day.workloads[1];
    web.unplug();
    let recreated = day.node.workload(&web.attachment);
    eventually(|| recreated.try_ask(V6.frontend()));

    lab.control_plane.signal(Signal::SIGCONT);
    lab.api.delete(day.greens_policy());
    day.agent.wait_for_routes(3);
    assert!(recreated.try_ask(V6.frontend()).is_err());
    day.traffic.into_iter().for_each(Traffic::assert_none_lost);
    day.agent.assert_no_repairs();
}

fn the_watch_gets_a_410_and_its_first_relist_is_cut_short() {
    let lab = Lab::start(BINARY);
    // The cut comes after whole pages have been read.
    let elsewhere = objects::endpoint("aaa/none", V6.service(9));
    lab.api
        .apply_all((0..520).map(|number| {
            policy(&format!("filler-{number}"), &elsewhere).selecting("dns", "none")
        }));
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(200_000).collect();
    lab.api.apply_all((0..8).map(|n| {
        policy(&format!("large-{n}"), &elsewhere).set("/metadata/annotations/noise", &noise)
    }));
    let relay = Relay::to(lab.control_plane.address);
    let day = Day::through(&lab, &relay, "--ack-ttl=0s");

    day.agent.process.signal(Signal::SIGSTOP);
    relay.silence();
    lab.api.delete(day.greens_policy());
    lab.control_plane.restart();
    relay.hang_up();
    relay.cut_after(1_000_000);
    day.agent.process.signal(Signal::SIGCONT);

    day.wait_for_watch_failure("too old resource version");
    until(|| relay.cuts(), |&cuts| cuts >= 2);
    assert_eq!(
        day.agent.metric(r#"serviceroute_store_lists_total{kind="ServiceRoutePolicy"}"#),
        1.0
    );
    day.agent.wait_for_routes(4);
    relay.cut_after(0);
    day.agent.wait_for_routes(3);
    let by_health = day.agent.metric(r#"serviceroute_requeues_total{cause="report"}"#);
    assert_eq!(
        day.agent.metric("serviceroute_requeues_total") - by_health,
        1.0,
        "only the difference is requeued"
    );
    day.end();
}

fn the_api_server_answers_429() {
    let lab = Lab::start(BINARY);
    let day = Day::begin(&lab, |agent| agent.flag(SHORT_WATCHES));
    let flow_control = |kind| Object::new("flowcontrol.apiserver.k8s.io/v1", kind, "none");
    let no_seats = json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
    let everything = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "clusterScope": true, "namespaces": ["*"]});
    let agent = json!({"kind": "User", "user": {"name": "system:serviceaccount:serviceroute-system:serviceroute"}});
    let schema = json!({
        "priorityLevelConfiguration": {"name": "none"}, "matchingPrecedence": 2,
        "rules": [{"subjects": [agent], "resourceRules": [everything]}],
    });
    lab.api.apply(
        &flow_control("PriorityLevelConfiguration")
            .set("/spec", json!({"type": "Limited", "limited": no_seats})),
    );
    let throttle = lab.api.apply(&flow_control("FlowSchema").set("/spec", schema));

    // The server still lets one request through at a time, so others must keep that seat taken.
    let rivals = [lab.api.as_account("agent"), lab.api.as_account("agent")].map(|api| {
        Background::spawn(move |is_running| {
            while is_running() {
                let _ = api.request("GET", &Object::collection(objects::API_VERSION, "VPC"), None);
            }
        })
    });
    day.wait_for_watch_failure("the API server answered 429");
    drop(rivals);
    lab.api.delete(day.greens_policy());
    lab.api.delete(&throttle);
    day.end();
}

fn access_is_denied_for_a_while() {
    let lab = Lab::start(BINARY);
    let day = Day::begin(&lab, |agent| agent.flag(SHORT_WATCHES));
    let [_, binding] = lab::rbac("agent");
    lab.api.delete(&binding);
    day.wait_for_watch_failure("forbidden; check this account's RBAC");
    lab.api.delete(day.greens_policy());

    let newcomer = lab.dry_run("node-b").spawn();
    until(
        || newcomer.public.get("/readyz"),
        |(status, body)| *status == 503 && body.contains("VPC: forbidden"),
    );
    lab.api.apply(&binding);
    newcomer.public.wait_until_ready();
    day.end();
}

fn the_watch_goes_silent(lab: &Lab) {
    let relay = Relay::to(lab.control_plane.address);
    let day = Day::through(lab, &relay, SHORT_WATCHES);
    relay.silence();
    lab.api.delete(day.greens_policy());
    day.wait_for_watch_failure("the API server was silent");
    day.end();
}

fn the_token_rotates() {
    let lab = Lab::start(BINARY);
    let account = Object::new("v1", "ServiceAccount", "serviceroute-system/serviceroute");
    let file = lab.path("token");
    // A token ends with the account that it was issued to.
    let issue = || {
        lab.api.apply(&account);
        let request =
            json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}});
        let issued = lab.api.request(
            "POST",
            &(account.path() + "/token"),
            Some(("application/json", &request)),
        );
        fs::write(&file, issued.unwrap()["status"]["token"].as_str().unwrap()).unwrap();
    };
    issue();
    let kubeconfig =
        lab.control_plane.kubeconfig_with(lab.control_plane.address, json!({"tokenFile": file}));
    let day = Day::begin(&lab, |agent| agent.kubeconfig(kubeconfig).flag(SHORT_WATCHES));

    lab.api.delete(&account);
    day.wait_for_watch_failure("the API server answered 401");
    issue();
    lab.api.delete(day.greens_policy());
    // The client reads the file once a minute.
    within(Duration::from_secs(120), || {
        day.agent.policy(day.greens_policy()).is_null().then_some(()).ok_or("still there")
    });
    day.end();
}

/// The policies' CRD, after `edit` has had its schema.
fn policy_crd(edit: impl Fn(&mut Value)) -> Object {
    let mut crd = objects::read(&lab::repository().join("crds/owned.yaml")).swap_remove(0);
    assert_eq!(crd["spec"]["names"]["kind"], "ServiceRoutePolicy");
    edit(&mut crd.0["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]);
    crd
}

fn an_installed_policy_stops_decoding() {
    let lab = Lab::start(BINARY);
    let day = Day::begin(&lab, |agent| agent);
    lab.api.apply(&policy_crd(|schema| {
        schema["spec"]["properties"]["frontend"]["properties"]["address"] =
            json!({"type": "string"})
    }));
    eventually(|| {
        lab.api
            .try_apply(&day.greens_policy().clone().set("/spec/frontend/address", "dns.internal"))
    });

    day.wait_for_sign(r#""object":"green/dns-udp""#, "serviceroute_undecodable_objects_total");
    // The others keep updating, and a new agent gets past it too.
    let late = lab.api.apply(&policy("late", &objects::endpoint("blue/none", V6.service(9))));
    until_eq(|| day.agent.policy(&late)["reason"].clone(), "EndpointNotFound");
    lab.dry_run("node-b").start();
    day.end();
}

fn status_writes_fail_for_minutes() {
    let lab = Lab::start(BINARY);
    let [role, _] = lab::rbac("agent");
    lab.api.apply(&role.clone().set("/rules", [&role["rules"][0]]));
    let day = Day::begin(&lab, |agent| agent);
    day.wait_for_sign("cannot write status", r#"serviceroute_status_writes_total{result="error"}"#);

    lab.api.delete(&day.tenants[1].endpoints[0]);
    day.agent.wait_for_routes(3);
    let errors = || day.agent.metric(r#"serviceroute_status_writes_total{result="error"}"#);
    std::thread::sleep(Duration::from_mins(2));
    let after_minutes = errors();
    until(errors, |&now| now > after_minutes);
    assert!(after_minutes < 400.0, "the retries did not back off");
    lab.api.apply(&role);
    until_eq(|| accepted(&lab, day.greens_policy())["reason"].clone(), "EndpointNotFound");
    day.end();
}

fn the_agent_is_killed_in_its_first_pass(lab: &Lab) {
    let mut day = Day::begin(lab, |agent| agent);
    day.agent.process.signal(Signal::SIGKILL);
    lab.api.delete(day.greens_policy());
    // Each of these must be hooked, which makes the first pass long and its progress visible.
    let crowd =
        (0..400).map(|number| attachment(&format!("c{number}"), &day.tenants[0].vpc, "node-a"));
    day.node.netns.ip(&(0..200)
        .map(|n| format!("link add blue-c{} type veth peer blue-c{}\n", n, n + 200))
        .collect::<String>());
    lab.api.apply_all(crowd);

    let hooked = || fs::read_dir(day.node.pin_dir().join("links")).unwrap().count();
    let (before, mut doomed) = (hooked(), lab.agent(&day.node).process());
    while hooked() == before {
        assert_eq!(doomed.exit_status(), None);
    }
    doomed.signal(Signal::SIGKILL);
    assert!(doomed.logged("ready").is_empty(), "the kill came after the first pass");
    drop(doomed);
    day.agent = lab.agent(&day.node).start();
    assert_eq!(hooked(), 400 + 4);
    // Unhooking them all at once holds the whole machine's RTNL lock for seconds. That stalls the agents of
    // other scenarios, and a real runtime then stops waiting for them.
    (0..200).for_each(|n| day.node.netns.ip(&format!("link delete blue-c{n}")));
    day.end();
}

fn the_crds_come_late_and_have_fields_that_we_do_not_know() {
    let lab = Lab::without_crds(BINARY);
    let node = lab.node("node-a");
    let agent = lab.agent(&node).spawn();
    let is_explained = |(status, body): &(u16, String)| {
        *status == 503 && body.matches("is its CRD installed?").count() == 7
    };
    until(|| agent.public.get("/readyz"), is_explained);
    assert_eq!(agent.metric("serviceroute_store_synced"), 0.0);

    lab.install_crds();
    lab.api.apply(&policy_crd(|schema| {
        schema["spec"]["properties"]["tier"] = json!({"type": "string", "default": "gold"});
        schema["status"]["properties"]["invoice"] = json!({"type": "string"});
    }));
    let blue = lab.tenant("blue", 1, V6);
    let theirs = blue.policies[0].clone().set("/status/invoice", "42");
    eventually(|| lab.api.try_apply(&theirs));
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);

    agent.public.wait_until_ready();
    agent.wait_for_routes(2);
    web.ask(blue.frontend);
    let stored = until(|| lab.api.get(&theirs), |it| it["status"]["nodes"][0]["ready"] == true);
    assert_eq!(
        (&stored["spec"]["tier"], &stored["status"]["invoice"]),
        (&json!("gold"), &json!("42"))
    );
    agent.assert_no_repairs();
}

fn two_nodes_clocks_differ(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.node(name));
    let [blue, green] = [lab.tenant("blue", 1, V6), lab.tenant("green", 2, V6)];
    let _resolver = lab.resolver(&nodes[0], "resolver", &[&blue, &green]);
    let [kept, ending] = [&blue, &green].map(|tenant| lab.consumer(&nodes[1], "web", tenant));
    let library =
        lab::run(std::process::Command::new("faketime").args(["now", "printenv", "LD_PRELOAD"]));
    let before = Timestamp::now();
    let agents = [(&nodes[0], "+2s"), (&nodes[1], "-2s")].map(|(node, offset)| {
        let agent = lab.agent(node).env("LD_PRELOAD", library.trim()).env("FAKETIME", offset);
        agent.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").start()
    });
    let started = |agent: &Agent| {
        agent.process.logged("starting")[0]["timestamp"]
            .as_str()
            .unwrap()
            .parse::<Timestamp>()
            .unwrap()
    };
    assert!(started(&agents[0]) >= before + 2.seconds(), "the clocks were not shifted");
    let traffic = Traffic::udp(&kept, V6.frontend());
    for policy in blue.policies.iter().chain(&green.policies) {
        until_eq(|| accepted(lab, policy)["reason"].clone(), "Accepted");
    }

    lab.api.apply(&blue.policies[0].clone().valid_until(Timestamp::now() + 2.minutes()));
    // So soon that neither node may write `Accepted` for this generation first.
    let policy =
        lab.api.apply(&green.policies[0].clone().valid_until(Timestamp::now() + 2.seconds()));
    until_eq(|| accepted(lab, &policy)["reason"].clone(), "InvalidAuthorization");
    assert!(ending.try_ask(V6.frontend()).is_err());

    let writes = || {
        agents
            .iter()
            .map(|it| {
                it.metric(r#"serviceroute_status_writes_total{kind="condition",result="success"}"#)
            })
            .sum::<f64>()
    };
    let_writes_settle(&agents);
    assert_eq!(accepted(lab, &policy)["reason"], "InvalidAuthorization");
    assert_eq!(writes(), 4.0 + 2.0, "the nodes fought over a verdict");
    traffic.assert_none_lost();
    agents.iter().for_each(Agent::assert_no_repairs);
}
