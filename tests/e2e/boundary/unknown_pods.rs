//! A pod that the agent does not know, or cannot serve, sends nothing out under a route's address.

use jiff::{Timestamp, ToSpan};
use lab::objects::Object;
use lab::{Agent, Cni, Family, Family::V4, Lab, Node, Outside, Pod, Signal, dns, until, until_eq};
use serde_json::json;

use crate::harness::scenarios;
use crate::hook::pinned_map;
use crate::pods::with_runtime;
use crate::probes::{let_writes_settle, outcome};

scenarios! {
    [Root, Program("nft")] =>
        a_pod_that_starts_without_an_agent_leaks_nothing_and_is_reported,
        a_pod_that_a_stalled_agent_could_not_hold_is_reported,
        the_fence_leaves_known_pods_the_node_and_cluster_ips_alone_and_survives_a_flush,
        with_the_guards_full_a_new_pod_leaks_nothing_and_an_old_one_keeps_its_routes;
    [Root] =>
        the_heir_of_a_lingering_pods_address_has_only_its_own_routes,
        a_pod_keeps_its_routes_while_binding_it_again_fails;
}

/// One node that forwards, with a resolver and a route to it for the namespace `shop`.
fn shop(lab: &Lab) -> (Node, Outside, Pod) {
    let node = lab.pod_node("node-a");
    let (outside, resolver) = (node.with_outside(), lab.pod(&node, "dns/resolver").serving());
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    let route = lab::pods::route("dns", "dns/resolver")
        .set("/spec/from/namespaceSelector/matchLabels/kubernetes.io~1metadata.name", "shop");
    lab.api.apply_all([route, Object::new("v1", "Namespace", "shop")]);
    (node, outside, resolver)
}

fn wait_for_fence(node: &Node) {
    until(
        || node.netns.run("nft list ruleset"),
        |rules| ["198.18.0.53", "fd53::53", "drop"].iter().all(|part| rules.contains(part)),
    );
}

/// How many of the pod's packets to the route leave the node, in each family.
fn leaks(pod: &Pod, outside: &Outside) -> [usize; 2] {
    Family::BOTH.map(|family| {
        // The wait lets the pod find its gateway.
        let _ = pod.try_ask(family.frontend());
        outside.leaks_to(family.frontend().ip())
    })
}

fn assert_reported(lab: &Lab, pods: &[&Pod]) {
    let warnings = || {
        let status = outcome(lab.serviceroute().arg("status")).1;
        status.lines().filter(|line| line.contains("was not held")).count()
    };
    until_eq(warnings, pods.len());
    let events = || lab.api.list("/apis/events.k8s.io/v1/namespaces/shop/events");
    for pod in pods {
        let is_its = |event: &serde_json::Value| {
            event["regarding"]["uid"] == pod.object().uid() && event["reason"] == "NotHeld"
        };
        until_eq(|| events().into_iter().filter(is_its).count(), 1);
    }
}

fn a_pod_that_starts_without_an_agent_leaks_nothing_and_is_reported(lab: &Lab) {
    let (node, outside, resolver) = shop(lab);
    let early = lab.pod(&node, "shop/early");
    let agent = with_runtime(lab, &node, &[&resolver.sandbox, &early.sandbox]);
    wait_for_fence(&node);
    drop(agent);
    let start = |cni| {
        lab.starting_pod_on(&node, Some(cni), &format!("shop/{cni:?}").to_lowercase(), |pod| pod)
    };
    let late = [Cni::Calico, Cni::Flannel].map(start);
    late.iter().for_each(|pod| assert_eq!(leaks(pod, &outside), [0, 0]));

    let _agent =
        with_runtime(lab, &node, &[&resolver, &early, &late[0], &late[1]].map(|pod| &pod.sandbox));
    late.iter().for_each(|pod| drop(pod.ask(V4.frontend())));
    assert_reported(lab, &[&late[0], &late[1]]);
}

