//! `serviceroute run`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;

use super::options::{
    AgentNamespace, Cluster, DEFAULT_ADMIN_ADDR, DEFAULT_PIN_DIR, Fabric, duration, node_name,
    socket_address,
};
use super::{Exit, LogFormat};
use crate::agent::{self, Settings};
use crate::api::Workloads;
use crate::model::{Encryption, Name};
use crate::sources::attachments::requeue::Mode;

#[derive(clap::Args)]
pub struct Args {
    /// This node's name [default: $NODE_NAME]
    #[arg(long, env = "SERVICEROUTE_NODE", value_name = "NAME")]
    node: Option<String>,
    /// What to give routes to; one, or both with a comma
    #[arg(
        long,
        env = "SERVICEROUTE_WORKLOADS",
        default_value = "attachments",
        value_delimiter = ',',
        value_name = "KINDS"
    )]
    workloads: Vec<Workloads>,
    #[command(flatten)]
    agents: AgentNamespace,
    /// The container runtime's NRI socket, through which new pods wait for their routes
    #[arg(
        long,
        env = "SERVICEROUTE_NRI_SOCKET",
        default_value = "/var/run/nri/nri.sock",
        value_name = "PATH"
    )]
    nri_socket: PathBuf,
    /// The tunnel's UDP port, which must be the same on every node; WireGuard takes the next two
    #[arg(long, env = "SERVICEROUTE_TUNNEL_PORT", default_value = "8479", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    tunnel_port: u16,
    /// When WireGuard carries the tunnel
    #[arg(
        long,
        env = "SERVICEROUTE_TUNNEL_ENCRYPTION",
        default_value = "auto",
        value_name = "WHEN"
    )]
    tunnel_encryption: Encryption,
    /// Drop an attachment's requests unless they are from one of its addresses, as for pods
    #[arg(long, env = "SERVICEROUTE_CHECK_SOURCES", value_parser = clap::builder::BoolishValueParser::new())]
    check_sources: bool,
    /// Write a line of JSON to standard output for each flow that opens or closes, and each packet that drops
    #[arg(long, env = "SERVICEROUTE_FLOW_LOG", value_parser = clap::builder::BoolishValueParser::new())]
    flow_log: bool,
    /// How much an event requeues
    #[arg(long, env = "SERVICEROUTE_REQUEUE", default_value = "exact", value_name = "MODE")]
    requeue: Mode,
    /// Plan and serve routes and metrics, but write to neither the kernel nor the API server
    #[arg(long, env = "SERVICEROUTE_DRY_RUN", value_parser = clap::builder::BoolishValueParser::new())]
    dry_run: bool,
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, env = "SERVICEROUTE_METRICS_ADDR", default_value = "[::]:9180", value_name = "ADDR", value_parser = socket_address)]
    metrics_addr: SocketAddr,
    /// Where to serve /routes, /wait and /events, which show tenants' data
    #[arg(long, env = "SERVICEROUTE_ADMIN_ADDR", default_value = DEFAULT_ADMIN_ADDR, value_name = "ADDR", value_parser = socket_address)]
    admin_addr: SocketAddr,
    /// The directory on a BPF filesystem that keeps the routes alive without the agent
    #[arg(long, env = "SERVICEROUTE_PIN_DIR", default_value = DEFAULT_PIN_DIR, value_name = "PATH")]
    pin_dir: PathBuf,
    /// An interface that leads to the other nodes; repeatable, or separated by commas
    #[arg(long, env = "SERVICEROUTE_FABRIC_INTERFACE", value_delimiter = ',', value_name = "NAME", value_parser = interface)]
    fabric_interface: Vec<Name>,
    #[command(flatten)]
    fabric: Fabric,
    /// How long an acknowledgment stays valid; 0 turns acknowledgments off
    #[arg(long, env = "SERVICEROUTE_ACK_TTL", default_value = "10m", value_name = "DURATION", value_parser = ack_ttl)]
    ack_ttl: Duration,
    /// How often to check the routes against a fresh plan and the kernel; 0 turns the audit off
    #[arg(long, env = "SERVICEROUTE_AUDIT_INTERVAL", default_value = "5m", value_name = "DURATION", value_parser = duration)]
    audit_interval: Duration,
    /// How many routes this node's kernel can hold
    #[arg(long, env = "SERVICEROUTE_MAX_ROUTES", default_value = "65536", value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=1 << 19))]
    max_routes: u32,
    /// How many flows this node's kernel can hold
    #[arg(long, env = "SERVICEROUTE_MAX_FLOWS", default_value = "262144", value_name = "COUNT", value_parser = clap::value_parser!(u32).range(64..=1 << 24))]
    max_flows: u32,
    /// How many of them one consumer can hold
    #[arg(long, env = "SERVICEROUTE_MAX_FLOWS_PER_CONSUMER", default_value = "65536", value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    max_flows_per_consumer: u32,
    /// How long each watch runs; one that is silent for half as long again is replaced
    #[arg(long, env = "SERVICEROUTE_WATCH_TIMEOUT", default_value = "50s", value_name = "DURATION", value_parser = watch_timeout)]
    watch_timeout: Duration,
    /// How to write logs; RUST_LOG sets the levels
    #[arg(long, env = "SERVICEROUTE_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    pub log_format: LogFormat,
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let node = args.node.or_else(|| std::env::var("NODE_NAME").ok());
    let node = node.context("this node's name is required; pass --node NAME or set NODE_NAME")?;
    let settings = Settings {
        node: node_name(&node)
            .map_err(|expected| anyhow::anyhow!("--node {node:?}: {expected}"))?,
        workloads: args.workloads,
        namespace: args.agents.agent_namespace,
        nri_socket: args.nri_socket,
        transport: args.fabric.transport,
        tunnel_port: args.tunnel_port,
        encryption: args.tunnel_encryption,
        checks_sources: args.check_sources,
        has_flow_log: args.flow_log,
        max_flows: args.max_flows,
        max_consumer_flows: args.max_flows_per_consumer,
        mode: args.requeue,
        dry_run: args.dry_run,
        metrics_addr: args.metrics_addr,
        admin_addr: args.admin_addr,
        pin_dir: args.pin_dir,
        max_routes: args.max_routes,
        fabric: args.fabric_interface.into_iter().filter(|name| !name.is_empty()).collect(),
        bgp_namespace: args.fabric.bgp_namespace,
        ack_ttl: args.ack_ttl,
        audit_interval: args.audit_interval,
        watch_timeout: args.watch_timeout,
    };
    agent::run(cluster.connect().await?, settings).await.map(|()| Exit::Yes)
}

/// An empty name is let through, since that is what an unset variable in a manifest looks like.
fn interface(text: &str) -> Result<Name, &'static str> {
    let is_valid =
        text.len() <= 15 && !text.contains(|c: char| c.is_whitespace() || c == '/' || c == ':');
    is_valid
        .then(|| text.into())
        .ok_or("expected an interface name of at most 15 characters, such as eth0")
}

/// Times are stored in whole seconds, so a shorter entry would be due for renewal as it is written.
fn ack_ttl(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?)
        .filter(|ttl| ttl.is_zero() || ttl.as_secs() >= 5)
        .ok_or("expected 0, or a duration of at least 5s")
}

fn watch_timeout(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?)
        .filter(|timeout| (1..=290).contains(&timeout.as_secs()))
        .ok_or("expected a duration from 1s to 290s")
}
