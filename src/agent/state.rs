//! The agent's mutable state, and how changes pass between its parts.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tracing::info;

use super::Settings;
use super::allowance::Allowances;
use super::controller::{Controller, grantor_kind};
use super::nodes::{Directory, RECORD};
use super::observers::Observers;
use super::services::Interest;
use crate::api::{Kind, PlatformKind};
use crate::dataplane::Dataplane;
use crate::engine::Lane;
use crate::k8s::status::{Outbox, StoredStatus};
use crate::k8s::watch::State::{Deleted, Present};
use crate::k8s::watch::{Change, Event, WatchHealth};
use crate::model::{Key, Node, NodeId};
use crate::sources::Update;
use crate::sources::attachments::AttachmentSource;
use crate::sources::attachments::probes::{Horizon, Prober};
use crate::sources::attachments::store::{self, Attachment, Store};

/// An object as the agent keeps it. Only policies and routes have a status that matters apart from
/// the plan.
pub type Decoded = (Update, Option<Box<StoredStatus>>);

/// What the first pass waits for, besides the API server's objects.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Gate {
    #[strum(serialize = "still listing the node's interfaces")]
    Links,
    #[strum(serialize = "still asking the runtime for its sandboxes")]
    Runtime,
    #[strum(serialize = "still reading the tunnel's secret")]
    Secret,
    #[strum(serialize = "still telling the other nodes of this one")]
    Record,
}

pub struct State {
    pub node: String,
    pub controller: Controller,
    pub prober: Prober,
    pub horizon: Horizon,
    pub outbox: Outbox,
    pub observers: Observers,
    pub registry: Registry,
    pub gates: BTreeSet<Gate>,
    pub watches: WatchHealth,
    pub directory: Directory,
    pub interest: Interest,
    pub allowances: Allowances,
    /// Those who wait for a consumer's routes.
    waiters: HashMap<Key, watch::Sender<()>>,
    pub is_dry_run: bool,
    /// Something happened that may change what to probe.
    pub probes_are_stale: bool,
    /// Something happened that `wait` or `status` may be waiting to hear of.
    pub lease_is_stale: bool,
    /// Each is `None` for an agent that needs none.
    pub has_runtime: Option<bool>,
    pub has_key: Option<bool>,
    /// The peers that have answered, or been found silent.
    pub judged_peers: HashSet<NodeId>,
}

impl State {
    pub fn new(settings: &Settings, dataplane: Box<dyn Dataplane>) -> Self {
        let mut registry = Registry::default();
        let store = Store::new(&settings.bgp_namespace, settings.transport);
        let attachments = AttachmentSource::new(
            &settings.node,
            store,
            settings.mode,
            settings.checks_sources,
            &mut registry,
        );
        let kinds =
            settings.kinds().map(Kind::name).chain(settings.has_records().then_some(RECORD));
        let mut directory = Directory::new(&settings.node);
        directory.keys = dataplane.protection().keys;
        Self {
            directory,
            interest: Interest::default(),
            allowances: Allowances::default(),
            node: settings.node.clone(),
            controller: Controller::of(attachments, dataplane, &mut registry),
            prober: Prober::new(&mut registry),
            horizon: Horizon::default(),
            outbox: Outbox::new(&mut registry),
            observers: Observers::default(),
            watches: WatchHealth::new(kinds, &mut registry),
            registry,
            gates: BTreeSet::new(),
            waiters: HashMap::new(),
            is_dry_run: settings.dry_run,
            probes_are_stale: true,
            lease_is_stale: true,
            has_runtime: None,
            has_key: None,
            judged_peers: HashSet::new(),
        }
    }

