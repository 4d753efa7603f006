//! Checks other nodes through the tunnel. Their programs answer, and ours note the answer.
//!
//! Checks follow traffic: a node is pinged when it is new, when requests to it get no reply, and for as
//! long as it does not answer. The others take slow turns.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;
use std::time::Duration;

use aya::programs::SchedClassifier;
use aya::{TestRun, TestRunOptions};
use itertools::{Itertools, chain};

use crate::dataplane::kernel::boot_time;
use crate::dataplane::kernel::flows::frame;
use crate::dataplane::kernel::layout::Node;
use crate::dataplane::kernel::maps::{Loaded, Program};
use crate::dataplane::kernel::table::Table;
use crate::model::NodeId;

/// Without an answer for this long, a node is silent.
const PATIENCE: Duration = Duration::from_millis(1500);
/// The finding lapses unless it is renewed, so that a dead agent leaves no node shunned.
const SHUNNED_FOR: Duration = Duration::from_secs(30);
const PINGS_PER_ROUND: usize = 250;
const TURNS_PER_ROUND: usize = 3;

pub struct Peers {
    nodes: Table<u64, Node>,
    asked: Table<u64, u8>,
    ping: SchedClassifier,
    unanswered: HashMap<NodeId, Pings>,
    last_round: Vec<NodeId>,
    turns: VecDeque<NodeId>,
    pub silent: HashSet<NodeId>,
    /// Those that have answered, or been found silent.
    pub judged: HashSet<NodeId>,
}

/// Those in a row that have had no answer.
struct Pings {
    first: u64,
    last: u64,
    count: u32,
}

impl Peers {
    pub const INTERVAL: Duration = Duration::from_millis(400);

    pub fn open(loaded: &mut Loaded, maps: &Path) -> anyhow::Result<Self> {
        let (unanswered, last_round, turns, silent, judged) = Default::default();
        let (nodes, asked) = (Table::from_pin(maps, "nodes")?, loaded.table("asked_nodes")?);
        let ping = loaded.share(Program::Ping, maps)?;
        Ok(Self { nodes, asked, ping, unanswered, last_round, turns, silent, judged })
    }

    /// Judges the last round's pings, and sends the next.
    pub fn check(&mut self, peers: &HashSet<NodeId>) {
        std::mem::take(&mut self.last_round).into_iter().for_each(|id| self.judge(id));
        self.unanswered.retain(|id, _| peers.contains(id));
        [&mut self.silent, &mut self.judged]
            .into_iter()
            .for_each(|set| set.retain(|id| peers.contains(id)));
        if self.turns.is_empty() {
            self.turns.extend(peers);
        }

        let without_reply = self.take_asked_without_reply();
        let suspects = self.unanswered.keys().filter(|id| !self.silent.contains(id)).copied();
        let turns = self.turns.drain(..self.turns.len().min(TURNS_PER_ROUND)).collect_vec();
        let new = peers.difference(&self.judged).copied();
        let silent = self.silent.iter().copied().k_smallest_by_key(PINGS_PER_ROUND, |id| {
            self.unanswered.get(id).map(|pings| pings.last)
        });
        let due =
            chain!(without_reply, suspects, turns, new, silent).filter(|id| peers.contains(id));
        self.last_round = due.unique().take(PINGS_PER_ROUND).collect();
        for id in &self.last_round {
            let now = boot_time();
            let pings =
                self.unanswered.entry(*id).or_insert(Pings { first: now, last: now, count: 0 });
            (pings.last, pings.count) = (now, pings.count + 1);
            // A ping that cannot be sent gets no answer, which is the right outcome.
            let _ = self.ping.test_run(TestRunOptions {
                data_in: Some(&frame(&id.0.to_be_bytes())),
                ..Default::default()
            });
        }
    }

    /// Those that are already under suspicion come first.
    fn take_asked_without_reply(&mut self) -> Vec<NodeId> {
        let mut asked = Vec::new();
        self.asked.read_all(|&id, &has_replied| asked.push((NodeId(id), has_replied != 0)));
        asked.iter().for_each(|(id, _)| drop(self.asked.delete(&id.0)));
        let without_reply =
            asked.into_iter().filter(|(_, has_replied)| !has_replied).map(|(id, _)| id);
        without_reply.sorted_by_key(|id| !self.unanswered.contains_key(id)).collect()
    }

    fn judge(&mut self, id: NodeId) {
        let (now, node) = (boot_time(), self.nodes.get(&id.0));
        let Some(pings) = self.unanswered.get(&id) else { return };
        let has_answered = node.is_some_and(|node| node.answered >= pings.first);
        // Counting pings too keeps a stalled agent from judging by a single one.
        let is_overdue = now - pings.first >= PATIENCE.as_nanos() as u64 && pings.count >= 3;
        let is_silent =
            !has_answered && (is_overdue || node.is_none_or(|node| node.silent_until > now));
        if has_answered {
            self.unanswered.remove(&id);
            self.silent.remove(&id);
        }
        self.silent.extend(is_silent.then_some(id));
        self.judged.extend((has_answered || is_silent).then_some(id));
        let silent_until = if is_silent { now + SHUNNED_FOR.as_nanos() as u64 } else { 0 };
        if let Some(node) = node.filter(|node| node.silent_until != silent_until) {
            let _ = self.nodes.set(&id.0, &Node { silent_until, ..node });
        }
    }
}
