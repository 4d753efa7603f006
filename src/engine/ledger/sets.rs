//! The sets of producers, each written once however many routes lead to it.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Ledger;
use super::takers::Takers;
use crate::dataplane::NotInstalled;
use crate::engine::{ProducerSets, SourceId};
use crate::model::index::Edit;
use crate::model::key::fingerprint;
use crate::model::{Member, SetId, TenantId, WorkloadId};

/// There are half as many sets as members, so room for members is room for sets too.
const LEAST_ROOM: usize = 2;
const FULL: NotInstalled = NotInstalled::MapFull("members");

pub struct HeldSet {
    owner: SourceId,
    /// Its one tenant. A set that several have used is a tenant of its own, so none of them can cost it room.
    tenant: TenantId,
    room: usize,
    users: usize,
    /// Unless its members may have changed in ways that `changes` does not tell.
    written: Option<Summary>,
    changes: Changes,
    pub takers: Takers,
    pub failure: Option<NotInstalled>,
}

/// Each member as it was written, and as it is now.
type Changes = BTreeMap<WorkloadId, [Option<Member>; 2]>;

/// Stands for some members, in any order.
#[derive(Clone, Copy, Default, PartialEq)]
struct Summary {
    count: usize,
    fingerprint: u64,
}

impl Summary {
    fn of(members: &[Member]) -> Self {
        members.iter().fold(Self::default(), |summary, member| summary.edited(Edit::Add, member))
    }

    fn edited(self, edit: Edit, member: &Member) -> Self {
        let step = if edit == Edit::Add { 1 } else { -1 };
        Self {
            count: self.count.saturating_add_signed(step),
            fingerprint: self.fingerprint ^ fingerprint(member),
        }
    }
}

impl Ledger {
    pub(super) fn hold<S: ProducerSets>(
        &mut self,
        set: &S::Set,
        tenant: TenantId,
        source: &mut S,
    ) -> SetId {
        let id = SetId::of(set);
        let held = self.sets.entry(id).or_insert_with(|| {
            source.hold_set(id, set);
            let (room, users, written, changes, takers, failure) = Default::default();
            HeldSet { owner: source.id(), tenant, room, users, written, changes, takers, failure }
        });
        held.users += 1;
        let shared = TenantId(id.0 as u32);
        if ![tenant, shared].contains(&held.tenant) {
            self.member_shares.give_back(std::mem::replace(&mut held.tenant, shared), held.room);
            self.member_shares.take(shared, held.room);
            held.written.take_if(|_| held.failure.is_some());
        }
        self.refresh(id, source);
        id
    }

    pub(super) fn let_go(&mut self, id: SetId, source: &mut impl ProducerSets) {
        if let Some(held) = self.sets.get_mut(&id).filter(|held| held.users > 1) {
            held.users -= 1;
        } else if let Some(held) = self.sets.remove(&id) {
            source.release_set(id);
            self.count_peers(Edit::Remove, held.takers.peers());
            self.member_shares.give_back(held.tenant, held.room);
            // No route leads to it, and the audit deletes what this cannot.
            let _ = self.dataplane.set_members(id, &[]);
        }
    }

    /// Returns whether any route uses the set.
    pub fn mark_stale(&mut self, id: SetId) -> bool {
        self.sets.get_mut(&id).map(|held| held.written = None).is_some()
    }

    /// Notes that some members have become others. Returns whether any route uses the set.
    pub fn note_changes(&mut self, id: SetId, old: &[Member], new: &[Member]) -> bool {
        let Some(held) = self.sets.get_mut(&id) else { return false };
        for member in old {
            held.changes.entry(member.workload).or_insert([Some(*member); 2])[1] = None;
        }
        for member in new {
            held.changes.entry(member.workload).or_default()[1] = Some(*member);
        }
        true
    }

    /// Writes the set if it has changed.
    pub fn refresh(&mut self, id: SetId, source: &(impl ProducerSets + ?Sized)) {
        if self.sets.get(&id).is_none_or(|held| held.written.is_some() && held.changes.is_empty()) {
            return;
        }
        let Some(mut held) = self.sets.remove(&id) else { return };
        let changes = std::mem::take(&mut held.changes);
        if self.patch(id, &mut held, &changes).is_none() {
            self.rewrite(id, &mut held, &source.members(id));
        }
        self.sets.insert(id, held);
    }

