//! The other nodes: which there are, and where.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::ways::Ways;
use super::wireguard::prefix;
use crate::dataplane::NotInstalled;
use crate::dataplane::kernel::layout::{Address, MAX_NODES, Node};
use crate::dataplane::kernel::table::Table;
use crate::model::index::{Edit, Index};
use crate::model::{NodeId, TunnelEnd};

/// How long connections go on to a node that the cluster no longer lists. A kubelet registers again
/// within seconds.
const GRACE: Duration = Duration::from_mins(2);
/// As a node's `silent_until`, it keeps new flows away from one that is not listed.
const UNLISTED: u64 = u64::MAX;

pub struct Nodes {
    table: Table<u64, Node>,
    pub ways: Ways,
    own: NodeId,
    wanted: HashMap<u64, TunnelEnd>,
    /// An address is the latest node's to join with it. A key stays with the node that had it first.
    by_address: Index<IpAddr, (Timestamp, u64)>,
    by_key: Index<u64, u64>,
    unwritten: HashSet<u64>,
    /// Each with when it went.
    unlisted: HashMap<u64, Instant>,
    moves: Vec<[Address; 2]>,
    /// An address or a key has gone.
    needs_pruning: bool,
}

impl Nodes {
    pub fn open(maps: &Path, own: NodeId, ways: Ways) -> anyhow::Result<Self> {
        let (wanted, by_address, by_key, unwritten, unlisted, moves, needs_pruning) =
            Default::default();
        let table = Table::from_pin(maps, "nodes")?;
        Ok(Self {
            table,
            ways,
            own,
            wanted,
            by_address,
            by_key,
            unwritten,
            unlisted,
            moves,
            needs_pruning,
        })
    }

    pub fn usage(&self) -> (&'static str, usize, usize) {
        (
            "nodes",
            self.wanted.len() - self.unwritten.len() + self.unlisted.len(),
            MAX_NODES as usize,
        )
    }

    pub fn set(&mut self, NodeId(id): NodeId, end: Option<TunnelEnd>) -> Result<(), NotInstalled> {
        if let Some(old) = self.wanted.remove(&id) {
            self.index(Edit::Remove, id, &old);
            self.needs_pruning |= end.as_ref() != Some(&old);
            self.unwritten.extend(self.by_address.get(&old.address).map(|&(_, rival)| rival));
        }
        let Some(end) = end else { return self.unlist(id) };
        self.unlisted.remove(&id);
        self.index(Edit::Add, id, &end);
        self.wanted.insert(id, end);
        self.write(id)
    }

    fn index(&mut self, edit: Edit, id: u64, end: &TunnelEnd) {
        self.by_address.edit(edit, &end.address, &(end.joined, id));
        end.keys.iter().for_each(|key| self.by_key.edit(edit, &prefix(&key.public), &id));
    }

    /// Has every node written again, after a change to this one.
    pub fn mark_stale(&mut self) {
        self.unwritten.extend(self.wanted.keys());
    }

    fn write(&mut self, id: u64) -> Result<(), NotInstalled> {
        self.unwritten.insert(id);
        let (end, old) = (&self.wanted[&id], self.table.get(&id));
        let (address, claim) = (Address::from(end.address), Some(&(end.joined, id)));
        let is_anothers = |key: u64| {
            let mut rivals = self.by_key.get(&key).filter(|&&other| other != id);
            rivals.any(|other| self.ways.holder_of(key) == Some(self.wanted[other].address.into()))
        };
        if end.keys.iter().any(|key| is_anothers(prefix(&key.public))) {
            self.unwritten.remove(&id);
            return Err(NotInstalled::Kernel("another node has its key".into()));
        }
        if id == self.own.0 {
            self.ways.write_own(end.address)?;
        } else if self.by_address.get(&end.address).next_back() == claim {
            self.ways.write(end, old.is_some_and(|old| old.address == address))?;
        }
        if old.is_none_or(|old| old.address != address || old.silent_until == UNLISTED) {
            self.table.set(&id, &Node { address, ..Node::default() })?;
        }
        self.unwritten.remove(&id);
        self.moves
            .extend(old.filter(|old| old.address != address).map(|old| [old.address, address]));
        Ok(())
    }

    fn unlist(&mut self, id: u64) -> Result<(), NotInstalled> {
        self.unwritten.remove(&id);
        let Some(node) = self.table.get(&id) else { return Ok(()) };
        self.unlisted.entry(id).or_insert_with(Instant::now);
        self.table.set(&id, &Node { silent_until: UNLISTED, ..node })
    }

    /// The old and the new address of each node that has moved since the last call. Flows know only the
    /// address, so one that is another node's by now is left out.
    pub fn take_moves(&mut self) -> impl Iterator<Item = [Address; 2]> {
        self.moves.drain(..).filter(|[old, _]| self.by_address.key(&(*old).into()).is_none())
    }

    /// Stops at the first failure, since the rest would most likely fail alike.
    pub fn retry(&mut self) {
        for id in Vec::from_iter(self.unwritten.iter().copied()) {
            if self.write(id).is_err() {
                break;
            }
        }
    }

    pub fn are_written(&self) -> bool {
        self.unwritten.is_empty()
    }

    /// Forgets the nodes whose grace has ended, and the addresses and keys that no node has.
    pub fn tidy(&mut self) {
        let before = self.unlisted.len();
        self.unlisted.retain(|id, since| since.elapsed() < GRACE || self.table.delete(id).is_err());
        if self.needs_pruning || self.unlisted.len() < before {
            let unlisted = self.unlisted.keys().filter_map(|id| Some(self.table.get(id)?.address));
            self.needs_pruning =
                self.ways.prune(self.wanted.values(), &unlisted.collect()).is_err();
        }
    }

    /// Returns how many entries nothing accounted for. They may be of nodes that went while no agent ran.
    pub fn repair(&mut self) -> usize {
        self.needs_pruning = true;
        let mut strays = self.table.keys();
        strays.retain(|id| !self.wanted.contains_key(id) && !self.unlisted.contains_key(id));
        strays.into_iter().filter(|&id| self.unlist(id).is_ok()).count()
    }
}
