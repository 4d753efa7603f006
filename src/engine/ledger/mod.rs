//! What is in the kernel: each consumer's routes, the sets that they share, and the nodes that they
//! lead to. A consumer's routes are written together, whatever objects grant them.

mod room;
mod sets;
mod takers;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use itertools::Itertools;
use smallvec::SmallVec;

use super::shares::Shares;
use super::{Nodes, ProducerSets, SourceId};
use crate::dataplane::{Dataplane, NotInstalled};
use crate::model::index::Edit;
use crate::model::{Grant, NodeId, Pick, Route, RouteId, SetId, Target, TenantId, WorkloadId};
use room::Table;
use sets::HeldSet;

pub struct Ledger {
    pub dataplane: Box<dyn Dataplane>,
    routes: HashMap<WorkloadId, Box<[Entry]>>,
    sets: HashMap<SetId, HeldSet>,
    /// By `Table`.
    shares: [Shares; 2],
    member_shares: Shares,
    newly_failed_sets: Vec<SetId>,
    /// The consumers that have lost room to another tenant's.
    displaced: Vec<(SourceId, WorkloadId)>,
    /// An entry holds its source's place here, which is smaller than its ID.
    sources: Vec<SourceId>,
    /// How many routes and members send new flows through the tunnel to each node.
    peers: HashMap<NodeId, usize>,
}

#[derive(Hash)]
pub struct Wanted<Set> {
    pub id: RouteId,
    pub route: Route,
    /// What the route's `SetId`s stand for.
    pub sets: Vec<Set>,
}

impl<Set> Wanted<Set> {
    /// Lets other nodes open flows to a producer here. `holder` takes a consumer's place in the ledger.
    pub fn entrance(
        holder: WorkloadId,
        tenant: TenantId,
        producer: WorkloadId,
        target: Target,
    ) -> Self {
        Self {
            id: RouteId { consumer: holder, target, inbound: Some(Grant(producer.0)) },
            route: Route { is_guarded: false, entrance: Some(producer), ..Route::refusal(tenant) },
            sets: Vec::new(),
        }
    }
}

/// Why a route that was granted carries no new flows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
pub enum Hindrance {
    NoProducer,
    NotInstalled,
}

struct Entry {
    id: RouteId,
    tenant: TenantId,
    source: u8,
    /// By `Table`. Of the entries that guard one address, only the first holds room for it.
    holds_room: [bool; 2],
    sets: SmallVec<[SetId; 2]>,
    peer: Option<NodeId>,
    /// Boxed, since a producer's node has an entry for each consumer in the cell.
    why_not: Option<Box<NotInstalled>>,
}

impl Ledger {
    pub fn new(dataplane: Box<dyn Dataplane>, sources: Vec<SourceId>) -> Self {
        let (routes, sets, newly_failed_sets, displaced, peers) = Default::default();
        let capacity = dataplane.capacity();
        let shares = [capacity.routes, capacity.guards].map(Shares::new);
        let member_shares = Shares::new(capacity.members);
        Self {
            dataplane,
            routes,
            sets,
            shares,
            member_shares,
            newly_failed_sets,
            displaced,
            sources,
            peers,
        }
    }

