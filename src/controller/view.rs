//! What the controller can tell the rest of the agent.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Controller;
use super::policies::HeldRoute;
use crate::Key;
use crate::cell::Cell;
use crate::dataplane::{Device, NotInstalled};
use crate::route::{RouteId, Target, WorkloadId};

/// A policy or route that the plan gives routes here, which carry nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trouble {
    pub route: String,
    pub count: usize,
    /// Of one of them.
    pub why: String,
}

impl Controller {
    pub fn node(&self) -> &str {
        &self.inputs.node
    }

    pub fn cell(&self) -> &Cell {
        self.inputs.tracker.cell()
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        let tracker = &self.inputs.tracker;
        let of_routes =
            self.inputs.pods.deadlines_after(tracker.now()).next().map(|(time, _)| *time);
        tracker.next_deadline().into_iter().chain(of_routes).min().filter(|_| self.has_started)
    }

    pub fn device(&self, workload: WorkloadId) -> Option<Device> {
        self.ledger.dataplane.device(workload)
    }

    pub(super) fn state(&self, id: &RouteId) -> Result<(), NotInstalled> {
        self.ledger.state(id, &self.inputs)?;
        let is_hooking = id.inbound.is_none() && self.ledger.dataplane.is_hooking(id.consumer);
        if is_hooking { Err(NotInstalled::Pending) } else { Ok(()) }
    }

    /// Routes come before policies.
    pub fn troubles(&self) -> Vec<Trouble> {
        let of_pods = self
            .pods
            .held
            .values()
            .flat_map(|held| held.granted.iter().map(|(id, route, _)| (route, id)));
        let slots = self.policies.consumers.values().flat_map(|consumer| &consumer.slots);
        let of_policies = slots.filter_map(|(policy, slot)| Some((policy, &slot.route()?.id)));
        let mut troubles = BTreeMap::new();
        for (key, why) in
            of_pods.chain(of_policies).filter_map(|(key, id)| Some((key, self.state(id).err()?)))
        {
            let trouble = troubles.entry(key).or_insert_with(|| Trouble {
                route: key.to_string(),
                count: 0,
                why: why.to_string(),
            });
            trouble.count += 1;
        }
        for (key, count) in self.unreachable_producers() {
            let why =
                "a ready entry of its Service names no pod of this node that has a veth".into();
            troubles.entry(key).or_insert(Trouble { route: key.to_string(), count, why });
        }
        troubles.into_values().collect()
    }

    /// By route. Only a producer's own node can tell.
    fn unreachable_producers(&self) -> impl Iterator<Item = (&Key, usize)> {
        let bound = self.pods.held.iter().filter(|(_, held)| held.unbound.is_none());
        let bound: HashSet<_> =
            bound.flat_map(|(&id, held)| [id].into_iter().chain(held.pod.binding.alias)).collect();
        let namespaces: HashSet<_> =
            self.pods.held.values().map(|held| held.pod.key.namespace()).collect();
        self.inputs.pods.routes().filter_map(move |route| {
            let services = match route.is_per_namespace() {
                true => namespaces.iter().map(|name| route.service_for(name)).collect(),
                false => vec![route.service.clone()],
            };
            let ready =
                services.iter().flat_map(|it| self.inputs.pods.ready_on(it, self.inputs.node_id));
            let count = ready.filter(|id| !bound.contains(id)).unique().count();
            (count > 0).then_some((&route.key, count))
        })
    }

    /// Stands for the version of every route that has been applied.
    pub fn routes_stamp(&self) -> u64 {
        self.pods.judged.values().fold(0, |stamp, route| stamp ^ route.stamp)
    }

    /// The policies that this node holds anything for.
    pub fn held_policies(&self) -> impl Iterator<Item = &Key> {
        self.policies.held().unique()
    }

    /// The policies and routes that were deleted last, and of which nothing is left here.
    pub fn revoked(&self) -> impl Iterator<Item = &Key> {
        self.revoked.iter().filter(|policy| !self.policies.has_failures(policy))
    }

    /// A workload of this node's, or a consumer of one, and whether it is a pod.
    pub fn workload_name(&self, id: WorkloadId) -> Option<(&Key, bool)> {
        let pod = self.pods.held.get(&id).map(|held| (&held.pod.key, true));
        pod.or_else(|| Some((self.policies.names.get(&id)?, false)))
    }

    /// The policy or route that a packet to this target falls under, and what it calls the producer.
    pub fn attribute(
        &self,
        consumer: WorkloadId,
        target: Target,
        producer: Option<WorkloadId>,
    ) -> Option<(Key, Option<Key>)> {
        if let Some(held) = self.pods.held.get(&consumer) {
            let claims =
                self.inputs.pods.claims(&held.pod.as_consumer(), self.inputs.tracker.now());
            let on_address = claims.iter().filter(|claim| claim.target.address == target.address);
            let claim = on_address.min_by_key(|claim| claim.target != target)?;
            let producer =
                producer.and_then(|id| self.inputs.pods.producer_name(&claim.service, id));
            return Some((claim.route.key.clone(), producer));
        }
        let cell = self.cell();
        let slots = &self.policies.consumers.get(self.policies.names.get(&consumer)?)?.slots;
        let candidates = slots.iter().filter_map(|(key, slot)| {
            let policy = cell.policies().get(key)?;
            let endpoint = cell.endpoint(&policy.endpoint);
            let is_dialled =
                [policy.frontend, endpoint.map(|it| it.address)].contains(&Some(target.address));
            let is_exact = endpoint
                .is_some_and(|it| (it.protocol, it.port.get()) == (target.protocol, target.port));
            is_dialled.then_some((!is_exact, key, slot))
        });
        let (_, policy, slot) = candidates.min_by_key(|(is_inexact, ..)| *is_inexact)?;
        let mut producers = slot.route().into_iter().flat_map(HeldRoute::producers);
        let named =
            producers.find(|it| producer == Some(WorkloadId::of(it.key.namespace(), &it.uid)));
        Some((policy.clone(), named.map(|it| it.key.clone())))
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
        if consumer.node != self.inputs.node {
            return Err(format!(
                "VPCAttachment {key} is on node {:?}, not this one",
                consumer.node
            ));
        }
        let mut count = 0;
        for (policy, slot) in self.plan_consumer(key).iter().flat_map(|(planned, _)| &planned.slots)
        {
            let Some(HeldRoute { id, .. }) = slot.route() else { continue };
            let is_current = self.policies.slot(policy, key) == Some(slot)
                && !self.queue.is_pending(policy, key);
            let state = if is_current { self.state(id) } else { Err(NotInstalled::Pending) };
            state.map_err(|why| format!("its route from {policy} is not installed: {why}"))?;
            count += 1;
        }
        Ok(count)
    }
}
