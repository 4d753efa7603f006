//! Shares out one table's room. A tenant may use any that is free. When none is, it takes from the
//! heaviest tenant until the two are level, so one within an equal share always gets in and never loses any.

use std::collections::HashMap;

use crate::model::TenantId;

pub struct Shares {
    free: usize,
    held: HashMap<TenantId, usize>,
}

impl Shares {
    pub fn new(capacity: usize) -> Self {
        Self { free: capacity, held: HashMap::new() }
    }

    pub fn free(&self) -> usize {
        self.free
    }

    /// It must be free.
    pub fn take(&mut self, tenant: TenantId, room: usize) {
        if room > 0 {
            self.free -= room;
            *self.held.entry(tenant).or_default() += room;
        }
    }

    pub fn give_back(&mut self, tenant: TenantId, room: usize) {
        self.free += room;
        match self.held.get_mut(&tenant) {
            Some(held) if *held > room => *held -= room,
            _ => drop(self.held.remove(&tenant)),
        }
    }

    /// Who must give up how much, for the tenant to come closer to having `wanted` more.
    pub fn debt_to(&self, tenant: TenantId, wanted: usize) -> Option<(TenantId, usize)> {
        let missing = wanted.checked_sub(self.free).filter(|&missing| missing > 0)?;
        let own = self.held.get(&tenant).unwrap_or(&0) + self.free;
        let (&heaviest, held) = self.held.iter().max_by_key(|&(tenant, held)| (held, tenant))?;
        let debt = missing.min(held.saturating_sub(own) / 2);
        (debt > 0).then_some((heaviest, debt))
    }
}
