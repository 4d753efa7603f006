//! `serviceroute cleanup`

use std::path::PathBuf;

use super::Exit;
use super::options::DEFAULT_PIN_DIR;

#[derive(clap::Args)]
pub struct Args {
    /// The directory that the agent was given
    #[arg(long, env = "SERVICEROUTE_PIN_DIR", default_value = DEFAULT_PIN_DIR, value_name = "PATH")]
    pin_dir: PathBuf,
    /// Afterwards, stay until told to stop, as a DaemonSet's container must
    #[arg(long)]
    stay: bool,
}

#[cfg(target_os = "linux")]
pub async fn run(args: Args) -> anyhow::Result<Exit> {
    use anyhow::Context;

    let pins = crate::dataplane::kernel::Pins::lock(&args.pin_dir)?;
    let routes = crate::health::connect::remove_routes().await;
    let links =
        pins.remove_all().with_context(|| format!("cannot clear {}", args.pin_dir.display()))?;
    routes.context("cannot remove the health probes' routes")?;
    super::output::print(&format!("Nothing is left on this node. Interfaces unhooked: {links}\n"))?;
    if args.stay {
        crate::server::termination().await?;
    }
    Ok(Exit::Yes)
}

#[cfg(not(target_os = "linux"))]
pub async fn run(_: Args) -> anyhow::Result<Exit> {
    anyhow::bail!("the dataplane exists only on Linux; run this on the node")
}
