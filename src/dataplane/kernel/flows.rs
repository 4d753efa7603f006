//! Rounds over the flow table, a little at a time: to free idle flows, to reset the connections that
//! may not go on, and to follow a node's new address. Packets are carried rightly without them.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use aya::maps::{Array, MapData};
use aya::programs::SchedClassifier;
use aya::{TestRun, TestRunOptions};
use parking_lot::Mutex;

use super::layout::{self, Address, Ring, Tuple};
use super::maps::{Loaded, Program};
use super::table::Table;
use crate::dataplane::NotInstalled;

/// They take about a millisecond.
const SLOTS_PER_STEP: u32 = 4096;
const ETHERNET_HEADER: usize = 14;
/// Room for a reset over IPv6.
const FRAME: usize = ETHERNET_HEADER + 40 + 20;

/// What the programs that the agent runs are given. WireGuard takes it only as IPv6.
pub fn frame(payload: &[u8]) -> [u8; FRAME] {
    const IPV6: u16 = 0x86dd;
    let mut frame = [0; FRAME];
    frame[ETHERNET_HEADER - 2..ETHERNET_HEADER].copy_from_slice(&IPV6.to_be_bytes());
    frame[ETHERNET_HEADER..][..payload.len()].copy_from_slice(payload);
    frame
}

/// What is kept beside the flows that name their callers or are observed. Most nodes have neither.
#[derive(Clone)]
pub struct Details(Arc<Mutex<Table<Tuple, layout::Details>>>);

impl Details {
    pub fn new(loaded: &mut Loaded, max_flows: u32) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(loaded.growing("details", max_flows)?))))
    }

    pub fn make_room(&self) -> Result<(), NotInstalled> {
        self.0.lock().grow_fully()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Round {
    Sweep,
    /// From a node's old address to its new one.
    Readdress([Address; 2]),
}

pub struct Flows {
    ring: Array<MapData, Ring>,
    sweep: SchedClassifier,
    readdress: SchedClassifier,
    waiting: VecDeque<Round>,
    /// The round that is under way, and how many slots it has looked at.
    current: Option<(Round, u32)>,
}

impl Flows {
    pub fn new(loaded: &mut Loaded, maps: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            ring: loaded.take("ring")?,
            sweep: loaded.share(Program::Sweep, maps)?,
            readdress: loaded.share(Program::Readdress, maps)?,
            waiting: VecDeque::new(),
            current: None,
        })
    }

    pub fn len(&self) -> usize {
        self.ring().flows as usize
    }

    pub fn request(&mut self, round: Round) {
        if !self.waiting.contains(&round) {
            self.waiting.push_back(round);
        }
    }

    /// Returns whether a round goes on.
    pub fn step(&mut self) -> anyhow::Result<bool> {
        self.current = self.current.or_else(|| Some((self.waiting.pop_front()?, 0)));
        let Some((round, done)) = self.current else { return Ok(false) };
        // The ring may grow meanwhile, which lengthens the way back to where the round began.
        let remaining = self.ring().size.saturating_sub(done);
        let repeat = remaining.clamp(1, SLOTS_PER_STEP);
        let (program, frame) = match round {
            Round::Sweep => (&self.sweep, frame(&[])),
            Round::Readdress(addresses) => (&self.readdress, frame(bytemuck::bytes_of(&addresses))),
        };
        program.test_run(TestRunOptions { data_in: Some(&frame), repeat, ..Default::default() })?;
        self.current = (remaining > repeat).then_some((round, done + repeat));
        Ok(self.current.is_some())
    }

    fn ring(&self) -> Ring {
        self.ring.get(&0, 0).unwrap_or_default()
    }
}
