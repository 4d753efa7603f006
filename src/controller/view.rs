//! What the controller can tell the rest of the agent.

use itertools::Itertools;
use jiff::Timestamp;

use super::{Controller, Reconciled};
use crate::Key;
use crate::cell::Cell;
use crate::clock::{MAX_SKEW, Shift};
use crate::dataplane::{Device, NotInstalled, RouteId};
use crate::plan::{Installation, Plan, PlannedRoute, PolicyPlan, Route, Unserved};

impl Controller {
    pub fn node(&self) -> &str {
        &self.node
    }

    pub fn cell(&self) -> &Cell {
        self.tracker.cell()
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.tracker.next_deadline().filter(|_| self.has_started)
    }

    pub fn reconciled(&self, policy: &Key) -> Option<&Reconciled> {
        self.policies.get(policy)
    }

    pub fn is_installed(&self, policy: &Key, route: &Route) -> bool {
        self.kernel.state(policy, route).is_ok()
    }

    pub fn device(&self, interface: &str) -> Option<Device> {
        self.kernel.dataplane.device(interface)
    }

    /// If nodes' clocks could disagree on the policy's verdict right now, when they no longer can.
    pub fn disputable_until(&self, policy: &Key, now: Timestamp) -> Option<Timestamp> {
        let rivals = self.policies.get(policy).into_iter().flat_map(|held| &held.verdict.rivals);
        let involved = rivals.chain([policy]).filter_map(|key| self.cell().policies().get(key));
        let near = involved
            .flat_map(|policy| policy.boundaries())
            .filter(|time| time.minus(MAX_SKEW) <= now);
        let ends = near.map(|time| time.plus(MAX_SKEW)).chain(self.settles_at.get(policy).copied());
        ends.filter(|end| *end > now).max()
    }

    /// The plan document, cut to this node.
    pub fn document(&self) -> Plan {
        let policies = self.policies.iter().sorted_by_key(|(key, _)| *key).map(|(key, held)| {
            let routes = held.routes().map(|route| PlannedRoute {
                installation: Some(self.installation(key, route)),
                ..PlannedRoute::new(route)
            });
            let unserved = held.consumers.iter().filter_map(|(consumer, slot)| {
                Some(Unserved { consumer: consumer.clone(), reason: *slot.as_ref().err()? })
            });
            PolicyPlan::new(key, &held.verdict, routes.collect(), unserved.collect())
        });
        Plan { policies: policies.collect() }
    }

    fn installation(&self, policy: &Key, route: &Route) -> Installation {
        let why = self.kernel.state(policy, route).err().map(|why| why.to_string());
        let packets =
            why.is_none().then(|| self.kernel.dataplane.packets(&RouteId::of(&route.path)));
        Installation { installed: why.is_none(), why, packets: packets.flatten() }
    }

    /// How many routes a consumer has here, once it is ready and every one that the plan gives it is
    /// installed. Until then, what it is waiting for.
    pub fn check_routes(&self, key: &Key) -> Result<usize, String> {
        let attachment = self
            .cell()
            .attachments()
            .get(key)
            .ok_or_else(|| format!("VPCAttachment {key} does not exist"))?;
        let Some(consumer) = attachment.ready() else {
            return Err(format!(
                "VPCAttachment {key} is not ready: {}",
                attachment.not_ready.iter().join("")
            ));
        };
        if consumer.node != self.node {
            return Err(format!(
                "VPCAttachment {key} is on node {:?}, not this one",
                consumer.node
            ));
        }
        let mut count = 0;
        for policy in self.cell().policies_selecting(consumer) {
            let service = self.tracker.decide(policy).1;
            let Some(Ok(route)) =
                service.and_then(|service| service.route_on(&self.node, consumer))
            else {
                continue;
            };
            let held = self
                .policies
                .get(&policy.key)
                .and_then(|held| held.consumers.get(key)?.as_deref().ok());
            let is_current = held == Some(&route) && !self.queue.is_pending(&policy.key, key);
            let state = if is_current {
                self.kernel.state(&policy.key, &route)
            } else {
                Err(NotInstalled::Pending)
            };
            state
                .map_err(|why| format!("its route from {} is not installed: {why}", policy.key))?;
            count += 1;
        }
        Ok(count)
    }
}
