//! etcd is restored from a backup. Whatever is watching must notice, and list again.

use lab::builtin::pod;
use lab::objects::attachment;
use lab::{Family::V6, Lab, Signal, eventually, until_eq};

use crate::harness::{BINARY, scenarios};

scenarios! {
    [Root] =>
        the_restore_is_seen_and_the_versions_soon_pass_ours,
        the_restore_goes_unseen_and_the_versions_stay_behind,
        the_restore_is_seen_only_as_a_proxys_errors;
}

/// What a client sees while the server is down.
#[derive(Clone, Copy)]
enum Outage {
    Refusals,
    ProxysErrors,
}

fn the_restore_is_seen_and_the_versions_soon_pass_ours() {
    restore(Some(Outage::Refusals));
}

fn the_restore_is_seen_only_as_a_proxys_errors() {
    restore(Some(Outage::ProxysErrors));
}

fn the_restore_goes_unseen_and_the_versions_stay_behind() {
    restore(None);
}

fn restore(outage: Option<Outage>) {
    let lab = Lab::start(BINARY);
    let (node, blue) = (lab.node("node-a"), lab.tenant("blue", 1, V6));
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    lab.api.apply(&pod("shop/kept", &[]));
    let backup = lab.control_plane.back_up();
    let write_much = |round: &str| {
        for number in 0..200 {
            lab.api.apply(
                &attachment("filler", &blue.vpc, "node-b")
                    .without("/status")
                    .label("write", &format!("{round}{number}")),
            );
        }
    };
    write_much("a");
    let undone = lab.consumer(&node, "undone", &blue);
    lab.api.apply(&pod("shop/undone", &["10.0.0.1"]));
    let (_proxy, proxied) = lab.control_plane.kubectl_proxy();
    let kubeconfig = |account| match outage {
        Some(Outage::ProxysErrors) => proxied.clone(),
        _ => lab.control_plane.kubeconfig(account),
    };
    let agent = lab.agent(&node).kubeconfig(kubeconfig("agent")).start();
    let server = lab.lookup_server(kubeconfig("lookup"), &[]);
    let holder = || server.http.json("/v1/ip/10.0.0.1")["name"].take();
    undone.ask(blue.frontend);
    until_eq(holder, "undone");

    if let Some(outage) = outage {
        lab.control_plane.kill();
        let sign = match outage {
            Outage::Refusals => "Connection refused",
            Outage::ProxysErrors => "answered 500",
        };
        for process in [&agent.process, &server.process] {
            let refusals = || {
                process
                    .log()
                    .lines()
                    .filter(|it| it.contains(sign))
                    .map(String::from)
                    .collect::<String>()
            };
            lab::until(refusals, |log| {
                log.contains("VPCAttachment")
                    && (log.contains(r#""Pod""#) || log.contains("BGPRouter"))
            });
        }
    }
    [&agent.process, &server.process].into_iter().for_each(|it| it.signal(Signal::SIGSTOP));
    lab.control_plane.restore(&backup);
    let new = lab.consumer(&node, "new", &blue);
    lab.api.apply(&pod("shop/z-new", &["10.0.0.1"]));
    if outage.is_some() {
        write_much("b");
        write_much("c");
    }
    [&agent.process, &server.process].into_iter().for_each(|it| it.signal(Signal::SIGCONT));

    eventually(|| new.try_ask(blue.frontend));
    assert!(undone.try_ask(blue.frontend).is_err());
    until_eq(holder, "z-new");
}
