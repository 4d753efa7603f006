//! The cluster as `wait` follows it.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::anyhow;
use futures::StreamExt;
use futures::stream::{BoxStream, SelectAll, select_all};
use jiff::Timestamp;
use kube::Client;
use prometheus_client::registry::Registry;
use serde::de::IgnoredAny;
use tokio::time::{Instant, timeout_at};

use super::Args;
use crate::api::{Acknowledgment, Kind, Object, PolicyStatus, Workloads, parse};
use crate::k8s::lease::{self, Lease};
use crate::k8s::watch::{
    Change, Collection, DEFAULT_WATCH_TIMEOUT, Event, Failure, WatchHealth, watch,
};
use crate::model::Key;
use crate::sources::attachments::store::Store;
use crate::sources::{Stores, Update};

/// Events are gathered for this long between two plans.
const BATCH: Duration = Duration::from_millis(100);

enum Received {
    Object(Kind, Event<(Update, Option<Vec<Acknowledgment>>)>),
    Lease(Box<Event<Option<Lease>>>),
}

pub struct Watched {
    pub stores: Stores,
    /// Those of the policy that is waited for.
    pub acknowledgments: Vec<Acknowledgment>,
    /// The nodes whose Lease has been written since the wait began.
    renewed: HashSet<String>,
    leases: BTreeMap<Key, Lease>,
    /// `None` until the Leases are listed, or cannot be.
    lease_access: Option<Result<(), Failure>>,
    agent_namespace: String,
    workloads: Workloads,
    watches: WatchHealth,
    received: SelectAll<BoxStream<'static, Received>>,
}

impl Watched {
    pub fn start(client: Client, workloads: Workloads, subject: &Key, args: &Args) -> Self {
        let (kinds, agent_namespace) =
            (workloads.kinds(args.fabric.transport), args.agents.agent_namespace.clone());
        let objects = kinds.iter().map(|&kind| {
            let subject = subject.clone();
            let decode = move |key: &Key, json: &str| {
                let is_subject = kind == Kind::POLICY && *key == subject;
                Ok((
                    Update::decode(kind, key, json)?,
                    is_subject.then(|| acknowledgments(json)).transpose()?,
                ))
            };
            let events = watch(client.clone(), Collection::of(kind), DEFAULT_WATCH_TIMEOUT, decode);
            events.map(move |event| Received::Object(kind, event)).boxed()
        });
        let leases = lease::collection(&agent_namespace);
        let leases =
            watch(client.clone(), leases, DEFAULT_WATCH_TIMEOUT, |_, json| Lease::decode(json));
        Self {
            stores: Stores::new(Store::new(&args.fabric.bgp_namespace, args.fabric.transport)),
            acknowledgments: Vec::new(),
            renewed: HashSet::new(),
            leases: BTreeMap::new(),
            lease_access: None,
            agent_namespace,
            workloads,
            watches: WatchHealth::new(
                kinds.iter().map(|kind| kind.name()),
                &mut Registry::default(),
            ),
            received: select_all(
                objects.chain([leases.map(|event| Received::Lease(event.into())).boxed()]),
            ),
        }
    }

    /// Takes in one batch of events.
    pub async fn follow(&mut self) {
        let end = Instant::now() + BATCH;
        while let Ok(Some(received)) = timeout_at(end, self.received.next()).await {
            match received {
                Received::Lease(event) => self.note_leases(*event),
                Received::Object(kind, event) => {
                    for Change { key, object } in
                        self.watches.observe(kind.name(), event, Timestamp::now())
                    {
                        let (update, found) =
                            object.present().unwrap_or((Update::removal(kind, key), None));
                        self.acknowledgments =
                            found.unwrap_or(std::mem::take(&mut self.acknowledgments));
                        self.stores.apply(update);
                    }
                }
            }
        }
    }

    fn note_leases(&mut self, event: Event<Option<Lease>>) {
        let (changes, is_fresh) = match event {
            Event::Listed(changes) => (changes, false),
            Event::Changed(change) => (vec![change], true),
            Event::Failed(failure @ Failure::Forbidden(_)) => {
                return self.lease_access = Some(Err(failure));
            }
            Event::Failed(_) | Event::Contact => return,
        };
        self.lease_access = Some(Ok(()));
        for Change { key, object } in changes {
            let lease = object.present().flatten();
            self.renewed.extend(lease.iter().filter(|_| is_fresh).map(|lease| lease.node.clone()));
            match lease {
                Some(lease) => self.leases.insert(key, lease),
                None => self.leases.remove(&key),
            };
        }
    }

    pub fn readiness(&self) -> Result<(), String> {
        match self.lease_access {
            _ if !self.watches.are_synced() => {
                Err(self.watches.explain_unsynced().replace('\n', "; "))
            }
            None => Err("Lease: still listing".into()),
            Some(_) => Ok(()),
        }
    }

    /// The agents that serve the subject's kind of workload, by node.
    pub fn agents(&self) -> anyhow::Result<BTreeMap<&str, &Lease>> {
        if let Some(Err(failure)) = &self.lease_access {
            return Err(anyhow!(
                "cannot read the agents' Leases in {}: {failure}",
                self.agent_namespace
            ));
        }
        let serving =
            self.leases.values().filter(|lease| lease.report.workloads.contains(&self.workloads));
        Ok(serving.map(|lease| (&*lease.node, lease)).collect())
    }

    /// `is_current` is whether the agent's state is one that the cluster has had since the deletion. A
    /// Lease from before the subject was even created would say so too, and does not count.
    pub fn has_withdrawn(&self, lease: &Lease, subject: &Key, is_current: bool) -> bool {
        lease.report.revoked.contains(&subject.to_string())
            || is_current && self.renewed.contains(&lease.node)
    }

    pub fn explain_no_agents(&self) -> String {
        format!(
            "no agent for it has a Lease in {}; is one installed there? --agent-namespace names another",
            self.agent_namespace
        )
    }
}

fn acknowledgments(json: &str) -> Result<Vec<Acknowledgment>, String> {
    let status = parse::<Object<IgnoredAny, PolicyStatus>>(json)?.status;
    Ok(status.and_then(|status| status.nodes).unwrap_or_default())
}
