//! Housekeeping of the flow table, a little at a time. The programs do not depend on it: they reuse
//! idle flows.

use aya::maps::{Array, MapData};

use super::layout::Ring;
use super::maps::{Loaded, Program};

/// They take about a millisecond.
const SLOTS_PER_STEP: u32 = 4096;

pub struct Flows {
    ring: Array<MapData, Ring>,
    /// How many slots this round has yet to look at.
    remaining: u32,
}

impl Flows {
    pub fn new(loaded: &mut Loaded) -> anyhow::Result<Self> {
        Ok(Self { ring: loaded.take("ring")?, remaining: 0 })
    }

    pub fn len(&self) -> usize {
        self.ring().flows as usize
    }

    /// Frees the memory of some idle flows. Returns whether the round goes on.
    pub fn sweep(&mut self, programs: &mut Loaded) -> anyhow::Result<bool> {
        if self.remaining == 0 {
            self.remaining = self.ring().size;
        }
        let slots = self.remaining.min(SLOTS_PER_STEP);
        self.remaining -= slots;
        programs.run(Program::Sweep, &[], slots)?;
        Ok(self.remaining > 0)
    }

    fn ring(&self) -> Ring {
        self.ring.get(&0, 0).unwrap_or_default()
    }
}
