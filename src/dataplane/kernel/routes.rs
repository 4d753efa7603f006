//! The routes map, with each route's guards and counters.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use tracing::warn;

use super::bindings::Bindings;
use super::encode::{Entries, encode};
use super::guards::Guards;
use super::layout::{self, Counters, FABRIC_HOP, RouteKey};
use super::maps::{Loaded, Table};
use crate::dataplane::{Counts, NotInstalled};
use crate::route::{Grant, Route, RouteId};

pub struct Routes {
    table: Table<RouteKey, layout::Route>,
    counters: Table<u64, Counters>,
    /// Boxed, because a hash table doubles to grow and holds both copies meanwhile.
    written: HashMap<RouteId, Box<Written>>,
    keys: HashSet<RouteKey>,
    /// Until the first sweep, also those that an earlier agent admitted.
    grants: HashSet<Grant>,
    capacity: usize,
}

#[derive(Default)]
struct Written {
    entries: Entries,
    valid_until: Option<Timestamp>,
    /// False once the kernel was found to hold something else.
    intact: bool,
}

impl Routes {
    pub fn new(loaded: &mut Loaded, capacity: u32, former: &[RouteKey]) -> anyhow::Result<Self> {
        let table = loaded.table("routes")?;
        Ok(Self {
            grants: table.keys().iter().chain(former).filter_map(grant_of).collect(),
            table,
            counters: loaded.table("counters")?,
            written: HashMap::new(),
            keys: HashSet::new(),
            capacity: capacity as usize,
        })
    }

    pub fn usage(&self) -> (&'static str, usize, usize) {
        ("routes", self.keys.len(), self.capacity)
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
        let old = self.written.get(id);
        let old_entry = old.and_then(|old| old.entries.route);
        let valid_until = route.access.as_ref().and_then(|access| access.valid_until);
        let deadline = match old.zip(old_entry) {
            Some((old, entry)) if old.valid_until == valid_until => entry.deadline,
            _ => valid_until.map_or(u64::MAX, super::boot_time_of),
        };
        let mut entries = match encode(id, route, deadline, bindings) {
            Ok(entries) if old.is_some_and(|old| old.intact && old.entries == entries) => {
                return Ok(());
            }
            Ok(entries) => entries,
            Err(error) => return self.remove(id, guards).and(Err(error)),
        };
        if let Err(error) = guards.hold(&entries.guards) {
            return self.remove(id, guards).and(Err(error));
        }
        guards.lift(&entries.unguarded);

        // The guards stay even if the route does not fit, so that its packets do not leak.
        let mut result = entries.route.map_or(Ok(()), |entry| self.enter(&entry, old_entry));
        entries.route = entries.route.filter(|_| result.is_ok());
        if let Err(error) = self.retire(old_entry, entries.route) {
            (entries.route, result) = (old_entry, Err(error));
        }
        entries.guards.shrink_to_fit();
        let written = Box::new(Written { entries, valid_until, intact: result.is_ok() });
        guards.release(&self.written.insert(*id, written).unwrap_or_default().entries.guards);
        result
    }

    fn enter(
        &mut self,
        new: &layout::Route,
        old: Option<layout::Route>,
    ) -> Result<(), NotInstalled> {
        if old.is_none_or(|old| old.key != new.key) && self.keys.contains(&new.key) {
            return Err(NotInstalled::TargetTaken);
        }
        if old.is_none() && self.keys.len() >= self.capacity {
            return Err(NotInstalled::TooManyRoutes);
        }
        self.table.set(&new.key, new)?;
        self.keys.insert(new.key);
        self.grants.extend(grant_of(&new.key));
        // A route without counts still works.
        if self.counters.get(&new.id).is_none()
            && let Err(error) = self.counters.set(&new.id, &Counters::default())
        {
            warn!(%error, "cannot count a route's packets");
        }
        Ok(())
    }

    /// Deletes what `new` has not replaced.
    fn retire(
        &mut self,
        old: Option<layout::Route>,
        new: Option<layout::Route>,
    ) -> Result<(), NotInstalled> {
        let Some(old) = old else { return Ok(()) };
        if new.is_none_or(|new| new.key != old.key) {
            self.table.delete(&old.key)?;
            self.keys.remove(&old.key);
            grant_of(&old.key).map(|grant| self.grants.remove(&grant));
        }
        if new.is_none_or(|new| new.id != old.id) {
            self.counters.delete(&old.id)?;
        }
        Ok(())
    }

    /// The route is forgotten only once it is gone, so that a retry still knows its key.
    pub fn remove(&mut self, id: &RouteId, guards: &mut Guards) -> Result<(), NotInstalled> {
        self.retire(self.written.get(id).and_then(|old| old.entries.route), None)?;
        guards.release(&self.written.remove(id).unwrap_or_default().entries.guards);
        Ok(())
    }

    pub fn verify(&mut self, id: &RouteId, guards: &Guards) -> bool {
        let Some(written) = self.written.get_mut(id) else { return false };
        written.intact = guards.are_present(&written.entries.guards)
            && written.entries.route.is_none_or(|entry| self.table.get(&entry.key) == Some(entry));
        written.intact
    }

    /// Deletes the routes that this agent did not write, and returns how many there were.
    pub fn sweep(&mut self) -> usize {
        let entries = self.written.values().filter_map(|written| written.entries.route);
        let ids: HashSet<u64> = entries.map(|entry| entry.id).collect();
        self.counters.retain(|id| ids.contains(id));
        self.grants = self.keys.iter().filter_map(grant_of).collect();
        self.table.retain(|key| self.keys.contains(key))
    }

    pub fn counts(&self, id: &RouteId) -> Option<Counts> {
        let entry = self.written.get(id)?.entries.route?;
        let Counters { requests, replies, drops, flows } = self.counters.get(&entry.id)?;
        Some(Counts { requests, replies, drops, flows })
    }
}

fn grant_of(key: &RouteKey) -> Option<Grant> {
    (key.origin & FABRIC_HOP != 0).then_some(Grant(key.origin & !FABRIC_HOP))
}
