//! Forwarding outlives the agent, until `cleanup`.

use std::fs;
use std::process::{Command, Output};

use lab::{Family::V6, Lab, Node, Relay, Signal, Traffic, eventually, until};
use serde_json::json;

use crate::harness::{BINARY, scenarios};

scenarios! {
    [Root] =>
        a_kill_and_a_restart_lose_no_packet,
        leftovers_go_only_after_the_stores_have_synced,
        another_layout_is_replaced_without_losing_a_connection,
        a_former_fabric_interface_is_unhooked,
        a_second_agent_and_cleanup_keep_off_a_live_agents_pins,
        cleanup_leaves_nothing_forwarding,
        a_missing_bpffs_gets_one_clear_message;
    [Root, Program("setpriv")] =>
        a_missing_capability_gets_one_clear_message;
}

fn cleanup(node: &Node) -> Output {
    let mut command = Command::new(BINARY);
    node.netns
        .enter(|| command.args(["cleanup", "--pin-dir"]).arg(node.pin_dir()).output())
        .unwrap()
}

fn a_kill_and_a_restart_lose_no_packet(lab: &Lab) {
    let nodes = ["node-a", "node-b"].map(|name| lab.node(name));
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&nodes[0], "resolver", &[&blue]);
    let consumers = [lab.consumer(&nodes[0], "near", &blue), lab.consumer(&nodes[1], "far", &blue)];
    let start = || nodes.each_ref().map(|node| lab.agent(node).start());
    let mut agents = start();
    let traffic = consumers
        .each_ref()
        .map(|web| [Traffic::udp(web, blue.frontend), Traffic::tcp(web, blue.frontend)]);

    for signal in [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGKILL] {
        for agent in &mut agents {
            agent.process.signal(signal);
            let status = eventually(|| agent.process.exit_status().ok_or("it still runs"));
            assert_eq!(status.success(), signal == Signal::SIGTERM);
        }
        traffic[1][0].next(20);
        agents = start();
    }
    traffic.into_iter().flatten().for_each(Traffic::assert_none_lost);
    agents.iter().for_each(lab::Agent::assert_no_repairs);
}

fn leftovers_go_only_after_the_stores_have_synced(lab: &Lab) {
    let node = lab.node("node-a");
    let [blue, green] = [lab.tenant("blue", 1, V6), lab.tenant("green", 2, V6)];
    let _resolver = lab.resolver(&node, "resolver", &[&blue, &green]);
    let [kept, deleted] = [&blue, &green].map(|tenant| lab.consumer(&node, "web", tenant));
    drop(lab.agent(&node).start());
    let traffic = Traffic::udp(&kept, blue.frontend);
    lab.api.delete(&green.policies[0]);

    let relay = Relay::to(lab.control_plane.address);
    relay.cut_after(1);
    let kubeconfig = lab.control_plane.kubeconfig_with(relay.address, json!({"token": "agent"}));
    let agent = lab.agent(&node).kubeconfig(kubeconfig).spawn();
    until(|| relay.cuts(), |&cuts| cuts >= 14);
    assert_eq!((agent.public.get("/healthz").0, agent.public.get("/readyz").0), (200, 503));
    deleted.ask(green.frontend);

    relay.cut_after(0);
    agent.public.wait_until_ready();
    assert!(deleted.try_ask(green.frontend).is_err());
    traffic.assert_none_lost();
}

fn another_layout_is_replaced_without_losing_a_connection(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    drop(lab.agent(&node).start());
    let traffic = Traffic::tcp(&web, blue.frontend);

    let layouts = || {
        let names = fs::read_dir(node.pin_dir()).unwrap().map(|entry| entry.unwrap().file_name());
        names.filter(|name| name.to_string_lossy().starts_with("maps")).collect::<Vec<_>>()
    };
    for version in ["maps-v0-65536", "maps-v999-65536"] {
        fs::rename(node.pin_dir().join(&layouts()[0]), node.pin_dir().join(version)).unwrap();
        let agent = lab.agent(&node).start();
        assert_eq!(layouts(), ["maps-v4"]);
        web.ask(blue.frontend);
        agent.assert_no_repairs();
    }
    traffic.assert_none_lost();
}

fn a_former_fabric_interface_is_unhooked(lab: &Lab) {
    let node = lab.node("node-a");
    let hooks = || fs::read_dir(node.pin_dir().join("links")).unwrap().count();
    drop(lab.agent(&node).start());
    assert_eq!(hooks(), 1);

    let _agent = lab.agent(&node).flag("--fabric-interface=another").start();
    assert_eq!(hooks(), 0);
}

fn a_second_agent_and_cleanup_keep_off_a_live_agents_pins(lab: &Lab) {
    let node = lab.node("node-a");
    let _first = lab.agent(&node).start();

    let mut second = lab.agent(&node).process();
    assert_eq!(eventually(|| second.exit_status().ok_or("it still runs")).code(), Some(2));
    assert!(second.log().contains("a running agent holds"), "{}", second.log());
    assert_eq!(cleanup(&node).status.code(), Some(2));
    assert!(node.pin_dir().join("links").exists());
}

fn cleanup_leaves_nothing_forwarding(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant_with("blue", 1, V6, |endpoint| endpoint.spread(53));
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    let rules = || node.netns.run("ip -6 rule");
    let untouched = rules();
    let agent = lab.agent(&node).start();
    until(rules, |rules| *rules != untouched);
    drop(agent);
    web.ask(blue.frontend);

    assert!(cleanup(&node).status.success());
    eventually(|| web.try_ask(blue.frontend).err().ok_or("it is still answered"));
    assert!(!node.pin_dir().exists());
    assert_eq!(rules(), untouched);
    assert!(cleanup(&node).status.success(), "a clean node is no error");
}

fn a_missing_bpffs_gets_one_clear_message(lab: &Lab) {
    let node = lab.node("node-a");
    let mut agent = lab.agent(&node).env("SERVICEROUTE_PIN_DIR", lab.path("pins")).process();
    assert_eq!(eventually(|| agent.exit_status().ok_or("it still runs")).code(), Some(2));
    assert!(
        agent.log().lines().count() == 1 && agent.log().contains("mount -t bpf"),
        "{}",
        agent.log()
    );
}

fn a_missing_capability_gets_one_clear_message(lab: &Lab) {
    let node = lab.node("node-a");
    for capabilities in ["-all", "-all,+bpf,+perfmon", "-all,+bpf,+net_admin"] {
        let mut command = Command::new("setpriv");
        command.args([
            "--bounding-set",
            capabilities,
            BINARY,
            "run",
            "--node=node-a",
            "--kubeconfig",
        ]);
        command.arg(lab.control_plane.kubeconfig("agent")).arg("--pin-dir").arg(node.pin_dir());
        let mut agent =
            node.netns.enter(|| lab::Process::spawn(&mut command, lab.path("agent.log")));
        assert_eq!(eventually(|| agent.exit_status().ok_or("it still runs")).code(), Some(2));
        let said = agent.log();
        assert!(
            said.len() < 300 && said.contains("BPF, NET_ADMIN and PERFMON"),
            "{capabilities}: {said}"
        );
    }
}
