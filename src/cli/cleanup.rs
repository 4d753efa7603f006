//! `serviceroute cleanup`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::apps::v1::DaemonSet;
use tokio::time::{sleep, timeout};

use super::Exit;
use super::options::{Cluster, DEFAULT_PIN_DIR};
use super::output::print;
use crate::k8s::watch::Failure;
use crate::model::Key;

const ROLLOUT: Duration = Duration::from_mins(3);

#[derive(clap::Args)]
pub struct Args {
    /// The directory that the agent was given
    #[arg(long, env = "SERVICEROUTE_PIN_DIR", default_value = DEFAULT_PIN_DIR, value_name = "PATH")]
    pin_dir: PathBuf,
    /// Afterwards, stay until told to stop, as a DaemonSet's container must
    #[arg(long)]
    stay: bool,
    /// Instead, wait up to 3m for this DaemonSet to have cleaned every node, as the chart's uninstall does
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "stay")]
    await_daemonset: Option<Key>,
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let Some(key) = &args.await_daemonset else { return clean(args).await };
    let sets = kube::Api::<DaemonSet>::namespaced(cluster.connect().await?, key.namespace());
    let rollout = async {
        loop {
            match sets.get_opt(key.name()).await.map_err(Failure::from) {
                Ok(Some(set)) if has_rolled_out(&set) => return Ok(()),
                Err(failure @ Failure::Forbidden(_)) => return Err(failure),
                _ => sleep(Duration::from_millis(500)).await,
            }
        }
    };
    match timeout(ROLLOUT, rollout).await {
        Ok(result) => result
            .with_context(|| format!("cannot read DaemonSet {key}"))
            .and_then(|()| print("Every node is clean.\n"))
            .map(|()| Exit::Yes),
        Err(_) => print(&format!(
            "DaemonSet {key} is not ready on every node, so some may not be clean.\n"
        ))
        .map(|()| Exit::No),
    }
}

fn has_rolled_out(set: &DaemonSet) -> bool {
    set.status.as_ref().is_some_and(|status| {
        let counts = [status.number_ready, status.updated_number_scheduled.unwrap_or_default()];
        status.observed_generation >= set.metadata.generation
            && counts == [status.desired_number_scheduled; 2]
    })
}

#[cfg(target_os = "linux")]
async fn clean(args: Args) -> anyhow::Result<Exit> {
    let pins = crate::dataplane::kernel::Pins::lock(&args.pin_dir)?;
    let routes = crate::sources::attachments::probes::connect::remove_routes().await;
    let tunnel = crate::dataplane::kernel::tunnel::remove_devices();
    // First, since without the programs it would stop every pod.
    let fence = crate::dataplane::kernel::Fence::remove();
    let links =
        pins.remove_all().with_context(|| format!("cannot clear {}", args.pin_dir.display()))?;
    routes.context("cannot remove the health probes' routes")?;
    tunnel.context("cannot remove the tunnel's devices")?;
    fence.context("cannot remove the nftables table")?;
    print(&format!(
        "Nothing is left on this node, and no pod here is confined any more. Interfaces unhooked: {links}\n"
    ))?;
    if args.stay {
        crate::server::termination().await?;
    }
    Ok(Exit::Yes)
}

#[cfg(not(target_os = "linux"))]
async fn clean(_: Args) -> anyhow::Result<Exit> {
    anyhow::bail!("the dataplane exists only on Linux; run this on the node")
}
