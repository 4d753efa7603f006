//! How each kind's watch is doing: for readiness, logs and metrics.

use std::collections::BTreeMap;

use itertools::Itertools;
use jiff::Timestamp;
use prometheus_client::registry::Registry;
use tracing::{info, warn};

use super::{Change, Event, Failure, State};
use crate::metrics::{Counters, Gauges, register};

pub struct WatchHealth {
    kinds: BTreeMap<&'static str, KindHealth>,
    events: Counters<1>,
    undecodable: Counters<1>,
    errors: Counters<1>,
    lists: Counters<1>,
    synced: Gauges<1>,
    last_contact: Gauges<1>,
}

#[derive(Default)]
struct KindHealth {
    synced: bool,
    is_partly_down: bool,
    failure: Option<Failure>,
}

impl WatchHealth {
    pub fn new(kinds: impl IntoIterator<Item = &'static str>, registry: &mut Registry) -> Self {
        let watches = Self {
            kinds: kinds.into_iter().map(|kind| (kind, KindHealth::default())).collect(),
            events: register(registry, "serviceroute_events", "Object changes received"),
            undecodable: register(
                registry,
                "serviceroute_undecodable_objects",
                "Object versions that did not decode",
            ),
            errors: register(
                registry,
                "serviceroute_watch_errors",
                "Lists and watches that failed",
            ),
            lists: register(registry, "serviceroute_store_lists", "Lists that completed"),
            synced: register(
                registry,
                "serviceroute_store_synced",
                "1 once the kind's first list is complete",
            ),
            last_contact: register(
                registry,
                "serviceroute_store_last_contact_timestamp_seconds",
                "When the kind's list or watch last showed that it was alive",
            ),
        };
        for &kind in watches.kinds.keys() {
            for counters in [&watches.events, &watches.undecodable, &watches.errors, &watches.lists]
            {
                counters.get_or_create(&[("kind", kind)]).inc_by(0);
            }
            for gauges in [&watches.synced, &watches.last_contact] {
                gauges.get_or_create(&[("kind", kind)]).set(0);
            }
        }
        watches
    }

    /// Takes note of an event, and returns the changes in it.
    pub fn observe<T>(
        &mut self,
        kind: &'static str,
        event: Event<T>,
        now: Timestamp,
    ) -> Vec<Change<T>> {
        let labels = [("kind", kind)];
        let health = self.kinds.entry(kind).or_default();
        let changes = match event {
            Event::Failed(failure) => {
                self.errors.get_or_create(&labels).inc();
                if health.failure.as_ref() != Some(&failure) {
                    warn!(kind, cause = ?failure.to_string(), "cannot follow a kind; retrying");
                }
                health.failure = Some(failure);
                return Vec::new();
            }
            Event::Listed(changes) => {
                health.synced = true;
                self.synced.get_or_create(&labels).set(1);
                self.lists.get_or_create(&labels).inc();
                changes
            }
            Event::Changed(change) => vec![change],
            Event::Contact => Vec::new(),
        };
        let is_whole = !health.is_partly_down;
        if health.failure.take_if(|_| is_whole).is_some() {
            info!(kind, "following the kind again");
        }
        let undecodable =
            changes.iter().filter(|change| matches!(change.object, State::Undecodable)).count();
        self.undecodable.get_or_create(&labels).inc_by(undecodable as u64);
        self.events.get_or_create(&labels).inc_by(changes.len() as u64);
        if is_whole {
            self.last_contact.get_or_create(&labels).set(now.as_second());
        }
        changes
    }

    /// For a kind with several watches, where the events of one say nothing of another's health.
    pub fn set_partly_down(&mut self, kind: &'static str, is_partly_down: bool) {
        self.kinds.entry(kind).or_default().is_partly_down = is_partly_down;
    }

    pub fn are_synced(&self) -> bool {
        self.kinds.values().all(|health| health.synced)
    }

    /// Synced, and no watch is known to have fallen behind.
    pub fn are_current(&self) -> bool {
        self.kinds.values().all(|health| health.synced && health.failure.is_none())
    }

    /// A kind whose watch is failing, and why.
    pub fn failure(&self) -> Option<String> {
        let mut kinds = self.kinds.iter();
        kinds.find_map(|(kind, health)| Some(format!("{kind}: {}", health.failure.as_ref()?)))
    }

    /// One line for each kind that has not synced.
    pub fn explain_unsynced(&self) -> String {
        let unsynced = self.kinds.iter().filter(|(_, health)| !health.synced);
        let mut lines = unsynced.map(|(kind, health)| match &health.failure {
            Some(failure) => format!("{kind}: {failure}"),
            None => format!("{kind}: still listing"),
        });
        lines.join("\n")
    }
}
