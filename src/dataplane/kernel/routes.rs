//! The routes map, with each route's guards, spans, header and counters.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use jiff::Timestamp;
use smallvec::SmallVec;
use tracing::warn;

use super::bindings::Bindings;
use super::encode::encode;
use super::flows::Details;
use super::guards::Guards;
use super::layout::{
    self, Affinity, Caller, Counters, FABRIC_HOP, Guard, ROUTE_AFFINITY_SHIFT, RouteKey,
};
use super::maps::Loaded;
use super::spans::Spans;
use super::table::Table;
use crate::dataplane::{Counts, NotInstalled};
use crate::model::key::fingerprint;
use crate::model::{Grant, Route, RouteId};

pub struct Routes {
    table: Table<RouteKey, layout::Route>,
    counters: Table<u64, Counters>,
    affinities: Table<u64, Affinity>,
    callers: Table<u64, Caller>,
    spans: Spans,
    details: Details,
    /// Boxed, because a hash table doubles to grow and holds both copies meanwhile. The entry's ID, or 0,
    /// stands outside too, so that a scrape opens no box.
    written: HashMap<RouteId, (u64, Box<Written>)>,
    keys: HashSet<RouteKey>,
    /// Until the first sweep, also those that an earlier agent admitted.
    grants: HashSet<Grant>,
    /// The IDs of entries that have gone since the counters were last tidied.
    retired: HashSet<u64>,
    /// A route has gone since this was last cleared.
    pub has_withdrawn: bool,
}

/// A producer's node has one for each consumer in the cell, so the entry itself is not kept.
struct Written {
    entry: Option<Entry>,
    guards: SmallVec<[Guard; 1]>,
    span: Option<Box<RouteKey>>,
    /// `valid_until`, and what the kernel's clock made of it then.
    deadline: Option<Box<(Timestamp, u64)>>,
    /// The fingerprint of the `Entries`, unless the kernel holds something else.
    intact: Option<u64>,
}

/// What it takes to check or delete an entry of the map.
#[derive(Clone, Copy)]
struct Entry {
    key: RouteKey,
    id: u64,
    fingerprint: u64,
}

impl Entry {
    fn of(route: layout::Route) -> Self {
        Self { key: route.key, id: route.id, fingerprint: fingerprint(route) }
    }
}

