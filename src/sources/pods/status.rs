//! What this node says of its pods' routes, in its Lease and at `/routes`.

use std::collections::HashSet;

use itertools::Itertools;

use super::PodSource;
use super::plan::{ConfinedPod, Writer};
use crate::engine::Context;
use crate::model::{Key, RouteId, Trouble};

impl PodSource {
    /// Stands for the version of every route that has been applied.
    pub fn routes_stamp(&self) -> u64 {
        self.judged.values().fold(0, |stamp, route| stamp ^ route.stamp)
    }

    /// How many routes a pod has, once the kernel holds exactly what the stamp stands for. Until then, what
    /// it is waiting for.
    pub fn check_pod(&self, key: &Key, stamp: u64, cx: &Context) -> Result<usize, String> {
        let mut versions = self.held.iter().filter(|(_, held)| held.pod.key == *key).peekable();
        versions.peek().ok_or("its node does not know its sandbox yet")?;
        let (&id, held) = versions.find(|(_, held)| held.stamp == stamp).ok_or(
            "its node has not applied its labels, its namespace's and the routes as they are now",
        )?;
        match held.unbound.as_ref().or(cx.ledger.obstacles(id).next()) {
            Some(why) => Err(why.to_string()),
            None if cx.ledger.dataplane.is_hooking(id) => Err("its veth is being hooked".into()),
            None => Ok(held.granted.len()),
        }
    }

    pub fn write_document(&self, cx: &Context) -> Writer<'_> {
        let mut writer = Writer::new(&self.store, cx.now);
        for (&consumer, held) in self.held.iter().sorted_by_key(|(_, held)| &held.pod.key) {
            let installation =
                |target| Some(cx.installation(&RouteId { consumer, target, inbound: None }));
            writer.add(&held.pod.key, &self.node, &held.pod.as_consumer(), installation);
        }
        writer
    }

    /// In order, each with why it is not confined yet, if it is not.
    pub fn pods_to_confine(
        &self,
        cx: &Context,
    ) -> impl Iterator<Item = (ConfinedPod, Option<String>)> {
        let pods = self
            .held
            .iter()
            .filter(|(_, held)| held.pod.is_confined())
            .sorted_by_key(|(_, held)| &held.pod.key);
        pods.map(|(&id, held)| {
            (
                ConfinedPod { pod: held.pod.key.clone(), node: self.node.to_string() },
                self.why_unconfined(id, cx),
            )
        })
    }

    pub fn confined_pods(&self, cx: &Context) -> Vec<ConfinedPod> {
        self.pods_to_confine(cx)
            .filter(|(_, why_not)| why_not.is_none())
            .map(|(pod, _)| pod)
            .collect()
    }

    pub(super) fn find_troubles(&self, cx: &Context) -> Vec<(&Key, Trouble)> {
        let hindered = cx.hindered();
        let granted = self
            .held
            .iter()
            .filter(|&(&id, _)| !hindered(id).is_empty())
            .flat_map(|(_, held)| &held.granted);
        let mut troubles = cx.troubles(granted.map(|(id, route, _)| (route, id)));
        for (route, count) in self.unreachable_producers() {
            let why = "a ready entry of its Service names no pod of this node that has a veth";
            troubles.entry(route).or_insert_with(|| Trouble::new(route, count, why));
        }
        troubles.into_iter().collect()
    }

    /// By route. Only a producer's own node can tell.
    fn unreachable_producers(&self) -> impl Iterator<Item = (&Key, usize)> {
        let bound = self.held.iter().filter(|(_, held)| held.unbound.is_none());
        let bound: HashSet<_> =
            bound.flat_map(|(&id, held)| [id].into_iter().chain(held.pod.binding.alias)).collect();
        let namespaces: HashSet<_> =
            self.held.values().map(|held| held.pod.key.namespace()).collect();
        self.store.routes().filter_map(move |route| {
            let services = match route.is_per_namespace() {
                true => namespaces.iter().map(|name| route.service_for(name)).collect(),
                false => vec![route.service.clone()],
            };
            let ready = services.iter().flat_map(|key| self.store.ready_on(key, self.node_id));
            let count = ready.filter(|id| !bound.contains(id)).unique().count();
            (count > 0).then_some((&route.key, count))
        })
    }
}
