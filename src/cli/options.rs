//! Options that several commands share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use kube::Client;

pub use super::cluster::Cluster;

use crate::api::{Time, Workloads};
use crate::k8s::lease;
use crate::model::clock::YEAR;
use crate::model::key::{is_namespace, is_subdomain};
use crate::model::{Key, Transport};
use crate::offline::Snapshot;
use crate::sources::attachments::store::DEFAULT_BGP_NAMESPACE;

pub const DEFAULT_PIN_DIR: &str = "/sys/fs/bpf/serviceroute";
pub const DEFAULT_ADMIN_ADDR: &str = "127.0.0.1:9181";

#[derive(clap::Args)]
pub struct AgentNamespace {
    /// The namespace of the agents, their Leases and the tunnel's Secret
    #[arg(long, env = "SERVICEROUTE_AGENT_NAMESPACE", default_value = lease::DEFAULT_NAMESPACE, value_name = "NAME", value_parser = namespace)]
    pub agent_namespace: String,
}

#[derive(clap::Args)]
pub struct Fabric {
    /// How ServiceRoutePolicies' paths cross between nodes
    #[arg(long, env = "SERVICEROUTE_TRANSPORT", default_value = "srv6")]
    pub transport: Transport,
    /// The namespace of the BGPRouters and BGPVRFInstances
    #[arg(long, env = "SERVICEROUTE_BGP_NAMESPACE", default_value = DEFAULT_BGP_NAMESPACE, value_name = "NAME", value_parser = namespace)]
    pub bgp_namespace: String,
}

impl Fabric {
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new().with_bgp_namespace(&self.bgp_namespace).with_transport(self.transport)
    }
}

/// Where a plan's objects and time come from.
#[derive(clap::Args)]
pub struct Input {
    /// A manifest file, a folder of them, or - for standard input; repeatable
    #[arg(short = 'f', long = "filename", value_name = "PATH")]
    pub files: Vec<PathBuf>,
    /// Plan for this time instead of the present
    #[arg(long, value_name = "TIME", value_parser = |text: &str| Time::try_from(text.to_owned()))]
    now: Option<Time>,
    #[command(flatten)]
    fabric: Fabric,
}

impl Input {
    pub fn now(&self) -> Timestamp {
        self.now.map_or_else(Timestamp::now, |time| time.0)
    }

    /// The files if there are any, and otherwise the cluster. Also gives the namespace that applies
    /// to a bare name: the one asked for, else the context's, else `default`.
    pub async fn load(
        &self,
        cluster: &Cluster,
        namespace: Option<&str>,
        required: &[Workloads],
    ) -> anyhow::Result<(Snapshot, String)> {
        if self.files.is_empty() {
            let client = cluster.connect().await?;
            let namespace = namespace.unwrap_or(client.default_namespace());
            return Ok((self.load_cluster(&client, required).await?, namespace.into()));
        }
        let namespace = namespace.unwrap_or("default");
        let snapshot = self.load_files(namespace)?;
        snapshot.skipped().warn();
        Ok((snapshot, namespace.into()))
    }

    pub async fn load_cluster(
        &self,
        client: &Client,
        required: &[Workloads],
    ) -> anyhow::Result<Snapshot> {
        let mut snapshot = self.fabric.snapshot();
        snapshot.add_cluster(client, required).await.map(|()| snapshot)
    }

    pub fn load_files(&self, namespace: &str) -> anyhow::Result<Snapshot> {
        let mut snapshot = self.fabric.snapshot().with_default_namespace(namespace);
        for path in &self.files {
            if path == Path::new("-") {
                snapshot.add_manifests("standard input", std::io::stdin())?;
            } else {
                snapshot.add_path(path)?;
            }
        }
        Ok(snapshot)
    }
}

/// `NAMESPACE/NAME`, or a bare name in the given namespace.
pub fn qualify(name: &str, namespace: &str) -> anyhow::Result<Key> {
    let qualified = if name.contains('/') { name.into() } else { format!("{namespace}/{name}") };
    qualified.parse().with_context(|| format!("{name:?}"))
}

/// The name in `KIND/NAME`, if the kind is one of these, in the singular or the plural.
pub fn strip_kind<'a>(text: &'a str, kinds: &[&str]) -> Option<&'a str> {
    let (kind, name) = text.split_once('/')?;
    let kind = kind.to_ascii_lowercase();
    let kind = kind.trim_end_matches(".serviceroute.dev");
    kinds.contains(&kind.strip_suffix('s').unwrap_or(kind)).then_some(name)
}

pub fn node_name(text: &str) -> Result<String, &'static str> {
    is_subdomain(text)
        .then(|| text.into())
        .ok_or("expected a node name in lower-case letters, digits, '-' and '.'")
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    is_namespace(text)
        .then(|| text.into())
        .ok_or("expected a namespace in lower-case letters, digits and '-'")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = humantime::parse_duration(text).ok().filter(|duration| *duration <= YEAR);
    duration.ok_or("expected a duration of at most a year, such as 30s, 5m or 1h30m")
}

pub fn socket_address(text: &str) -> Result<std::net::SocketAddr, &'static str> {
    text.parse().or(Err("expected ADDRESS:PORT, such as 127.0.0.1:9180 or [::]:9180"))
}

pub fn ip_address(text: &str) -> Result<std::net::IpAddr, &'static str> {
    text.parse()
        .map(|address: std::net::IpAddr| address.to_canonical())
        .or(Err("expected an IP address, such as fd53::53"))
}
