//! A producer's node goes silent, under a route and under kube-proxy at once.

use std::net::SocketAddr;
use std::process::Command;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use lab::dns::{self, WHOAMI};
use lab::objects::Object;
use lab::pods::{route, service, slices};
use lab::{Agent, Background, Family::V4, Lab, Node, Pod, Process, assets, eventually};
use serde_json::json;

use crate::report::{Report, Samples};
use crate::{BINARY, churn, kube_proxy, large_cluster, pods, site};

const CLUSTER_IP: &str = "10.96.0.53";
/// With one of two producers dead, so many answers in a row do not come by chance.
const STREAK: usize = 40;

pub fn run(report: &mut Report) {
    let lab = Lab::start(BINARY);
    let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
    nodes[0].netns.ip("route add 10.102.0.0/16 via 10.250.0.2\nroute add default via 10.250.0.254");
    nodes[1].netns.ip("route add 10.101.0.0/16 via 10.250.0.1");
    let ready = json!([{"type": "Ready", "status": "True"}]);
    let producers =
        [0, 1].map(|node| lab.pod(&nodes[node], &format!("dns/resolver-{node}")).serving());
    let web = lab.pod(&nodes[0], "shop/web");
    let service = service("dns/resolver")
        .set("/spec/clusterIP", CLUSTER_IP)
        .set("/spec/selector/app", "resolver");
    let mut template = slices(&service, &[])[0]["ports"].clone();
    template
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|it| (it["targetPort"], it["port"]) = (it["port"].clone(), 53.into()));
    lab.api.apply_all([
        service.set("/spec/ports", template),
        route("dns", "dns/resolver").set("/spec/to/locality", "Any"),
    ]);
    for pod in &producers {
        lab.api.apply(
            &pod.object().clone().label("app", "resolver").set("/status/conditions", &ready),
        );
    }
    let mut heartbeats = Vec::from(nodes.each_ref().map(|node| heartbeat(&lab, &node.name)));
    // It writes the slices, and judges the nodes, with its default settings.
    let mut manager = Command::new(assets::program("kube-controller-manager"));
    manager.args([
        "--controllers=endpointslice,nodelifecycle",
        "--leader-elect=false",
        "--secure-port=0",
        "--kubeconfig",
    ]);
    let _manager =
        Process::spawn(manager.arg(lab.control_plane.kubeconfig("admin")), lab.path("manager.log"));
    let _proxy = kube_proxy::start(&lab, &nodes[0], "nftables", &[]);
    let agents = nodes.each_ref().map(|node| lab.pod_agent(node).as_shipped().start());

    let _crowd = add_crowd(&lab, &nodes[0], &agents[0], report);

    let servers = [V4.frontend(), (CLUSTER_IP.parse::<std::net::IpAddr>().unwrap(), 53).into()];
    let is_far_answering = |server| {
        eventually(|| {
            web.try_ask(server).ok().filter(|it| it.producer == "resolver-1").ok_or("it is not")
        })
    };
    let cable = |state| lab::Netns::current().ip(&format!("link set management2 {state}"));
    let fail = |_| {
        is_far_answering(servers[0]);
        sleep(Duration::from_millis(fastrand::u64(500..1500)));
        cable("nomaster");
        let seconds = recovery(&web, servers[0]);
        cable("master management");
        seconds
    };
    let ours: Samples = (0..report.scaled(10)).map(fail).collect();
    let result = format!("p50 {:.1} s, worst {:.1} s", ours.median(), ours.percentile(100));
    report.row(
        "New flows leave a silent node, among those",
        "at most 3 s",
        result,
        Some(ours.percentile(100) <= 3.0),
    );

    servers.into_iter().for_each(|server| drop(is_far_answering(server)));
    cable("nomaster");
    heartbeats.pop();
    let [ours, theirs] = thread::scope(|scope| {
        servers
            .map(|server| {
                let web = &web;
                scope.spawn(move || recovery(web, server))
            })
            .map(|it| it.join().unwrap())
    });
    report.note(
        "The same fault for both at once",
        format!("{ours:.1} s, against kube-proxy's {theirs:.1} s"),
    );
    drop(agents);
}

/// Gives the pods a route to a producer on each of 5,000 more nodes. One real node answers for all of them.
fn add_crowd(lab: &Lab, home: &Node, agent: &Agent, report: &mut Report) -> (Agent, Node) {
    let stand_in = lab.pod_node("stand-in");
    stand_in.netns.run(&format!(
        "nft add table ip crowd ; add chain ip crowd in {{ type nat hook prerouting priority -100 ; }} ;
        add rule ip crowd in ip daddr 10.200.0.0/16 dnat to {}",
        stand_in.address
    ));
    home.netns.ip(&format!("route add 10.200.0.0/16 via {}", stand_in.address));
    let stand_ins_agent = lab.pod_agent(&stand_in).as_shipped().start();
    let service = lab.api.apply(&pods::nth_service(0));
    site::apply_all(lab, (0..pods::NODES).map(large_cluster::nth_record));
    site::apply_all(
        lab,
        (0..pods::NODES).step_by(100).map(|first| pods::slice_of(&service, first, 100, 100)),
    );
    lab.api.apply(&pods::nth_route(0, "shop"));

    // Each ping is answered, and each answer counted. So are the few pings of the other real node.
    let answers = || agent.metric(r#"serviceroute_packets_total{outcome="peer_check"}"#);
    let began = answers();
    lab::until(answers, |&count| count > began + pods::NODES as f64);
    sleep(Duration::from_secs(3));
    let before = answers();
    sleep(Duration::from_secs(10));
    let [peers, silent] =
        ["", "_unreachable"].map(|end| agent.metric(&format!("serviceroute_tunnel_peers{end}")));
    assert!(peers > pods::NODES as f64 && silent == 0.0, "{silent} of {peers} peers are silent");
    report.within(
        "Tunnel checks when idle, with a producer on each of 5,000 nodes",
        10.0,
        (answers() - before) / 10.0,
        "a second",
        "",
    );
    (stand_ins_agent, stand_in)
}

/// What a kubelet does to be taken for alive.
fn heartbeat(lab: &Lab, node: &str) -> Background {
    let (api, lease) = (
        lab.api.clone(),
        Object::new("coordination.k8s.io/v1", "Lease", &format!("kube-node-lease/{node}")),
    );
    api.patch(
        &Object::new("v1", "Node", node),
        "/status",
        json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}),
    );
    churn::steadily(0.5, move |_| {
        drop(
            api.apply(
                &lease.clone().set("/spec/renewTime", format!("{:.6}", jiff::Timestamp::now())),
            ),
        )
    })
}

/// The seconds until the last query that is lost.
fn recovery(web: &Pod, server: SocketAddr) -> f64 {
    let (started, mut last_loss, mut streak) = (Instant::now(), Duration::ZERO, 0);
    while streak < STREAK {
        assert!(started.elapsed() < Duration::from_mins(3), "queries are still lost");
        streak += 1;
        if dns::ask(&web.udp(0, server), WHOAMI, Duration::from_millis(20)).is_err() {
            (last_loss, streak) = (started.elapsed(), 0);
        }
    }
    last_loss.as_secs_f64()
}
