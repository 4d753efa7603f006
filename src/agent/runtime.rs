//! Follows the container runtime's sandboxes, and holds each new one until it has its routes.

use std::collections::HashSet;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Agent;
use super::controller::Controller;
use super::state::Gate;
use crate::metrics::{durations, register};
use crate::sources::pods::Sandbox;
use crate::sources::pods::nri::{Call, Error, Pending, Plugin};

const LONGEST_HOLD: Duration = Duration::from_millis(500);
/// The runtime starts one sandbox at a time, so holds that wait for the API server add up. This is for
/// all of them, until the agent has caught up with it.
const OUTAGE_ALLOWANCE: Duration = Duration::from_secs(2);
const RECONNECT: Duration = Duration::from_millis(100);
/// How long the runtime may take over each step up to its list of sandboxes.
const GREETING: Duration = Duration::from_secs(5);

struct Metrics {
    connected: Gauge,
    malformed: Counter,
    failed: Counter,
    holds: Histogram,
}

impl Metrics {
    fn new(registry: &mut Registry) -> Self {
        let (ours, holds) = (registry.sub_registry_with_prefix("serviceroute"), durations());
        ours.register(
            "pod_start_held_seconds",
            "Time that a new pod waited for its routes",
            holds.clone(),
        );
        Self {
            connected: register(
                ours,
                "nri_connected",
                "1 while new pods are held until they have their routes",
            ),
            malformed: register(
                ours,
                "nri_malformed_frames",
                "Frames from the runtime that could not be read",
            ),
            failed: register(
                ours,
                "pod_starts_failed",
                "Starts that were failed because the pod could not be confined",
            ),
            holds,
        }
    }
}

pub fn follow(agent: Agent, socket: PathBuf) -> impl Future<Output = ()> {
    let metrics = agent.update(|state, _| {
        state.gates.insert(Gate::Runtime);
        Metrics::new(&mut state.registry)
    });
    async move {
        let (mut allowance, mut seen) = (OUTAGE_ALLOWANCE, None);
        loop {
            let Err(error) = serve(&agent, &socket, &metrics, &mut allowance, &mut seen).await;
            metrics.connected.set(0);
            metrics.malformed.inc_by(matches!(error, Error::Malformed(_)).into());
            if agent.read(|state| state.has_runtime != Some(false)) {
                warn!(
                    socket = %socket.display(),
                    cause = ?error.to_string(),
                    "without NRI, a new pod's first packets may come before its routes; retrying"
                );
                set_sandboxes(&agent, None);
            }
            sleep(RECONNECT).await;
        }
    }
}

/// `seen` has the sandboxes that were held or listed, once there has been a list.
async fn serve(
    agent: &Agent,
    socket: &Path,
    metrics: &Metrics,
    allowance: &mut Duration,
    seen: &mut Option<HashSet<String>>,
) -> Result<Infallible, Error> {
    let (mut plugin, mut listed) = (Plugin::register(socket).await?, Vec::new());
    loop {
        let Pending { call, mut reply } = match metrics.connected.get() {
            0 => timeout(GREETING, plugin.next()).await.map_err(std::io::Error::from)??,
            _ => plugin.next().await?,
        };
        let mut held = None;
        match call {
            Ok(Call::Run(sandbox)) => {
                held = Some(sandbox.id.clone());
                let (pod, key) = (sandbox.pod(), sandbox.key.clone());
                metrics.holds.observe(hold(agent, sandbox, allowance).await.as_secs_f64());
                let objection = agent.read(|state| {
                    let Controller { sources, cx } = &state.controller;
                    sources.pods.objection_to(
                        pod,
                        cx.has_started && state.watches.are_current(),
                        cx,
                    )
                });
                if let Some(why) = objection {
                    warn!(pod = %key, why, "failing a pod's start");
                    metrics.failed.inc();
                    reply.fail(why);
                }
            }
            Ok(Call::Stop { pod, id }) => {
                seen.iter_mut().for_each(|seen| _ = seen.remove(&id));
                agent.update(|state, _| {
                    state.controller.with(|sources, cx| sources.pods.stop_sandbox(pod, &id, cx))
                });
            }
            Ok(Call::Synchronize { sandboxes, has_more }) => {
                // The runtime lists stopped sandboxes too.
                listed.extend(
                    sandboxes.into_iter().filter(|sandbox| sandbox.namespace_file.exists()),
                );
                if !has_more {
                    info!(sandboxes = listed.len(), "connected to the runtime through NRI");
                    metrics.connected.set(1);
                    take_list(agent, std::mem::take(&mut listed), seen);
                }
            }
            Ok(Call::Configure | Call::Other) => {}
            Err(error) => {
                warn!(%error, "cannot read a call from the runtime");
                metrics.malformed.inc();
            }
        }
        // A runtime that has given up on a stalled agent has hung up too.
        plugin.answer(reply).await?;
        seen.iter_mut().zip(held).for_each(|(seen, id)| _ = seen.insert(id));
    }
}

/// Those that are new have started without a hold.
fn take_list(agent: &Agent, listed: Vec<Sandbox>, seen: &mut Option<HashSet<String>>) {
    let is_new = |sandbox: &&Sandbox| match &seen {
        Some(seen) => !seen.contains(&sandbox.id),
        None => agent.read(|state| state.controller.cx.ledger.dataplane.has_missed(sandbox.pod())),
    };
    let unheld: Vec<_> = listed.iter().filter(is_new).map(Sandbox::pod).collect();
    *seen = Some(listed.iter().map(|sandbox| sandbox.id.clone()).collect());
    set_sandboxes(agent, Some(listed));
    agent.update(|state, _| state.controller.sources.pods.note_unheld(unheld));
}

fn set_sandboxes(agent: &Agent, all: Option<Vec<Sandbox>>) {
    agent.update(|state, _| {
        (state.has_runtime, state.lease_is_stale) = (Some(all.is_some()), true);
        state.controller.with(|sources, cx| sources.pods.set_sandboxes(all, cx));
        state.gates.remove(&Gate::Runtime);
    });
}

async fn hold(agent: &Agent, sandbox: Sandbox, allowance: &mut Duration) -> Duration {
    let (started, pod, key) = (Instant::now(), sandbox.pod(), sandbox.key.clone());
    // A route that was written before the pod may be waiting for its Service's first list.
    let released =
        agent.until(|state, _| (!state.interest.is_about_to_release()).then_some(()).ok_or(None));
    let _ = timeout(LONGEST_HOLD / 2, released).await;
    agent.update(|state, _| {
        state.controller.with(|sources, cx| sources.pods.run_sandbox(sandbox, cx))
    });
    let (is_current, is_known) = agent.read(|state| {
        let Controller { sources, cx } = &state.controller;
        (
            cx.has_started && state.watches.are_current(),
            cx.has_started && sources.pods.knows_namespace(key.namespace()),
        )
    });
    if is_current {
        *allowance = OUTAGE_ALLOWANCE;
    }
    let longest = if is_known { LONGEST_HOLD } else { LONGEST_HOLD.min(*allowance) };
    let ready = agent.until(|state, _| {
        let Controller { sources, cx } = &state.controller;
        sources.pods.is_pod_ready(pod, cx).then_some(()).ok_or(None)
    });
    if longest.is_zero() || timeout(longest.saturating_sub(started.elapsed()), ready).await.is_err()
    {
        warn!(pod = %key, "a pod starts before the agent knows its routes");
        agent.update(|state, _| state.controller.sources.pods.note_unheld([pod]));
    }
    if !is_known {
        *allowance = allowance.saturating_sub(started.elapsed());
    }
    started.elapsed()
}