impl Routes {
    pub fn new(loaded: &mut Loaded, limit: u32, details: Details) -> anyhow::Result<Self> {
        let table = loaded.growing("routes", limit)?;
        Ok(Self {
            grants: table.keys().iter().filter_map(grant_of).collect(),
            table,
            // With room for those of retired routes.
            counters: loaded.growing("counters", 2 * limit)?,
            details,
            affinities: loaded.growing("affinities", limit)?,
            callers: loaded.growing("callers", limit)?,
            spans: Spans::new(loaded.trie("spans")?),
            has_withdrawn: false,
            written: HashMap::new(),
            keys: HashSet::new(),
            retired: HashSet::new(),
        })
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    fn written(&self, id: &RouteId) -> Option<&Written> {
        self.written.get(id).map(|(_, written)| &**written)
    }

    pub fn admits(&self, grant: Grant) -> bool {
        self.grants.contains(&grant)
    }

    pub fn write(
        &mut self,
        id: &RouteId,
        route: &Route,
        bindings: &Bindings,
        guards: &mut Guards,
    ) -> Result<(), NotInstalled> {
        let old = self.written(id);
        let (old_entry, old_span) =
            (old.and_then(|old| old.entry), old.and_then(|old| old.span.as_deref().copied()));
        let deadline = route.access.as_ref().and_then(|access| access.valid_until).map(|time| {
            let same = old.and_then(|old| old.deadline.as_deref()).filter(|old| old.0 == time);
            same.copied().unwrap_or_else(|| (time, super::boot_time_of(time)))
        });
        let entries =
            match encode(id, route, deadline.map_or(u64::MAX, |deadline| deadline.1), bindings) {
                Ok(entries) => entries,
                Err(error) => return self.remove(id, guards).and(Err(error)),
            };
        let print = Some(fingerprint(&entries));
        if old.is_some_and(|old| old.intact == print) {
            return Ok(());
        }
        if let Err(error) = guards.hold(&entries.guards) {
            return self.remove(id, guards).and(Err(error));
        }
        guards.lift(&entries.unguarded);

        // The guards stay even if the route does not fit, so that its packets do not leak.
        let mut result = entries
            .route
            .map_or(Ok(()), |entry| self.enter(&entry, entries.caller.as_deref(), old_entry));
        let mut entry = entries.route.filter(|_| result.is_ok()).map(Entry::of);
        result = result.and(entries.span.map_or(Ok(()), |span| self.spans.hold(&span)));
        if let Some(old) = old_span.filter(|&old| Some(old) != entries.span) {
            result = result.and(self.spans.release(&old));
        }
        if let Err(error) = self.retire(old_entry, entry) {
            (entry, result) = (old_entry, Err(error));
        }
        // A longer prefix takes flows from a shorter one.
        self.has_withdrawn |= old_span != entries.span;
        let written = Written {
            entry,
            guards: entries.guards[..].into(),
            span: entries.span.map(Box::new),
            deadline: deadline.map(Box::new),
            intact: print.filter(|_| result.is_ok()),
        };
        let entry_id = entry.map_or(0, |entry| entry.id);
        if let Some((_, old)) = self.written.insert(*id, (entry_id, written.into())) {
            guards.release(&old.guards);
        }
        result
    }

    fn enter(
        &mut self,
        new: &layout::Route,
        caller: Option<&Caller>,
        old: Option<Entry>,
    ) -> Result<(), NotInstalled> {
        if old.is_none_or(|old| old.key != new.key) && self.keys.contains(&new.key) {
            return Err(NotInstalled::TargetTaken);
        }
        if let Some(caller) = caller {
            self.details.make_room()?;
            self.callers.set(&new.id, caller)?;
        }
        if new.flags >> ROUTE_AFFINITY_SHIFT != 0 {
            self.affinities.grow_fully()?;
        }
        self.table.set(&new.key, new)?;
        self.grants.extend(grant_of(&new.key));
        self.retired.remove(&new.id);
        // The programs add a route's counters with its first packet, so that a scrape reads only those in use.
        if self.keys.insert(new.key)
            && self.keys.len().is_power_of_two()
            && let Err(error) = self.counters.reserve(3 * self.keys.len())
        {
            warn!(%error, "cannot count every route's packets");
        }
        Ok(())
    }

    /// Deletes what `new` has not replaced.
    fn retire(&mut self, old: Option<Entry>, new: Option<Entry>) -> Result<(), NotInstalled> {
        let Some(old) = old else { return Ok(()) };
        if new.is_none_or(|new| new.key != old.key) {
            self.table.delete(&old.key)?;
            self.keys.remove(&old.key);
            grant_of(&old.key).map(|grant| self.grants.remove(&grant));
        }
        if new.is_none_or(|new| new.id != old.id) {
            self.has_withdrawn = true;
            self.retired.insert(old.id);
            self.counters
                .delete(&old.id)
                .and(self.affinities.delete(&old.id))
                .and(self.callers.delete(&old.id))?;
        }
        Ok(())
    }

    /// The route is forgotten only once it is gone, so that a retry still knows its key.
    pub fn remove(&mut self, id: &RouteId, guards: &mut Guards) -> Result<(), NotInstalled> {
        if let Some(span) = self.written(id).and_then(|old| old.span.as_deref().copied()) {
            self.spans.release(&span)?;
            self.has_withdrawn = true;
        }
        self.retire(self.written(id).and_then(|old| old.entry), None)?;
        if let Some((_, old)) = self.written.remove(id) {
            guards.release(&old.guards);
        }
        Ok(())
    }

    /// Until the epoch has changed, the fast path may add a retired route's counters again.
    pub fn tidy_counters(&mut self) {
        std::mem::take(&mut self.retired).iter().for_each(|id| _ = self.counters.delete(id));
    }

    pub fn verify(&mut self, id: &RouteId, guards: &Guards) -> bool {
        let Some((_, written)) = self.written.get_mut(id) else { return false };
        let is_there =
            |entry: Entry| self.table.get(&entry.key).map(fingerprint) == Some(entry.fingerprint);
        let is_intact = guards.are_present(&written.guards) && written.entry.is_none_or(is_there);
        written.intact = written.intact.filter(|_| is_intact);
        is_intact
    }

    /// Deletes the routes that this agent did not write, and returns how many there were.
    pub fn sweep(&mut self) -> usize {
        let ids = self.written.values().map(|&(id, _)| id).sorted_unstable().collect_vec();
        let is_written = |id: &u64| ids.binary_search(id).is_ok();
        self.counters.retain(is_written);
        self.affinities.retain(is_written);
        self.callers.retain(is_written);
        self.grants.clear();
        self.grants.extend(self.keys.iter().filter_map(grant_of));
        self.spans.repair() + self.table.retain(|key| self.keys.contains(key))
    }

    pub fn counts(&self, id: &RouteId) -> Option<Counts> {
        Some(self.counters.get(&self.written(id)?.entry?.id).unwrap_or_default().into())
    }

    pub fn all_counts(&self) -> Vec<(RouteId, Counts)> {
        let mut used = HashMap::new();
        self.counters.read_all(|&id, &counters| _ = used.insert(id, counters));
        let written = self.written.iter().take_while(|_| !used.is_empty());
        written
            .filter_map(|(id, (entry_id, _))| Some((*id, (*used.get(entry_id)?).into())))
            .collect()
    }
}

fn grant_of(key: &RouteKey) -> Option<Grant> {
    (key.origin & FABRIC_HOP != 0).then_some(Grant(key.origin & !FABRIC_HOP))
}

impl From<Counters> for Counts {
    fn from(Counters { requests, replies, drops, flows, bytes }: Counters) -> Self {
        Self { requests, replies, drops, flows, bytes }
    }
}