fn a_pod_that_a_stalled_agent_could_not_hold_is_reported(lab: &Lab) {
    let (node, outside, resolver) = shop(lab);
    let (agent, mut plugin, runtime) = with_runtime(lab, &node, &[&resolver.sandbox]);
    let [held, late] =
        ["shop/held", "shop/late"].map(|key| lab.starting_pod(&node, key, |pod| pod));
    plugin.run(&held.sandbox);
    wait_for_fence(&node);
    agent.process.signal(Signal::SIGSTOP);
    // The runtime asks, gives up and hangs up.
    plugin.send(&lab::nri::piece(&lab::nri::request(99, "StateChange", &late.sandbox.event(1))));
    drop(plugin);
    assert_eq!(leaks(&late, &outside), [0, 0]);
    agent.process.signal(Signal::SIGCONT);
    let _plugin = runtime.accept(&[&resolver.sandbox, &held.sandbox, &late.sandbox]);
    assert_reported(lab, &[&late]);
}

fn the_fence_leaves_known_pods_the_node_and_cluster_ips_alone_and_survives_a_flush(lab: &Lab) {
    let (node, outside, resolver) = shop(lab);
    let known = lab.pod(&node, "other/known");
    let agent = lab.pod_agent(&node).start();
    let unknown = lab.starting_pod(&node, "other/unknown", |pod| pod);
    wait_for_fence(&node);
    assert_eq!([leaks(&known, &outside), leaks(&unknown, &outside)], [[1, 1], [0, 0]]);
    let socket = node.netns.enter(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.send_to(b"its own", V4.frontend()).unwrap();
    assert_eq!(outside.leaks_to(V4.frontend().ip()), 1);

    for damage in ["ruleset", "table inet serviceroute"] {
        node.netns.run(&format!("nft flush {damage}"));
        wait_for_fence(&node);
        assert_eq!(leaks(&unknown, &outside), [0, 0]);
    }
    let handle = || {
        node.netns
            .run("nft --handle list table inet serviceroute")
            .lines()
            .next()
            .unwrap()
            .to_owned()
    };
    let before = handle();
    let_writes_settle(std::slice::from_ref(&agent));
    assert_eq!(handle(), before, "a table that is whole was written again");

    // As kube-proxy has it, where the route's address is a ClusterIP.
    node.netns.run(&format!(
        "nft add table ip proxy ; add chain ip proxy in {{ type nat hook prerouting priority -100 ; }} ; add rule ip proxy in ip daddr 198.18.0.53 udp dport 53 dnat to {}",
        resolver.backend(V4)
    ));
    assert_eq!(unknown.ask(V4.frontend()).producer, "resolver");
}

fn with_the_guards_full_a_new_pod_leaks_nothing_and_an_old_one_keeps_its_routes(lab: &Lab) {
    let (node, outside, _resolver) = shop(lab);
    let old = lab.pod(&node, "shop/old");
    let agent = lab.pod_agent(&node).flag("--audit-interval=0s").start();
    wait_for_fence(&node);
    crate::hook::stunt(&node, "guards");
    let mut guards = pinned_map::<32, 1>(&node, "guards");
    let key = |number: u64| {
        [number.to_ne_bytes(), [0xff; 8], [0; 8], [0; 8]].concat().try_into().unwrap()
    };
    let junk: Vec<[u8; 32]> =
        (1..).map(key).take_while(|key| guards.insert(key, [1], 0).is_ok()).collect();

    // Two for its own addresses, and none for the route's.
    junk[..2].iter().for_each(|key| guards.remove(key).unwrap());
    let new = lab.pod(&node, "shop/new");
    until(
        || agent.admin.get("/routes").1,
        |routes| routes.contains("cannot enlarge the guards map"),
    );
    assert_eq!(leaks(&new, &outside), [0, 0]);
    lab.api.patch(old.object(), "", json!({"metadata": {"labels": {"touched": "yes"}}}));
    old.ask(V4.frontend());

    junk[2..100].iter().for_each(|key| guards.remove(key).unwrap());
    agent.wait_for_pod(&new, 1);
}

fn started_at(pod: &Object, time: Timestamp) -> Object {
    let state = json!({"running": {"startedAt": time.strftime("%FT%TZ").to_string()}});
    let status = json!({"name": "web", "state": state, "ready": true, "restartCount": 0, "image": "web", "imageID": ""});
    pod.clone().set("/status/containerStatuses", [status])
}

fn the_heir_of_a_lingering_pods_address_has_only_its_own_routes(lab: &Lab) {
    let (node, _outside, _resolver) = shop(lab);
    let web = lab.pod(&node, "shop/web");
    let mut agent = lab.pod_agent(&node).start();
    lab.api.set_status(&started_at(web.object(), Timestamp::now() - 10.seconds()));
    web.ask(V4.frontend());
    let_writes_settle(std::slice::from_ref(&agent));
    web.unplug();

    let heir = lab.starting_pod(&node, "other/heir", |pod| pod);
    for address in web.addresses() {
        heir.netns.ip(&format!("address add {address} dev eth0"));
        node.netns.ip(&format!("route add {address} dev {}", heir.interface));
    }
    let ask = || {
        let socket = heir.bind((web.address(V4), 0).into());
        socket
            .connect(V4.frontend())
            .and_then(|()| dns::ask(&socket, dns::WHOAMI, lab::PATIENCE / 100))
    };
    let assert_unserved = |agent: &Agent| {
        let_writes_settle(std::slice::from_ref(agent));
        assert!(ask().is_err());
        assert!(agent.admin.get("/routes").1.contains("a sandbox that exists"));
    };
    assert_unserved(&agent);
    // As after a reboot, nothing is left to say which veth was whose.
    drop(agent);
    node.netns
        .enter(|| lab::run(lab.serviceroute().args(["cleanup", "--pin-dir"]).arg(node.pin_dir())));
    agent = lab.pod_agent(&node).start();
    assert_unserved(&agent);

    lab.api.set_status(&started_at(
        &heir.object().clone().set("/status", &web.object()["status"]),
        Timestamp::now(),
    ));
    lab.api.apply(&lab::pods::route("other", "dns/resolver"));
    lab::eventually(ask);
    let installed = agent.pod_routes().into_iter().filter(|route| route["installed"] == true);
    assert!(installed.into_iter().all(|route| route["consumer"] != "shop/web"));
}

fn a_pod_keeps_its_routes_while_binding_it_again_fails(lab: &Lab) {
    let (node, _outside, resolver) = shop(lab);
    let web = lab.pod(&node, "shop/web");
    let runtime = lab::nri::Runtime::listen(lab.path("nri.sock"));
    let agent = lab
        .pod_agent(&node)
        .env("SERVICEROUTE_NRI_SOCKET", &runtime.socket)
        .flag("--audit-interval=0s")
        .spawn();
    let _plugin = runtime.accept(&[&resolver.sandbox, &web.sandbox]);
    agent.public.wait_until_ready();
    let traffic = lab::Traffic::from_new_ports(&web, V4.frontend());
    crate::hook::stunt(&node, "workloads");
    let mut workloads = pinned_map::<8, 72>(&node, "workloads");
    let junk: Vec<_> = (1u64..)
        .map(u64::to_ne_bytes)
        .take_while(|key| workloads.insert(key, [0; 72], 0).is_ok())
        .collect();
    // A mirror's ID needs an entry of its own, for which there is no room.
    lab.api.delete(web.object());
    let mirror = web
        .object()
        .clone()
        .set("/metadata/annotations", json!({"kubernetes.io/config.mirror": web.object().uid()}));
    lab.api.apply(&mirror);
    until(|| agent.process.log(), |log| log.contains("cannot enlarge the workloads map"));
    traffic.check();
    junk[..100].iter().for_each(|key| workloads.remove(key).unwrap());
    agent.wait_for_pod(&web, 1);
    traffic.assert_none_lost();
}
