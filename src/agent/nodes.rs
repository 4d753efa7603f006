//! How agents learn of each other's nodes: each reads its own Node and publishes a ServiceRouteNode.
//!
//! The last release's agents publish none. While one of them has a Lease, every Node is followed too.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::api::ApiResource;
use kube::{Client, Resource};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::state::{Gate, State};
use super::{Agent, Settings, tasks};
use crate::api::{Kind, NodeSpec, ServiceRouteNode};
use crate::k8s::lease::{has_earlier_agents, node_as_owner};
use crate::k8s::status::Write;
use crate::k8s::watch::{Collection, Failure, watch};
use crate::model::clock::backoff;
use crate::model::{Key, Node, NodeKey};
use crate::sources::{Update, pods};

pub const RECORD: &str = "ServiceRouteNode";
const UPGRADE_CHECK: Duration = Duration::from_mins(1);
/// How long a write may take to come back through the watch.
const ECHO: Duration = Duration::from_secs(5);

/// A node's record counts, or else its Node.
pub struct Directory {
    own: Key,
    listed: HashMap<Key, Arc<Node>>,
    records: HashMap<Key, Arc<Node>>,
    pub keys: Box<[NodeKey]>,
    /// Why this node's record is not as it should be.
    pub failure: Option<String>,
}

impl Directory {
    pub fn new(own: &str) -> Self {
        let (listed, records, keys, failure) = Default::default();
        Self { own: Key::new("", own), listed, records, keys, failure }
    }

    /// Other kinds' updates pass through.
    pub fn merge(&mut self, update: Update) -> Update {
        let Update::Pods(pods::store::Update::Node(key, node)) = update else { return update };
        put(&mut self.listed, &key, node);
        self.update_of(key)
    }

    pub fn set_record(&mut self, key: Key, record: Option<Arc<Node>>) -> Update {
        put(&mut self.records, &key, record);
        self.update_of(key)
    }

    fn forget_other_nodes(&mut self) -> Vec<Update> {
        let others: Vec<_> = self.listed.extract_if(|key, _| *key != self.own).collect();
        self.listed.shrink_to_fit();
        others.into_iter().map(|(key, _)| self.update_of(key)).collect()
    }

    fn update_of(&self, key: Key) -> Update {
        let node = self.records.get(&key).or_else(|| self.listed.get(&key)).cloned();
        Update::Pods(pods::store::Update::Node(key, node))
    }

    /// What this node's record should be, unless it is. Without its Node, any record stays as it is.
    fn due(&self) -> Option<Node> {
        let node = self.listed.get(&self.own)?;
        let is_published = self.records.get(&self.own).is_some_and(|record| {
            (&record.addresses, &record.zone, &record.keys)
                == (&node.addresses, &node.zone, &self.keys)
        });
        (!is_published).then(|| Node { keys: self.keys.clone(), ..Node::clone(node) })
    }
}

fn put(nodes: &mut HashMap<Key, Arc<Node>>, key: &Key, node: Option<Arc<Node>>) {
    match node {
        Some(node) => nodes.insert(key.clone(), node),
        None => nodes.remove(key),
    };
}

pub fn follow(
    agent: Agent,
    client: Client,
    settings: &Settings,
) -> impl Future<Output = ()> + use<> {
    let (namespace, watch_timeout) = (settings.namespace.clone(), settings.watch_timeout);
    agent.update(|state, _| state.gates.insert(Gate::Record));
    async move {
        tokio::join!(
            follow_records(&agent, &client, watch_timeout),
            follow_nodes(&agent, &client, &namespace, watch_timeout),
            publish(&agent, &client),
        );
    }
}

fn records() -> Collection {
    Collection::new(ApiResource::erase::<ServiceRouteNode>(&()))
}

async fn follow_records(agent: &Agent, client: &Client, watch_timeout: Duration) {
    let decode = |key: &Key, json: &str| NodeSpec::decode(key, json).map(Arc::new);
    let mut events = pin!(watch(client.clone(), records(), watch_timeout, decode));
    while let Some(event) = events.next().await {
        agent.update(|state, now| state.observe_records(event, now));
    }
}

async fn follow_nodes(agent: &Agent, client: &Client, namespace: &str, watch_timeout: Duration) {
    let follow =
        |nodes| tasks::follow(agent.clone(), client.clone(), Kind::NODE, nodes, watch_timeout);
    let is_upgrading = async || has_earlier_agents(client, namespace).await.unwrap_or(true);
    if is_upgrading().await {
        let upgrade = async {
            sleep(UPGRADE_CHECK).await;
            while is_upgrading().await {
                sleep(UPGRADE_CHECK).await;
            }
        };
        tokio::select! { () = upgrade => {}, () = follow(Collection::of(Kind::NODE)) => {} }
        agent
            .update(|state, now| state.controller.apply(state.directory.forget_other_nodes(), now));
    }
    let own = agent.read(|state| format!("metadata.name={}", state.node));
    follow(Collection::of(Kind::NODE).with_fields(own)).await;
}

/// The other nodes take nothing from this one until they know it, so the first pass waits for one try.
async fn publish(agent: &Agent, client: &Client) {
    agent.until(|state, _| state.watches.are_synced().then_some(()).ok_or(None)).await;
    let mut failures = 0;
    loop {
        let failure = match agent.read(|state| state.directory.due()) {
            Some(node) => write(client, &node).await.err().map(|failure| failure.to_string()),
            None => None,
        };
        let is_due = |state: &mut State| state.directory.due().is_some();
        if failure.is_none() {
            let _ =
                timeout(ECHO, agent.until(|state, _| (!is_due(state)).then_some(()).ok_or(None)))
                    .await;
        } else if failures == 0 {
            warn!(
                cause = failure,
                "cannot write this node's {RECORD}, so other nodes may refuse its packets"
            );
        }
        failures = if failure.is_some() { failures + 1 } else { 0 };
        agent.update(|state, _| {
            state.lease_is_stale |=
                std::mem::replace(&mut state.directory.failure, failure) != state.directory.failure;
            state.gates.remove(&Gate::Record);
        });
        sleep(backoff(failures, Duration::from_millis(100), Duration::from_secs(10))).await;
        agent.until(|state, _| (failures > 0 || is_due(state)).then_some(()).ok_or(None)).await;
    }
}

async fn write(client: &Client, node: &Node) -> Result<(), Failure> {
    let Some(owner) = node_as_owner(client, &node.name).await? else { return Ok(()) };
    let record = json!({
        "apiVersion": ServiceRouteNode::api_version(&()),
        "kind": RECORD,
        "metadata": {"name": node.name, "ownerReferences": [owner]},
        "spec": NodeSpec::of(node),
    });
    Write::apply(&format!("{}/{}", records().path(), node.name), record)
        .send(client)
        .await
        .map(drop)
}
