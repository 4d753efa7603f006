//! The agent's mutable state, and how changes pass between its parts.

use jiff::Timestamp;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;
use tracing::info;

use super::Settings;
use crate::api::Kind;
use crate::cell::{Attachment, Cell, Update};
use crate::controller::Controller;
use crate::dataplane::Dataplane;
use crate::health::Prober;
use crate::status::{Outbox, StoredStatus, Subject, View, Write};
use crate::watch::State::Present;
use crate::watch::{Change, Event, Standings};

/// An object as the agent keeps it. Only a policy has a status that matters apart from the plan.
/// Boxed, so that a long list of them is small.
pub type Decoded = Box<(Update, Option<Box<StoredStatus>>)>;

pub struct State {
    pub controller: Controller,
    pub health: Prober,
    pub outbox: Outbox,
    standings: Standings,
    registry: Registry,
    is_dry_run: bool,
    pub has_listed_links: bool,
    /// Something happened that may change what to probe.
    pub probes_are_stale: bool,
}

impl State {
    pub fn new(settings: &Settings, dataplane: Box<dyn Dataplane>) -> Self {
        let mut registry = Registry::default();
        let cell = Cell::new(&settings.bgp_namespace);
        Self {
            controller: Controller::new(
                &settings.node,
                cell,
                settings.mode,
                dataplane,
                &mut registry,
            ),
            health: Prober::new(&mut registry),
            outbox: Outbox::new(settings.ack_ttl, &mut registry),
            standings: Standings::new(Kind::iter().map(Kind::into), &mut registry),
            registry,
            is_dry_run: settings.dry_run,
            has_listed_links: settings.dry_run,
            probes_are_stale: true,
        }
    }

    pub fn observe(&mut self, kind: Kind, event: Event<Decoded>, now: Timestamp) {
        let Self { controller, outbox, standings, .. } = self;
        let changes = standings.observe(kind.into(), event, now);
        let is_local = |attachment: &Attachment| attachment.node == controller.node();
        let concerns_probes = |Change { key, object }: &Change<Decoded>| {
            let was_local = || controller.cell().attachments().get(key).is_some_and(is_local);
            let arrives = matches!(object, Present(new) if matches!(&new.0, Update::Attachment(_, Some(it)) if is_local(it)));
            kind == Kind::Endpoint || kind == Kind::Attachment && (arrives || was_local())
        };
        self.probes_are_stale |= changes.iter().any(concerns_probes);

        let writes_status = !self.is_dry_run;
        let updates = changes.into_iter().map(|Change { key, object }| {
            let absent = || (Update::removal(kind, key.clone()), None);
            let (update, stored) = object.present().map_or_else(absent, |decoded| *decoded);
            match kind {
                Kind::Policy if writes_status => {
                    outbox.set_stored(&key, stored.map(|stored| *stored), now)
                }
                Kind::Report if writes_status => outbox.touch_report(key),
                _ => {}
            }
            update
        });
        controller.apply(updates, now);
    }

    /// Runs after every change.
    pub fn settle(&mut self, now: Timestamp) {
        if !self.controller.has_started() && self.standings.are_synced() && self.has_listed_links {
            self.controller.start(now);
            info!("ready");
        }
        for policy in self.controller.take_changed() {
            if !self.is_dry_run {
                self.outbox.touch_policy(&policy, now);
            }
        }
    }

    pub fn next_write(&mut self, now: Timestamp) -> Result<(Subject, Write), Option<Timestamp>> {
        let view = View {
            controller: &self.controller,
            health: &self.health,
            is_current: self.standings.are_current(),
            now,
        };
        self.outbox.next(&view)
    }

    /// An API outage after the first pass does not end readiness: the routes still work.
    pub fn readiness(&self) -> Result<(), String> {
        match (self.controller.has_started(), self.standings.are_synced()) {
            (true, _) => Ok(()),
            (false, false) => Err(self.standings.explain_unsynced()),
            (false, true) => Err("still listing the node's interfaces".into()),
        }
    }

    pub fn metrics(&self) -> String {
        self.controller.refresh_gauges();
        self.health.refresh_gauges();
        crate::server::encode(&self.registry)
    }
}
