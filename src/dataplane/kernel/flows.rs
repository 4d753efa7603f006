//! Housekeeping of the flow table, a little at a time. The programs do not depend on it: they reuse
//! idle flows, and take over an earlier layout's when their packets come.

use aya::maps::{Array, MapData};

use super::layout::{FormerFlow, Ring, Tuple};
use super::maps::{Loaded, Program, Table};

/// Each takes about a millisecond.
const SLOTS_PER_STEP: u32 = 4096;
const ADOPTIONS_PER_STEP: usize = 128;

pub struct Flows {
    ring: Array<MapData, Ring>,
    former: Option<Table<Tuple, FormerFlow>>,
    /// How many slots this round has yet to look at.
    remaining: u32,
}

impl Flows {
    pub fn new(
        loaded: &mut Loaded,
        former: Option<Table<Tuple, FormerFlow>>,
    ) -> anyhow::Result<Self> {
        Ok(Self { ring: loaded.take("ring")?, former, remaining: 0 })
    }

    pub fn len(&self) -> usize {
        self.ring().flows as usize
    }

    pub fn has_former(&self) -> bool {
        self.former.is_some()
    }

    /// Takes over some more flows of layout 2.
    pub fn adopt(&mut self, programs: &mut Loaded) -> anyhow::Result<()> {
        let Some(former) = &mut self.former else { return Ok(()) };
        let keys = former.first_keys(ADOPTIONS_PER_STEP);
        for key in &keys {
            programs.run(Program::Adopt, bytemuck::bytes_of(key), 1)?;
            former.delete(key)?;
        }
        self.former.take_if(|_| keys.is_empty());
        Ok(())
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