    /// Writes only these members, if all others are in and the best rank stays the best.
    fn patch(&mut self, id: SetId, held: &mut HeldSet, changes: &Changes) -> Option<()> {
        let written = held.written.filter(|_| held.failure.is_none())?;
        let best = held.takers.best_rank()?;
        let [old, new] =
            [0, 1].map(|side| changes.values().filter_map(|change| change[side]).collect_vec());
        let is_best = |member: &&Member| member.rank == Some(best);
        if old.iter().filter(is_best).count() >= held.takers.count_best()
            || new.iter().any(|member| member.rank.is_some_and(|rank| rank < best))
        {
            return None;
        }
        let edits = || {
            let removals = old.iter().map(|member| (Edit::Remove, member));
            removals.chain(new.iter().map(|member| (Edit::Add, member)))
        };
        let summary = edits().fold(written, |summary, (edit, member)| summary.edited(edit, member));
        self.resize(held, summary.count);
        if held.room < summary.count {
            return None;
        }
        let gone = changes.iter().filter(|(_, [_, new])| new.is_none()).map(|(&id, _)| id);
        self.dataplane.change_members(id, &new, &gone.collect_vec()).ok()?;

        held.written = Some(summary);
        self.count_peers(Edit::Remove, held.takers.fallbacks());
        for (edit, member) in edits() {
            held.takers.edit(edit, member);
            self.count_peers(edit, member.node.filter(|_| is_best(&member)));
        }
        self.count_peers(Edit::Add, held.takers.fallbacks());
        Some(())
    }

    /// If not all of the members fit, the best do.
    fn rewrite(&mut self, id: SetId, held: &mut HeldSet, all: &[Member]) {
        self.resize(held, all.len());
        let members = &all[..all.len().min(held.room)];
        let failure = self
            .dataplane
            .set_members(id, members)
            .err()
            .or((members.len() < all.len()).then_some(FULL));
        self.newly_failed_sets.extend((failure.is_some() && held.failure.is_none()).then_some(id));
        (held.written, held.failure) = (Some(Summary::of(all)), failure);
        let former = std::mem::replace(&mut held.takers, Takers::among(members));
        self.count_peers(Edit::Add, held.takers.peers());
        self.count_peers(Edit::Remove, former.peers());
    }

    fn resize(&mut self, held: &mut HeldSet, count: usize) {
        self.member_shares.give_back(held.tenant, held.room);
        held.room = self.find_room_for_members(held.tenant, count);
    }

    /// Shrinks the heaviest tenants' largest sets as far as is fair. Returns the room that it took.
    fn find_room_for_members(&mut self, tenant: TenantId, count: usize) -> usize {
        let usable = |room| if room < LEAST_ROOM { 0 } else { room };
        let wanted = if count == 0 { 0 } else { count.max(LEAST_ROOM) };
        while let Some((heaviest, debt)) = self.member_shares.debt_to(tenant, wanted)
            && let Some((&id, victim)) = self
                .sets
                .iter_mut()
                .filter(|(_, held)| held.tenant == heaviest)
                .max_by_key(|(_, held)| held.room)
        {
            let room = usable(victim.room.saturating_sub(debt));
            self.member_shares
                .give_back(heaviest, std::mem::replace(&mut victim.room, room) - room);
            self.newly_failed_sets.extend(victim.failure.is_none().then_some(id));
            victim.failure = self.dataplane.shrink_set(id, room).err().or(Some(FULL));
        }
        let room = usable(wanted.min(self.member_shares.free()));
        self.member_shares.take(tenant, room);
        room
    }

    pub fn take_newly_failed_sets(&mut self) -> Vec<SetId> {
        std::mem::take(&mut self.newly_failed_sets)
    }

    pub fn set_failure(&self, id: SetId) -> Option<NotInstalled> {
        self.sets.get(&id)?.failure.clone()
    }

    pub fn sets(&self) -> impl Iterator<Item = SetId> {
        self.sets.keys().copied()
    }

    pub fn owner_of(&self, set: SetId) -> Option<SourceId> {
        self.sets.get(&set).map(|held| held.owner)
    }

    /// Whether the set has other members now, although no event said so.
    pub fn is_behind(&self, id: SetId, source: &(impl ProducerSets + ?Sized)) -> bool {
        let differs = |held: &HeldSet| Some(held.written? != Summary::of(&source.members(id)));
        self.sets.get(&id).and_then(differs).unwrap_or(false)
    }
}