    pub fn observe(&mut self, kind: Kind, event: Event<Decoded>, now: Timestamp) {
        let is_report = kind == Kind::REPORT;
        if is_report && !matches!(event, Event::Failed(_)) {
            self.horizon.note_contact(now);
        }
        let has_news = matches!(event, Event::Listed(_) | Event::Changed(_));
        let changes = self.watches.observe(kind.name(), event, now);
        self.probes_are_stale |= changes.iter().any(|change| self.concerns_probes(kind, change));
        let (outbox, writes_status) = (&mut self.outbox, !self.is_dry_run);
        let updates = changes.into_iter().map(|Change { key, object }| {
            if matches!(object, Deleted) {
                self.allowances.release(kind, &key);
            }
            let (update, stored) =
                object.present().unwrap_or_else(|| (Update::removal(kind, key.clone()), None));
            match kind {
                Kind::POLICY | Kind::ROUTE if writes_status => {
                    outbox.set_stored(kind, &key, stored, now)
                }
                _ if is_report && writes_status => outbox.touch_report(key),
                _ => {}
            }
            self.directory.merge(update)
        });
        if kind == Kind::ROUTE && has_news {
            self.interest.hold(updates);
            self.release_routes(now);
        } else {
            self.controller.apply(updates, now);
        }
    }

    pub fn release_routes(&mut self, now: Timestamp) {
        let updates = self.interest.release(self.controller.cx.has_started);
        self.controller.apply(updates, now);
    }

    pub fn observe_records(&mut self, event: Event<Arc<Node>>, now: Timestamp) {
        let changes = self.watches.observe(RECORD, event, now).into_iter();
        let updates =
            changes.map(|Change { key, object }| self.directory.set_record(key, object.present()));
        self.controller.apply(updates, now);
    }

    fn concerns_probes(&self, kind: Kind, Change { key, object }: &Change<Decoded>) -> bool {
        let is_local = |attachment: &Attachment| attachment.node == self.node;
        let arrives = matches!(object,
            Present((Update::Attachments(store::Update::Attachment(_, Some(attachment))), _)) if is_local(attachment));
        match kind {
            Kind::Platform(PlatformKind::Endpoint) => true,
            Kind::Platform(PlatformKind::Attachment) => {
                arrives
                    || self
                        .controller
                        .sources
                        .attachments
                        .store()
                        .attachments()
                        .get(key)
                        .is_some_and(is_local)
            }
            _ => false,
        }
    }

    /// Passes on what the prober has found.
    pub fn note_health(&mut self, reports: Vec<Key>) {
        if !reports.is_empty() {
            let findings = self.prober.findings();
            self.controller.with(|sources, cx| sources.attachments.set_probed(findings, cx));
        }
        reports.into_iter().for_each(|report| self.outbox.touch_report(report));
    }

    /// Runs after every change.
    pub fn settle(&mut self, now: Timestamp) {
        if !self.controller.cx.has_started
            && self.watches.are_synced()
            && self.gates.is_empty()
            && !self.interest.is_waiting()
        {
            self.controller.start(now);
            self.waiters.clear();
            info!("ready");
        }
        self.controller.reconcile_inline();
        self.controller.cx.ledger.dataplane.commit();
        let changes = std::mem::take(&mut self.controller.cx.changes);
        for ((source, key), lane) in changes.statuses.iter().filter(|_| !self.is_dry_run) {
            self.outbox.touch(grantor_kind(*source), key, *lane == Lane::Urgent, now);
        }
        changes.consumers.iter().for_each(|consumer| drop(self.waiters.remove(consumer)));
        if changes.every_consumer {
            self.waiters.clear();
        }
        self.lease_is_stale |= changes.report;
    }

    /// The channel closes when the consumer's routes may have changed.
    pub fn follow_consumer(&mut self, key: &Key) -> watch::Receiver<()> {
        if self.waiters.len() == self.waiters.capacity() {
            self.waiters.retain(|_, waiter| !waiter.is_closed());
        }
        self.waiters.entry(key.clone()).or_default().subscribe()
    }

    pub fn has_judged_peers(&self) -> bool {
        self.has_key.is_none() || self.controller.peers().is_subset(&self.judged_peers)
    }

    /// An API outage after the first pass does not end readiness: the routes still work.
    pub fn readiness(&self) -> Result<(), String> {
        match self.gates.first() {
            _ if self.controller.cx.has_started => Ok(()),
            Some(gate) if self.watches.are_synced() => Err(gate.to_string()),
            None if self.watches.are_synced() => {
                Err(self.watches.failure().unwrap_or("still listing the routes' Services".into()))
            }
            _ => Err(self.watches.explain_unsynced()),
        }
    }

    pub fn metrics(&mut self) -> String {
        self.controller.refresh_metrics();
        self.prober.refresh_gauges();
        crate::metrics::encode(&self.registry)
    }
}
