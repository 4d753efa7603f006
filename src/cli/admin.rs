//! Reaches an agent's admin address: on this node, or on another through the API server.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Empty};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, Client};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::options::{
    AgentNamespace, Cluster, DEFAULT_ADMIN_ADDR, namespace, node_name, qualify, socket_address,
};
use crate::k8s::lease;
use crate::k8s::watch::Failure;
use crate::model::Key;

const PATIENCE: Duration = Duration::from_secs(30);
const AGENT_LABELS: &str = "app.kubernetes.io/name=serviceroute,app.kubernetes.io/component=agent";

#[derive(clap::Args)]
pub struct Admin {
    /// Only this pod's, from the agent on its node
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pod: Option<String>,
    /// The namespace of a bare pod name
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    /// Ask this node's agent, through the API server
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    node: Option<String>,
    /// The agent's admin address, without --node or --pod
    #[arg(long, env = "SERVICEROUTE_ADMIN_ADDR", default_value = DEFAULT_ADMIN_ADDR, value_name = "ADDR", value_parser = socket_address)]
    admin_addr: SocketAddr,
    #[command(flatten)]
    agents: AgentNamespace,
}

/// One agent, and the pod that was asked about.
pub struct Destination {
    pub pod: Option<Key>,
    way: Way,
}

enum Way {
    Local(SocketAddr),
    Forwarded { pods: Box<Api<Pod>>, agent: Key, port: u16 },
}

impl Admin {
    pub async fn find(&self, cluster: &Cluster) -> anyhow::Result<Destination> {
        let local = Way::Local(self.admin_addr);
        if self.pod.is_none() && self.node.is_none() {
            return Ok(Destination { pod: None, way: local });
        }
        let client = cluster.connect().await?;
        let namespace = self.namespace.as_deref().unwrap_or(client.default_namespace());
        let pod = self.pod.as_deref().map(|name| qualify(name, namespace)).transpose()?;
        let node = match (&self.node, &pod) {
            (None, Some(pod)) => node_of(&client, pod).await?,
            (node, _) => node.clone().unwrap_or_default(),
        };
        Ok(Destination {
            pod,
            ..Destination::on_node(client, &node, self.admin_addr, &self.agents).await?
        })
    }
}

async fn list(pods: &Api<Pod>, wanted: &ListParams) -> Result<Vec<Pod>, Failure> {
    Ok(Failure::within(PATIENCE, pods.list(wanted)).await??.items)
}

async fn node_of(client: &Client, key: &Key) -> anyhow::Result<String> {
    let wanted = ListParams::default().fields(&format!("metadata.name={}", key.name()));
    let found = list(&Api::namespaced(client.clone(), key.namespace()), &wanted).await;
    let pod = found.with_context(|| format!("cannot read Pod {key}"))?.pop();
    let pod =
        pod.with_context(|| format!("there is no Pod {key}; `kubectl get pods -A` lists them"))?;
    pod.spec.and_then(|spec| spec.node_name).with_context(|| format!("Pod {key} has no node yet"))
}

impl Destination {
    /// `local` is the admin address of an agent on this node.
    pub async fn on_node(
        client: Client,
        node: &str,
        local: SocketAddr,
        agents: &AgentNamespace,
    ) -> anyhow::Result<Self> {
        // In the agent's own pod, whose account may not forward ports.
        if std::env::var("NODE_NAME").is_ok_and(|own| own == node) {
            return Ok(Self { pod: None, way: Way::Local(local) });
        }
        let namespace = &agents.agent_namespace;
        let pods = Api::<Pod>::namespaced(client.clone(), namespace);
        let wanted = ListParams::default()
            .labels(AGENT_LABELS)
            .fields(&format!("spec.nodeName={node},status.phase=Running"));
        let found = list(&pods, &wanted)
            .await
            .with_context(|| format!("cannot list the agents' pods in {namespace}"))?;
        let name = found.into_iter().find_map(|pod| pod.metadata.name).with_context(|| {
            format!("no agent runs on a node {node} in namespace {namespace}; `serviceroute status` lists the nodes")
        })?;
        let leases = lease::list(&client, namespace).await.unwrap_or_default();
        let lease = leases.iter().find(|lease| lease.node == node);
        let port = lease.map_or(local.port(), |lease| lease.report.admin_port);
        let way = Way::Forwarded { pods: pods.into(), agent: Key::new(namespace, &name), port };
        Ok(Self { pod: None, way })
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Incoming> {
        let response = timeout(PATIENCE, self.request(path)).await;
        let response = response.map_err(|_| anyhow!("the agent was silent for {PATIENCE:?}"))??;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let cause =
            String::from_utf8_lossy(&read(response.into_body()).await?).trim().replace('\n', "; ");
        match status {
            StatusCode::SERVICE_UNAVAILABLE => bail!("the agent is not ready: {cause}"),
            StatusCode::NOT_FOUND => {
                bail!("what answers is not an agent's admin address, or the agent is an older one")
            }
            StatusCode::GATEWAY_TIMEOUT => bail!(cause),
            _ => bail!("the agent answered {status}: {cause}"),
        }
    }

    async fn request(&self, path: &str) -> anyhow::Result<http::Response<Incoming>> {
        match &self.way {
            Way::Local(address) => async { send(TcpStream::connect(address).await?, path).await }.await.map_err(|_| {
                anyhow!("no agent answers at {address}; pass --node or --pod, or run this in the agent's pod with `kubectl exec`")
            }),
            Way::Forwarded { pods, agent, port } => {
                let mut forwarder = pods.portforward(agent.name(), &[*port]).await.with_context(|| {
                    format!("cannot forward a port to Pod {agent}, which needs `create` and `get` on pods/portforward there")
                })?;
                let stream = forwarder.take_stream(*port).context("the API server forwarded no port")?;
                send(stream, path).await.with_context(|| format!("Pod {agent} does not answer on port {port}"))
            }
        }
    }
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    path: &str,
) -> anyhow::Result<http::Response<Incoming>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request =
        Request::get(path).header(header::HOST, "localhost").body(Empty::<Bytes>::new())?;
    Ok(sender.send_request(request).await?)
}

pub async fn read(body: Incoming) -> anyhow::Result<Bytes> {
    let whole = timeout(PATIENCE, body.collect()).await.context("the agent's answer stalled")?;
    Ok(whole.context("the agent's answer was cut off")?.to_bytes())
}
