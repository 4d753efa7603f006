//! Opens the kernel's dataplane, and runs the tasks that keep it in step with the node.

use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::state::Gate;
use super::{Agent, Settings, events, flow_log, probes, runtime, tunnel};
use crate::api::Workloads;
use crate::dataplane::LinkEvent;
use crate::dataplane::kernel::tunnel::Keys;
use crate::dataplane::kernel::{Kernel, Options, watch_links};
use crate::model::NodeId;

const HOUSEKEEPING: Duration = Duration::from_millis(250);
/// Lets a burst of changes to the routing table, which a fabric makes by the thousand, cost one check.
const REROUTE_DELAY: Duration = Duration::from_millis(200);

pub fn start_dataplane(
    settings: &Settings,
    client: &Client,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<Agent> {
    let hooked = Arc::new(Notify::new());
    let (kernel, events, peers) = Kernel::open(&Options {
        hooked: hooked.clone(),
        node: NodeId::of(&settings.node),
        pin_dir: settings.pin_dir.clone(),
        max_routes: settings.max_routes,
        max_flows: settings.max_flows,
        max_consumer_flows: settings.max_consumer_flows,
        fabric: settings.fabric.clone(),
        tunnel_port: settings.has_tunnel().then_some(settings.tunnel_port),
        encryption: settings.encryption,
        has_flow_log: settings.has_flow_log,
    })?;
    release_free_memory();
    let maps = kernel.maps();
    let agent = Agent::new(settings, Box::new(kernel));
    agent.update(|state, _| state.gates.insert(Gate::Links));
    tasks.spawn(follow_links(agent.clone(), !settings.fabric.is_empty()));
    tasks.spawn(follow_hooks(agent.clone(), hooked));
    tasks.spawn(keep_house(agent.clone()));
    tasks.spawn(probes::run(agent.clone()));
    tasks.spawn(events::relay(agent.clone(), events));
    if settings.has_flow_log {
        flow_log::start(&agent)?;
    }
    if settings.workloads.contains(&Workloads::Pods) {
        tasks.spawn(runtime::follow(agent.clone(), settings.nri_socket.clone()));
    }
    if settings.has_tunnel() {
        tasks.spawn(tunnel::follow_secret(
            agent.clone(),
            client.clone(),
            settings,
            Keys::open(&maps)?,
        ));
        tasks.spawn(tunnel::check_peers(agent.clone(), peers));
    }
    Ok(agent)
}

async fn follow_links(agent: Agent, has_fabric: bool) {
    let rerouted = Notify::new();
    let links = watch_links(has_fabric, |event| match event {
        LinkEvent::Rerouted => rerouted.notify_one(),
        event => agent.update(|state, _| {
            state.controller.apply_link_event(event);
            state.gates.remove(&Gate::Links);
            state.probes_are_stale = true;
        }),
    });
    let routes = async {
        loop {
            rerouted.notified().await;
            agent.update(|state, _| state.controller.apply_link_event(LinkEvent::Rerouted));
            sleep(REROUTE_DELAY).await;
        }
    };
    tokio::join!(links, routes);
}

async fn follow_hooks(agent: Agent, hooked: Arc<Notify>) {
    loop {
        hooked.notified().await;
        agent.update(|state, _| state.controller.follow_hooks());
    }
}

/// Loading the programs and the first lists each free megabytes, which glibc would keep.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes only a number, and frees nothing that is in use.
    unsafe {
        nix::libc::malloc_trim(0)
    };
}

async fn keep_house(agent: Agent) {
    agent.started().await;
    release_free_memory();
    loop {
        // It seldom changes anything that another task waits for.
        let has_more = agent.state.lock().controller.cx.ledger.dataplane.tidy();
        let keys = agent.read(|state| state.controller.cx.ledger.dataplane.protection().keys);
        if agent.read(|state| state.directory.keys != keys) {
            agent.update(|state, _| state.directory.keys = keys);
        }
        sleep(if has_more { Duration::from_millis(5) } else { HOUSEKEEPING }).await;
    }
}
