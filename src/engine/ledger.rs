//! What is in the kernel: each consumer's routes, the sets that they share, and the nodes that they
//! lead to. A consumer's routes are written together, whatever objects grant them.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use smallvec::SmallVec;

use super::{Nodes, ProducerSets, SourceId};
use crate::dataplane::{Dataplane, NotInstalled};
use crate::model::index::Edit;
use crate::model::key::fingerprint;
use crate::model::{Member, NodeId, Pick, Route, RouteId, SetId, WorkloadId};

pub struct Ledger {
    pub dataplane: Box<dyn Dataplane>,
    routes: HashMap<WorkloadId, Box<[Entry]>>,
    sets: HashMap<SetId, HeldSet>,
    newly_failed_sets: Vec<SetId>,
    /// How many routes and sets send new flows through the tunnel to each node.
    peers: HashMap<NodeId, usize>,
}

#[derive(Hash)]
pub struct Wanted<Set> {
    pub id: RouteId,
    pub route: Route,
    /// What the route's `SetId`s stand for.
    pub sets: Vec<Set>,
}

struct Entry {
    id: RouteId,
    sets: SmallVec<[SetId; 2]>,
    peer: Option<NodeId>,
    /// Boxed, since a producer's node has an entry for each consumer in the cell.
    why_not: Option<Box<NotInstalled>>,
}

struct HeldSet {
    owner: SourceId,
    users: usize,
    /// The fingerprint of its members, unless they may have changed since.
    written: Option<u64>,
    peers: Vec<NodeId>,
    has_local_taker: bool,
    failure: Option<NotInstalled>,
}

impl Ledger {
    pub fn new(dataplane: Box<dyn Dataplane>) -> Self {
        let (routes, sets, newly_failed_sets, peers) = Default::default();
        Self { dataplane, routes, sets, newly_failed_sets, peers }
    }

    /// Gives the consumer exactly these routes. The new go in before the old go out, so a change loses
    /// no packet. Returns whether any went in or out of the kernel.
    pub fn write<S: ProducerSets>(
        &mut self,
        consumer: WorkloadId,
        wanted: &[Wanted<S::Set>],
        source: &mut S,
    ) -> bool {
        let old = self.routes.remove(&consumer).unwrap_or_default();
        let mut new: Vec<_> = wanted.iter().map(|wanted| self.install(wanted, source)).collect();
        self.dataplane.arm_guards();
        let installed = |entries: &[Entry]| -> HashSet<RouteId> {
            entries.iter().filter(|entry| entry.why_not.is_none()).map(|entry| entry.id).collect()
        };
        let has_changed = installed(&old) != installed(&new);
        let kept: HashSet<RouteId> = new.iter().map(|entry| entry.id).collect();
        for entry in old {
            let removal =
                if kept.contains(&entry.id) { Ok(()) } else { self.dataplane.remove(&entry.id) };
            match removal {
                Ok(()) => self.release(&entry, source),
                Err(error) => new.push(Entry { why_not: Some(error.into()), ..entry }),
            }
        }
        if !new.is_empty() {
            self.routes.insert(consumer, new.into());
        }
        has_changed
    }

    fn install<S: ProducerSets>(
        &mut self,
        Wanted { id, route, sets }: &Wanted<S::Set>,
        source: &mut S,
    ) -> Entry {
        let sets = sets.iter().map(|set| self.hold(set, source)).collect();
        let peer = route.access.as_ref().and_then(|access| match access.pick {
            Pick::ThroughTunnel(_, node) => Some(node),
            _ => None,
        });
        self.count_peers(Edit::Add, peer.as_slice());
        Entry {
            id: *id,
            sets,
            peer,
            why_not: self.dataplane.install(id, route).err().map(Box::new),
        }
    }

    fn hold<S: ProducerSets>(&mut self, set: &S::Set, source: &mut S) -> SetId {
        let id = SetId::of(set);
        let held = self.sets.entry(id).or_insert_with(|| {
            source.hold_set(id, set);
            let (users, written, peers, has_local_taker, failure) = Default::default();
            HeldSet { owner: source.id(), users, written, peers, has_local_taker, failure }
        });
        held.users += 1;
        self.refresh(id, source);
        id
    }

    fn release(&mut self, entry: &Entry, source: &mut impl ProducerSets) {
        self.count_peers(Edit::Remove, entry.peer.as_slice());
        for id in &entry.sets {
            match self.sets.get_mut(id) {
                Some(held) if held.users > 1 => held.users -= 1,
                _ => self.drop_set(*id, source),
            }
        }
    }

    fn drop_set(&mut self, id: SetId, source: &mut impl ProducerSets) {
        let Some(held) = self.sets.remove(&id) else { return };
        source.release_set(id);
        self.count_peers(Edit::Remove, &held.peers);
        // No route leads to it, and the audit deletes what this cannot.
        let _ = self.dataplane.set_members(id, &[]);
    }

