//! The addresses on which stray packets are dropped, shared between the routes that need them.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use tracing::warn;

use super::LINGER;
use super::layout::{
    GUARD_ARMED, GUARD_DIALLED, GUARD_ENTRANCE, GUARD_SERVED, GUARD_SILENT, Guard,
};
use super::table::Table;
use crate::dataplane::NotInstalled;

pub struct Guards {
    table: Table<Guard, u8>,
    holders: HashMap<Guard, usize>,
    /// A served address stays guarded for a while after its last route, for late replies.
    lingering: HashMap<Guard, Instant>,
    /// A dialled address refuses nothing until `arm`, since its ports go in one by one.
    silent: HashSet<Guard>,
}

impl Guards {
    pub fn new(table: Table<Guard, u8>) -> Self {
        Self { table, holders: HashMap::new(), lingering: HashMap::new(), silent: HashSet::new() }
    }

    pub fn len(&self) -> usize {
        self.holders.len() + self.lingering.len()
    }

    /// The producers that have entrances.
    pub fn entered(&self) -> impl Iterator<Item = u64> {
        self.holders
            .keys()
            .filter(|guard| guard.role & 0xff == GUARD_ENTRANCE)
            .map(|guard| guard.hop)
    }

    /// Holds all of them or none.
    pub fn hold(&mut self, guards: &[Guard]) -> Result<(), NotInstalled> {
        for (held, guard) in guards.iter().enumerate() {
            if guard.role == GUARD_DIALLED && !self.holders.contains_key(guard) {
                self.silent.insert(*guard);
            }
            let value = if self.silent.contains(guard) { GUARD_SILENT } else { GUARD_ARMED };
            if let Err(error) = self.table.set(guard, &value) {
                self.release(&guards[..held]);
                return Err(error);
            }
            self.lingering.remove(guard);
            *self.holders.entry(*guard).or_default() += 1;
        }
        Ok(())
    }

    pub fn arm(&mut self) {
        for guard in self.silent.drain().filter(|guard| self.holders.contains_key(guard)) {
            if let Err(error) = self.table.set(&guard, &GUARD_ARMED) {
                warn!(%error, "cannot arm a guard; the audit will try again");
            }
        }
    }

    pub fn release(&mut self, guards: &[Guard]) {
        for guard in guards {
            match self.holders.get_mut(guard) {
                Some(holders) if *holders > 1 => *holders -= 1,
                _ => {
                    self.holders.remove(guard);
                    self.let_go(*guard);
                }
            }
        }
    }

    /// Deletes these at once. Any route that still holds one is about to be reconciled too.
    pub fn lift(&mut self, guards: &[Guard]) {
        for guard in guards {
            self.lingering.remove(guard);
            self.delete(guard);
        }
    }

    pub fn are_present(&self, guards: &[Guard]) -> bool {
        guards.iter().all(|guard| self.table.get(guard) == Some(GUARD_ARMED))
    }

    /// Lets go of the entries that an earlier agent left.
    pub fn sweep(&mut self) {
        for guard in self.table.keys() {
            if !self.holders.contains_key(&guard) && !self.lingering.contains_key(&guard) {
                self.let_go(guard);
            }
        }
    }

    pub fn tidy(&mut self) {
        let expired: Vec<_> =
            self.lingering.extract_if(|_, since| since.elapsed() >= LINGER).collect();
        expired.iter().for_each(|(guard, _)| self.delete(guard));
    }

    fn let_go(&mut self, guard: Guard) {
        if guard.role == GUARD_SERVED {
            self.lingering.insert(guard, Instant::now());
        } else {
            self.delete(&guard);
        }
    }

    fn delete(&mut self, guard: &Guard) {
        if let Err(error) = self.table.delete(guard) {
            warn!(%error, "cannot delete a guard; the audit will try again");
        }
    }
}
