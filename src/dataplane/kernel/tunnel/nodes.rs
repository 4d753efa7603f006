//! The addresses at which the tunnel reaches the other nodes.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use itertools::Itertools;

use crate::dataplane::NotInstalled;
use crate::dataplane::kernel::layout::{Address, MAX_NODES, Node};
use crate::dataplane::kernel::maps::Table;
use crate::model::NodeId;

/// How long connections go on to a node that the cluster no longer lists. A kubelet registers again
/// within seconds.
const GRACE: Duration = Duration::from_mins(2);
/// As a node's `silent_until`, it keeps new flows away from one that is not listed.
const UNLISTED: u64 = u64::MAX;

pub struct Nodes {
    table: Table<u64, Node>,
    wanted: HashMap<u64, Address>,
    unwritten: HashSet<u64>,
    /// Each with when it went.
    unlisted: HashMap<u64, Instant>,
    moves: Vec<[Address; 2]>,
}

impl Nodes {
    pub fn open(maps: &Path) -> anyhow::Result<Self> {
        let (wanted, unwritten, unlisted, moves) = Default::default();
        Ok(Self { table: Table::from_pin(maps, "nodes")?, wanted, unwritten, unlisted, moves })
    }

    pub fn usage(&self) -> (&'static str, usize, usize) {
        (
            "nodes",
            self.wanted.len() - self.unwritten.len() + self.unlisted.len(),
            MAX_NODES as usize,
        )
    }

    pub fn set(&mut self, NodeId(id): NodeId, address: Option<IpAddr>) -> Result<(), NotInstalled> {
        let Some(address) = address else { return self.unlist(id) };
        self.unlisted.remove(&id);
        self.wanted.insert(id, address.into());
        self.write(id)
    }

    fn write(&mut self, id: u64) -> Result<(), NotInstalled> {
        let (address, old) = (self.wanted[&id], self.table.get(&id));
        self.unwritten.insert(id);
        if old.is_none_or(|old| old.address != address || old.silent_until == UNLISTED) {
            self.table.set(&id, &Node { address, ..Node::default() })?;
        }
        self.unwritten.remove(&id);
        self.moves
            .extend(old.filter(|old| old.address != address).map(|old| [old.address, address]));
        Ok(())
    }

    fn unlist(&mut self, id: u64) -> Result<(), NotInstalled> {
        self.wanted.remove(&id);
        self.unwritten.remove(&id);
        let Some(node) = self.table.get(&id) else { return Ok(()) };
        self.unlisted.entry(id).or_insert_with(Instant::now);
        self.table.set(&id, &Node { silent_until: UNLISTED, ..node })
    }

    /// The old and the new address of each node that has moved since the last call. Flows know only the
    /// address, so one that is another node's by now is left out.
    pub fn take_moves(&mut self) -> impl Iterator<Item = [Address; 2]> {
        self.moves.drain(..).filter(|[old, _]| !self.wanted.values().contains(old))
    }

    /// Stops at the first failure, since the rest would most likely fail alike.
    pub fn retry(&mut self) {
        while let Some(&id) = self.unwritten.iter().next()
            && self.write(id).is_ok()
        {}
    }

    /// Forgets the nodes whose grace has ended.
    pub fn tidy(&mut self) {
        self.unlisted.retain(|id, since| since.elapsed() < GRACE || self.table.delete(id).is_err());
    }

    /// Returns how many entries nothing accounted for. They may be of nodes that went while no agent ran.
    pub fn repair(&mut self) -> usize {
        let mut strays = self.table.keys();
        strays.retain(|id| !self.wanted.contains_key(id) && !self.unlisted.contains_key(id));
        strays.into_iter().filter(|&id| self.unlist(id).is_ok()).count()
    }
}