    /// Returns whether any route uses the set.
    pub fn mark_stale(&mut self, id: SetId) -> bool {
        self.sets.get_mut(&id).map(|held| held.written = None).is_some()
    }

    /// Writes the set if it is stale.
    pub fn refresh(&mut self, id: SetId, source: &(impl ProducerSets + ?Sized)) {
        let Some(held) = self.sets.get_mut(&id).filter(|held| held.written.is_none()) else {
            return;
        };
        let members = source.members(id);
        let failure = self.dataplane.set_members(id, &members).err();
        self.newly_failed_sets.extend((failure.is_some() && held.failure.is_none()).then_some(id));
        (held.written, held.failure) = (Some(fingerprint(&members)), failure);
        held.has_local_taker =
            members.iter().any(|member| member.rank.is_some() && member.node.is_none());
        let peers = peers_among(&members);
        let former = std::mem::replace(&mut held.peers, peers.clone());
        self.count_peers(Edit::Add, &peers);
        self.count_peers(Edit::Remove, &former);
    }

    fn count_peers(&mut self, edit: Edit, peers: &[NodeId]) {
        for &peer in peers {
            match (edit, self.peers.entry(peer).or_default()) {
                (Edit::Add, users) => *users += 1,
                (Edit::Remove, users) if *users > 1 => *users -= 1,
                (Edit::Remove, _) => drop(self.peers.remove(&peer)),
            }
        }
    }

    pub fn take_newly_failed_sets(&mut self) -> Vec<SetId> {
        std::mem::take(&mut self.newly_failed_sets)
    }
}

/// Questions.
impl Ledger {
    /// Whether the route carries new flows.
    pub(super) fn state(&self, id: &RouteId, nodes: &Nodes) -> Result<(), NotInstalled> {
        let entry = self.entries(id.consumer).iter().find(|entry| entry.id == *id);
        let entry = entry.ok_or(NotInstalled::Pending)?;
        let sets = || entry.sets.iter().filter_map(|id| self.sets.get(id));
        if let Some(why) =
            entry.why_not.as_deref().or_else(|| sets().find_map(|set| set.failure.as_ref()))
        {
            return Err(why.clone());
        }
        let remote = sets().filter(|set| !set.has_local_taker).flat_map(|set| &set.peers);
        let mut peers =
            remote.chain(&entry.peer).map(|peer| (nodes.get(*peer), nodes.silent.contains(peer)));
        if peers.clone().next().is_none()
            || peers.clone().any(|(node, is_silent)| node.is_some() && !is_silent)
        {
            return Ok(());
        }
        let silent = peers.find_map(|(node, _)| node);
        Err(silent
            .map_or(NotInstalled::UnknownNode, |node| NotInstalled::SilentNode(node.name.clone())))
    }

    /// One reason why the consumer's routes need another try, if they do.
    pub fn failure(&self, consumer: WorkloadId) -> Option<NotInstalled> {
        self.obstacles(consumer).find(|why| why.is_failure()).cloned()
    }

    pub fn obstacles(&self, consumer: WorkloadId) -> impl Iterator<Item = &NotInstalled> {
        self.entries(consumer).iter().filter_map(|entry| entry.why_not.as_deref())
    }

    pub fn set_failure(&self, id: SetId) -> Option<NotInstalled> {
        self.sets.get(&id)?.failure.clone()
    }

    pub fn routes_of(&self, consumer: WorkloadId) -> impl Iterator<Item = &RouteId> {
        self.entries(consumer).iter().map(|entry| &entry.id)
    }

    pub fn sets(&self) -> impl Iterator<Item = SetId> {
        self.sets.keys().copied()
    }

    pub fn owner_of(&self, set: SetId) -> Option<SourceId> {
        self.sets.get(&set).map(|held| held.owner)
    }

    pub fn peers(&self) -> impl Iterator<Item = NodeId> {
        self.peers.keys().copied()
    }

    pub fn leads_to(&self, node: NodeId) -> bool {
        self.peers.contains_key(&node)
    }

    /// How many of the consumer's installed routes the kernel does not hold as they were written.
    pub fn verify(&mut self, consumer: WorkloadId) -> usize {
        let entries = self.routes.get(&consumer).into_iter().flatten();
        entries.filter(|entry| entry.why_not.is_none() && !self.dataplane.verify(&entry.id)).count()
    }

    /// Whether the set has other members now, although no event said so.
    pub fn is_behind(&self, id: SetId, source: &(impl ProducerSets + ?Sized)) -> bool {
        let differs = |held: &HeldSet| Some(held.written? != fingerprint(source.members(id)));
        self.sets.get(&id).and_then(differs).unwrap_or(false)
    }

    fn entries(&self, consumer: WorkloadId) -> &[Entry] {
        self.routes.get(&consumer).map_or(&[], |entries| entries)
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