    /// Gives the consumer exactly these routes. The new go in before the old go out, so a change loses
    /// no packet. Returns whether any went in or out of the kernel.
    pub fn write<S: ProducerSets>(
        &mut self,
        consumer: WorkloadId,
        wanted: &[Wanted<S::Set>],
        source: &mut S,
    ) -> bool {
        let installed = |entries: &[Entry]| -> HashSet<RouteId> {
            entries.iter().filter(|entry| entry.why_not.is_none()).map(|entry| entry.id).collect()
        };
        let mut old = self.routes.remove(&consumer).unwrap_or_default();
        old.iter_mut().for_each(|entry| entry.give_back_room(&mut self.shares));
        let (were_installed, mut guarded) = (installed(&old), HashSet::new());
        // Where not all fit, those that work keep their room.
        let in_turn = wanted.iter().sorted_by_key(|wanted| !were_installed.contains(&wanted.id));
        let mut new: Vec<_> =
            in_turn.map(|wanted| self.install(wanted, &mut guarded, source)).collect();
        self.dataplane.arm_guards();
        let has_changed = were_installed != installed(&new);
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

    /// Lets a workload's other traffic past the fence, if its routes are known and all its guards are in.
    pub fn vouch(&mut self, workload: WorkloadId, is_known: bool) -> Result<(), NotInstalled> {
        let is_guarded = !self
            .obstacles(workload)
            .any(|why| why.is_failure() && *why != NotInstalled::TooManyRoutes);
        self.dataplane.vouch(workload, is_known && is_guarded)
    }

    /// `guarded` has the addresses that the consumer has room for already.
    fn install<S: ProducerSets>(
        &mut self,
        Wanted { id, route, sets }: &Wanted<S::Set>,
        guarded: &mut HashSet<IpAddr>,
        source: &mut S,
    ) -> Entry {
        let mut entry = Entry {
            id: *id,
            tenant: route.tenant,
            source: self.sources.iter().position(|known| *known == source.id()).unwrap_or_default()
                as u8,
            holds_room: [false; 2],
            sets: sets.iter().map(|set| self.hold(set, route.tenant, source)).collect(),
            peer: route.access.as_ref().and_then(|access| match access.pick {
                Pick::ThroughTunnel(_, node) => Some(node),
                _ => None,
            }),
            why_not: None,
        };
        self.count_peers(Edit::Add, entry.peer);
        let needs_guard = route.entrance.is_some()
            || route.is_reservation
            || route.is_guarded
                && id.target.prefix.is_none()
                && !guarded.contains(&id.target.address);
        let result = if needs_guard && !self.find_room(Table::Guards, &mut entry) {
            self.withhold(Table::Guards, &entry)
        } else {
            guarded.extend(
                (route.is_guarded && id.target.prefix.is_none()).then_some(id.target.address),
            );
            match route.access.is_none() || self.find_room(Table::Routes, &mut entry) {
                true => self.dataplane.install(id, route),
                false => self.withhold(Table::Routes, &entry),
            }
        };
        Entry { why_not: result.err().map(Box::new), ..entry }
    }

    fn release(&mut self, entry: &Entry, source: &mut impl ProducerSets) {
        self.count_peers(Edit::Remove, entry.peer);
        entry.sets.iter().for_each(|&id| self.let_go(id, source));
    }

    fn count_peers(&mut self, edit: Edit, peers: impl IntoIterator<Item = NodeId>) {
        for peer in peers {
            match (edit, self.peers.entry(peer).or_default()) {
                (Edit::Add, users) => *users += 1,
                (Edit::Remove, users) if *users > 1 => *users -= 1,
                (Edit::Remove, _) => drop(self.peers.remove(&peer)),
            }
        }
    }

    pub fn take_displaced(&mut self) -> Vec<(SourceId, WorkloadId)> {
        std::mem::take(&mut self.displaced)
    }
}

/// Questions.
impl Ledger {
    /// Whether the route carries new flows.
    pub(super) fn state(&self, id: &RouteId, nodes: &Nodes) -> Result<(), NotInstalled> {
        let entry = self.entries(id.consumer).iter().find(|entry| entry.id == *id);
        self.state_of(entry.ok_or(NotInstalled::Pending)?, nodes)
    }

    /// Finds, for any consumer, the routes that carry no new flows. Most cost it next to nothing.
    pub(super) fn hindered<'a>(
        &'a self,
        nodes: &'a Nodes,
    ) -> impl Fn(WorkloadId) -> Vec<(Target, Hindrance)> + 'a {
        let answers = |peer| nodes.get(peer).is_some() && !nodes.silent.contains(&peer);
        let is_doubtful = |set: &HeldSet| {
            set.failure.is_some() || !(set.takers.has_local() || set.takers.peers().any(answers))
        };
        let doubtful: HashMap<_, _> =
            self.sets.iter().filter(|(_, set)| is_doubtful(set)).collect();
        move |consumer| {
            let hindrance = |entry: &Entry| match entry.sets.iter().find_map(|id| doubtful.get(id))
            {
                Some(set) if set.failure.is_none() && set.takers.best_rank().is_none() => {
                    Some(Hindrance::NoProducer)
                }
                None if entry.why_not.is_none() && entry.peer.is_none() => None,
                _ => self.state_of(entry, nodes).err().map(|_| Hindrance::NotInstalled),
            };
            self.entries(consumer)
                .iter()
                .filter_map(|entry| Some((entry.id.target, hindrance(entry)?)))
                .collect()
        }
    }

    fn state_of(&self, entry: &Entry, nodes: &Nodes) -> Result<(), NotInstalled> {
        let sets = || entry.sets.iter().filter_map(|id| self.sets.get(id));
        if let Some(why) =
            entry.why_not.as_deref().or_else(|| sets().find_map(|set| set.failure.as_ref()))
        {
            return Err(why.clone());
        }
        let remote =
            sets().filter(|set| !set.takers.has_local()).flat_map(|set| set.takers.peers());
        let mut peers =
            remote.chain(entry.peer).map(|peer| (nodes.get(peer), nodes.silent.contains(&peer)));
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

    pub fn routes_of(&self, consumer: WorkloadId) -> impl Iterator<Item = &RouteId> {
        self.entries(consumer).iter().map(|entry| &entry.id)
    }

    /// Whether the consumer has exactly these routes, if they do not differ otherwise.
    pub fn holds<Set>(&self, consumer: WorkloadId, wanted: &[Wanted<Set>]) -> bool {
        self.routes_of(consumer).sorted().eq(wanted.iter().map(|wanted| &wanted.id).sorted())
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

    fn entries(&self, consumer: WorkloadId) -> &[Entry] {
        self.routes.get(&consumer).map_or(&[], |entries| entries)
    }
}
