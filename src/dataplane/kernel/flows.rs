//! Frees the memory of idle flows. The programs do not depend on it: they reuse idle entries.

use std::path::Path;

use super::encode::TCP;
use super::layout::{
    CONNECTION_IDLE_NS, Choice, ChoiceKey, FLOW_ANSWERED, FLOW_CLOSED, FLOW_IDLE_NS, Flow, FlowKey,
    MAX_FLOWS, Route, RouteKey, SlotKey,
};
use super::maps::Table;

/// Has its own handles on the maps, so that it can work away from the agent's thread.
pub struct FlowSweeper {
    routes: Table<RouteKey, Route>,
    flows: Table<FlowKey, Flow>,
    choices: Table<ChoiceKey, Choice>,
    slots: Table<SlotKey, FlowKey>,
}

impl FlowSweeper {
    pub const CAPACITY: usize = MAX_FLOWS as usize;

    pub(super) fn open(directory: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            routes: Table::from_pin(directory, "routes")?,
            flows: Table::from_pin(directory, "flows")?,
            choices: Table::from_pin(directory, "choices")?,
            slots: Table::from_pin(directory, "slots")?,
        })
    }

    /// Returns how many flows remain.
    pub fn sweep(&mut self) -> usize {
        let now = super::boot_time();
        let mut remaining = 0;
        for key in self.flows.keys() {
            match self.flows.get(&key) {
                Some(flow) if self.is_idle(&flow, now) => self.forget(&key, &flow),
                Some(_) => remaining += 1,
                None => {}
            }
        }
        for slot in self.slots.keys() {
            let flow = self.slots.get(&slot).and_then(|key| self.flows.get(&key));
            if flow.is_none_or(|flow| flow.account != slot.account) {
                let _ = self.slots.delete(&slot);
            }
        }
        remaining
    }

    /// As the programs judge it, except that a connection without a route is not worth a day's wait.
    fn is_idle(&self, flow: &Flow, now: u64) -> bool {
        let silence = now.saturating_sub(flow.last_seen);
        let is_open = flow.route_key.protocol == TCP
            && flow.state & FLOW_ANSWERED != 0
            && flow.state & FLOW_CLOSED != FLOW_CLOSED;
        let has_route =
            || self.routes.get(&flow.route_key).is_some_and(|route| route.id == flow.route);
        silence >= FLOW_IDLE_NS && !(is_open && silence < CONNECTION_IDLE_NS && has_route())
    }

    /// A failure leaves the entry for the next sweep.
    fn forget(&mut self, key: &FlowKey, flow: &Flow) {
        let hop = if key.protocol == TCP { 0 } else { key.hop };
        let choice = ChoiceKey {
            route: flow.route,
            hop,
            client: key.client,
            client_port: flow.client_port,
            padding: [0; 6],
        };
        if self
            .choices
            .get(&choice)
            .is_some_and(|it| (it.hop, it.client_port) == (key.hop, key.client_port))
        {
            let _ = self.choices.delete(&choice);
        }
        let _ = self.flows.delete(key);
    }
}
