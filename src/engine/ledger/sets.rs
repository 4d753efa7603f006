//! The sets of producers, each written once however many routes lead to it.

use itertools::Itertools;

use super::Ledger;
use crate::dataplane::NotInstalled;
use crate::engine::{ProducerSets, SourceId};
use crate::model::index::Edit;
use crate::model::key::fingerprint;
use crate::model::{Member, NodeId, SetId, TenantId};

/// There are half as many sets as members, so room for members is room for sets too.
const LEAST_ROOM: usize = 2;
const FULL: NotInstalled = NotInstalled::MapFull("members");

pub struct HeldSet {
    owner: SourceId,
    /// Its one tenant. A set that several have used is a tenant of its own, so none of them can cost it room.
    tenant: TenantId,
    room: usize,
    users: usize,
    /// The fingerprint of its members, unless they may have changed since.
    written: Option<u64>,
    pub peers: Vec<NodeId>,
    pub has_local_taker: bool,
    pub failure: Option<NotInstalled>,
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
            let (room, users, written, peers, has_local_taker, failure) = Default::default();
            HeldSet {
                owner: source.id(),
                tenant,
                room,
                users,
                written,
                peers,
                has_local_taker,
                failure,
            }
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
            self.count_peers(Edit::Remove, &held.peers);
            self.member_shares.give_back(held.tenant, held.room);
            // No route leads to it, and the audit deletes what this cannot.
            let _ = self.dataplane.set_members(id, &[]);
        }
    }

    /// Returns whether any route uses the set.
    pub fn mark_stale(&mut self, id: SetId) -> bool {
        self.sets.get_mut(&id).map(|held| held.written = None).is_some()
    }

    /// Writes the set if it is stale. If not all of its members fit, the best do.
    pub fn refresh(&mut self, id: SetId, source: &(impl ProducerSets + ?Sized)) {
        if self.sets.get(&id).is_none_or(|held| held.written.is_some()) {
            return;
        }
        let Some(mut held) = self.sets.remove(&id) else { return };
        let all = source.members(id);
        self.member_shares.give_back(held.tenant, held.room);
        held.room = self.find_room_for_members(held.tenant, all.len());
        let members = &all[..all.len().min(held.room)];
        let failure = self
            .dataplane
            .set_members(id, members)
            .err()
            .or((members.len() < all.len()).then_some(FULL));
        self.newly_failed_sets.extend((failure.is_some() && held.failure.is_none()).then_some(id));
        (held.written, held.failure) = (Some(fingerprint(&all)), failure);
        held.has_local_taker =
            members.iter().any(|member| member.rank.is_some() && member.node.is_none());
        let former = std::mem::replace(&mut held.peers, peers_among(members));
        self.count_peers(Edit::Add, &held.peers);
        self.count_peers(Edit::Remove, &former);
        self.sets.insert(id, held);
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
        let differs = |held: &HeldSet| Some(held.written? != fingerprint(source.members(id)));
        self.sets.get(&id).and_then(differs).unwrap_or(false)
    }
}

/// The nodes of the members that take new flows first, and of a few that would if those failed.
fn peers_among(members: &[Member]) -> Vec<NodeId> {
    const FALLBACKS: usize = 16;
    let takers = &members[..members.partition_point(|member| member.rank.is_some())];
    let (best, others) =
        takers.split_at(takers.partition_point(|taker| taker.rank == takers[0].rank));
    let fallbacks = others.iter().filter_map(|member| member.node).unique().take(FALLBACKS);
    best.iter().filter_map(|member| member.node).chain(fallbacks).unique().collect()
}
