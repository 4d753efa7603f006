//! Finds room for a route or a guard in a full table, at the cost of the heaviest tenant.

use super::{Entry, Ledger};
use crate::dataplane::NotInstalled;
use crate::engine::shares::Shares;
use crate::model::{Route, TenantId};

#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    Routes,
    Guards,
}

impl Entry {
    pub(super) fn give_back_room(&mut self, shares: &mut [Shares; 2]) {
        for (holds, shares) in self.holds_room.iter_mut().zip(shares) {
            if std::mem::take(holds) {
                shares.give_back(self.tenant, 1);
            }
        }
    }
}

impl Ledger {
    pub(super) fn find_room(&mut self, table: Table, entry: &mut Entry) -> bool {
        if let Some((heaviest, _)) = self.shares[table as usize].debt_to(entry.tenant, 1) {
            self.displace(table, heaviest);
        }
        let shares = &mut self.shares[table as usize];
        let has_room = shares.free() > 0;
        shares.take(entry.tenant, has_room.into());
        entry.holds_room[table as usize] = has_room;
        has_room
    }

    /// Leaves in the kernel what is left of a route that has no room in this table, and says why.
    pub(super) fn withhold(&mut self, table: Table, entry: &Entry) -> Result<(), NotInstalled> {
        match table {
            Table::Routes if entry.id.inbound.is_none() => {
                self.dataplane.install(&entry.id, &Route::refusal(entry.tenant))?
            }
            Table::Routes => self.dataplane.remove(&entry.id)?,
            Table::Guards => {
                // From here on, the fence stops what the guard would have.
                self.dataplane.vouch(entry.id.consumer, false)?;
                self.dataplane.remove(&entry.id)?;
                return Err(NotInstalled::MapFull("guards"));
            }
        }
        Err(NotInstalled::TooManyRoutes)
    }

    /// Takes one of the tenant's routes out, or one of its guards with the routes behind it.
    fn displace(&mut self, table: Table, tenant: TenantId) {
        let of_tenant = self.routes.iter().filter(|(_, entries)| entries[0].tenant == tenant);
        let mut holders = of_tenant.flat_map(|(_, entries)| entries.iter().rev());
        let Some(victim) =
            holders.find(|entry| entry.holds_room[table as usize]).map(|entry| entry.id)
        else {
            return;
        };
        let mut entries = self.routes.remove(&victim.consumer).unwrap_or_default();
        let shares_its_guard = |entry: &Entry| {
            (entry.id.inbound, victim.inbound, entry.id.target.addresses())
                == (None, None, victim.target.addresses())
        };
        for entry in entries
            .iter_mut()
            .filter(|entry| entry.id == victim || table == Table::Guards && shares_its_guard(entry))
        {
            entry.why_not = self.withhold(table, entry).err().map(Box::new);
            match table {
                Table::Guards => entry.give_back_room(&mut self.shares),
                Table::Routes => {
                    entry.holds_room[table as usize] = false;
                    self.shares[table as usize].give_back(tenant, 1);
                }
            }
        }
        self.displaced.push((self.sources[usize::from(entries[0].source)], victim.consumer));
        self.routes.insert(victim.consumer, entries);
    }
}
