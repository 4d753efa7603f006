//! Names the pods and routes of the kernel's events. A flow may close after its pod has gone.

use std::collections::VecDeque;

use jiff::Timestamp;

use super::plan::deciding;
use super::{HeldPod, PodSource};
use crate::model::{Key, Target, WorkloadId};

/// More than a kubelet can end in the time that their flows are kept.
const REMEMBERED: usize = 512;

/// The latest first.
#[derive(Default)]
pub struct Departed(VecDeque<(WorkloadId, HeldPod)>);

impl Departed {
    pub(super) fn push(&mut self, id: WorkloadId, mut held: HeldPod) {
        const MOST_ROUTES: usize = 32;
        held.granted.truncate(MOST_ROUTES);
        held.granted.shrink_to_fit();
        (held.pod.labels, held.routes, held.services, held.exceptions) = Default::default();
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front((id, held));
    }
}

impl PodSource {
    pub(super) fn recent_pod(&self, id: WorkloadId) -> Option<&HeldPod> {
        self.held
            .get(&id)
            .or_else(|| self.departed.0.iter().find(|(gone, _)| *gone == id).map(|(_, held)| held))
    }

    /// The route that a packet falls under, and the name of its producer if it has one.
    pub(super) fn name_route(
        &self,
        consumer: WorkloadId,
        dialled: Target,
        producer: Option<WorkloadId>,
        now: Timestamp,
    ) -> Option<(Key, Option<Key>)> {
        let held = self.recent_pod(consumer)?;
        // What was carried needs no new plan.
        let granted =
            held.granted.iter().filter(|(id, ..)| producer.is_some() && id.target.covers(&dialled));
        let route = match granted.max_by_key(|(id, ..)| id.target.addresses().prefix_len()) {
            Some((_, route, _)) => route,
            None => {
                &deciding(&self.store.claims(&held.pod.as_consumer(), now), &dialled)?.route.key
            }
        };
        let service =
            self.store.route(route).map(|route| route.service_for(held.pod.key.namespace()));
        Some((
            route.clone(),
            service.zip(producer).and_then(|(service, id)| self.store.producer_name(&service, id)),
        ))
    }
}
