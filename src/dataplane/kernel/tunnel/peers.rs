//! Checks other nodes through the tunnel. Their programs answer, and ours note the answer.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use aya::programs::SchedClassifier;
use aya::{TestRun, TestRunOptions};

use crate::dataplane::kernel::boot_time;
use crate::dataplane::kernel::flows::frame;
use crate::dataplane::kernel::layout::Node;
use crate::dataplane::kernel::maps::{Loaded, Program, Table};
use crate::model::NodeId;

/// Without an answer for this long, a node is silent.
const PATIENCE: Duration = Duration::from_millis(1900);
/// The finding lapses unless it is renewed, so that a dead agent leaves no node shunned.
const SHUNNED_FOR: Duration = Duration::from_secs(30);

pub enum Liveness {
    /// Too little has been asked of it yet to say.
    Unasked,
    Answering,
    Silent,
}

pub struct Peers {
    nodes: Table<u64, Node>,
    ping: SchedClassifier,
    /// When the first ping that has had no answer was sent, and how many there have been.
    unanswered: HashMap<NodeId, (u64, u32)>,
}

impl Peers {
    pub const INTERVAL: Duration = Duration::from_millis(400);

    pub fn open(loaded: &mut Loaded, maps: &Path) -> anyhow::Result<Self> {
        let (nodes, ping) = (Table::from_pin(maps, "nodes")?, loaded.share(Program::Ping, maps)?);
        Ok(Self { nodes, ping, unanswered: HashMap::new() })
    }

    /// Judges the node by the pings so far, and sends another.
    pub fn check(&mut self, id: NodeId) -> Liveness {
        let now = boot_time();
        let Some(node) = self.nodes.get(&id.0) else { return Liveness::Silent };
        let (since, pings) = self.unanswered.entry(id).or_insert((now, 0));
        let has_answered = node.answered >= *since;
        if has_answered {
            (*since, *pings) = (now, 0);
        }
        // Counting pings too keeps a stalled agent from judging by a single one.
        let is_silent = now - *since >= PATIENCE.as_nanos() as u64 && *pings >= 3
            || node.silent_until > now && !has_answered;
        *pings += 1;
        let silent_until = if is_silent { now + SHUNNED_FOR.as_nanos() as u64 } else { 0 };
        if silent_until != node.silent_until {
            let _ = self.nodes.set(&id.0, &Node { silent_until, ..node });
        }
        // A ping that cannot be sent gets no answer, which is the right outcome.
        let _ = self.ping.test_run(TestRunOptions {
            data_in: Some(&frame(&id.0.to_be_bytes())),
            ..Default::default()
        });
        match (is_silent, has_answered) {
            (true, _) => Liveness::Silent,
            (_, true) => Liveness::Answering,
            _ => Liveness::Unasked,
        }
    }

    pub fn retain(&mut self, mut is_used: impl FnMut(NodeId) -> bool) {
        self.unanswered.retain(|&id, _| is_used(id));
    }
}
