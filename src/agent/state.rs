//! The agent's mutable state, and how changes pass between its parts.

use std::collections::{BTreeSet, HashMap, HashSet};

use jiff::Timestamp;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tracing::info;

use super::Settings;
use super::observers::Observers;
use crate::cell::{self, Attachment, Cell};
use crate::controller::{Controller, Lane};
use crate::dataplane::Dataplane;
use crate::health::{Horizon, Prober};
use crate::route::NodeId;
use crate::source::{Kind, Update};
use crate::status::{Outbox, StoredStatus, Subject, View, Write};
use crate::watch::State::Present;
use crate::watch::{Change, Event, Standings};
use crate::{Key, api};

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
}

pub struct State {
    pub controller: Controller,
    pub health: Prober,
    pub horizon: Horizon,
    pub outbox: Outbox,
    pub observers: Observers,
    pub registry: Registry,
    pub gates: BTreeSet<Gate>,
    pub standings: Standings,
    /// Those who wait for an attachment's routes.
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
        let cell = Cell::new(&settings.bgp_namespace, settings.transport);
        let controller =
            Controller::new(&settings.node, cell, settings.mode, dataplane, &mut registry);
        Self {
            controller: controller.checking_sources(settings.checks_sources),
            health: Prober::new(&mut registry),
            horizon: Horizon::default(),
            outbox: Outbox::new(settings.ack_ttl, &mut registry),
            observers: Observers::default(),
            standings: Standings::new(settings.kinds().map(Kind::name), &mut registry),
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
        let is_report = kind == Kind::Platform(api::Kind::Report);
        if is_report && !matches!(event, Event::Failed(_)) {
            self.horizon.note_contact(now);
        }
        let changes = self.standings.observe(kind.name(), event, now);
        self.probes_are_stale |= changes.iter().any(|change| self.concerns_probes(kind, change));
        let (outbox, writes_status) = (&mut self.outbox, !self.is_dry_run);
        let updates = changes.into_iter().map(|Change { key, object }| {
            let (update, stored) =
                object.present().unwrap_or_else(|| (Update::removal(kind, key.clone()), None));
            match kind {
                Kind::POLICY | Kind::ROUTE if writes_status => {
                    outbox.set_stored(&key, stored.map(|it| *it), now)
                }
                _ if is_report && writes_status => outbox.touch_report(key),
                _ => {}
            }
            update
        });
        self.controller.apply(updates, now);
    }

    fn concerns_probes(&self, kind: Kind, Change { key, object }: &Change<Decoded>) -> bool {
        let is_local = |attachment: &Attachment| attachment.node == self.controller.node();
        let arrives = matches!(object,
            Present((Update::Platform(cell::Update::Attachment(_, Some(it))), _)) if is_local(it));
        match kind {
            Kind::Platform(api::Kind::Endpoint) => true,
            Kind::Platform(api::Kind::Attachment) => {
                arrives || self.controller.cell().attachments().get(key).is_some_and(is_local)
            }
            _ => false,
        }
    }

    /// Passes on what the prober has found.
    pub fn note_health(&mut self, reports: Vec<Key>) {
        if !reports.is_empty() {
            self.controller.set_probed(self.health.findings());
        }
        reports.into_iter().for_each(|report| self.outbox.touch_report(report));
    }

    /// Runs after every change.
    pub fn settle(&mut self, now: Timestamp) {
        if !self.controller.has_started() && self.standings.are_synced() && self.gates.is_empty() {
            self.controller.start(now);
            self.waiters.clear();
            info!("ready");
        }
        self.controller.hurry();
        let news = self.controller.take_news();
        for (key, lane) in news.statuses.iter().filter(|_| !self.is_dry_run) {
            self.outbox.touch(key, *lane == Lane::Urgent, now);
        }
        news.consumers.iter().for_each(|consumer| drop(self.waiters.remove(consumer)));
        if news.every_consumer {
            self.waiters.clear();
        }
        self.lease_is_stale |= news.report;
    }

    /// The channel closes when the attachment's routes may have changed.
    pub fn follow_consumer(&mut self, key: &Key) -> watch::Receiver<()> {
        if self.waiters.len() == self.waiters.capacity() {
            self.waiters.retain(|_, waiter| !waiter.is_closed());
        }
        self.waiters.entry(key.clone()).or_default().subscribe()
    }

    pub fn has_judged_peers(&self) -> bool {
        self.has_key.is_none() || self.controller.peers().is_subset(&self.judged_peers)
    }

    pub fn next_write(&mut self, now: Timestamp) -> Result<(Subject, Write), Option<Timestamp>> {
        let view = View {
            node: self.controller.node(),
            cell: self.controller.cell(),
            findings: self.controller.findings(),
            health: &self.health,
            is_current: self.standings.are_current(),
            now,
        };
        self.outbox.next(&view)
    }

    /// An API outage after the first pass does not end readiness: the routes still work.
    pub fn readiness(&self) -> Result<(), String> {
        match self.gates.first() {
            _ if self.controller.has_started() => Ok(()),
            Some(gate) if self.standings.are_synced() => Err(gate.to_string()),
            _ => Err(self.standings.explain_unsynced()),
        }
    }

    pub fn metrics(&mut self) -> String {
        self.controller.refresh_gauges();
        self.health.refresh_gauges();
        crate::server::encode(&self.registry)
    }
}
