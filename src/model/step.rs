//! Shares of the agent's one thread. Long work does a little at each step, and queues the rest.

use std::time::{Duration, Instant};

/// How much one step may do.
#[derive(Clone, Copy)]
pub struct Budget {
    pub length: Duration,
    /// However long they take, so that small work is done at once on a busy machine too.
    pub least_units: usize,
}

impl Budget {
    pub const AGENT: Self = Self { length: Duration::from_millis(1), least_units: 16 };
    pub const UNBOUNDED: Self = Self { length: Duration::ZERO, least_units: usize::MAX };

    pub fn step(self) -> Step {
        Step { ends: Instant::now() + self.length, owed_units: self.least_units }
    }
}

pub struct Step {
    ends: Instant,
    owed_units: usize,
}

impl Step {
    /// Whether there is room for one more unit of work.
    pub fn take(&mut self) -> bool {
        let is_owed = self.owed_units > 0;
        self.owed_units -= usize::from(is_owed);
        is_owed || Instant::now() < self.ends
    }
}
