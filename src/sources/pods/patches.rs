//! Turns a slice's update into changes to single members, so that one endpoint costs no more in a large
//! Service than in a small one. The producers that it touches are planned before it and after.

use std::collections::HashMap;

use super::PodSource;
use super::events::Cause;
use super::plan::Excerpt;
use super::store::Update;
use crate::engine::Context;
use crate::model::{Key, SetId, WorkloadId};

/// How some producers stand in one Service.
pub struct Standing {
    producers: Vec<WorkloadId>,
    ready: usize,
    in_sets: HashMap<SetId, Excerpt>,
}

impl PodSource {
    /// By Service, of the producers that the update is about to change.
    pub(super) fn standings_before(&self, update: &Update) -> HashMap<Key, Standing> {
        let Update::Slice(key, new) = update else { return HashMap::new() };
        let (services, producers) = self.store.touched_by(key, new.as_ref());
        let standing = |service: Key| {
            let standing = self.standing(&service, producers.clone());
            (service, standing)
        };
        services.into_iter().map(standing).collect()
    }

    fn standing(&self, service: &Key, producers: Vec<WorkloadId>) -> Standing {
        let excerpt = |id: &SetId| {
            Some((*id, self.store.excerpt(self.sets.get(id)?, self.node_id, &producers)?))
        };
        Standing {
            ready: self.store.ready_among(service, &producers),
            in_sets: self.sets_by_service.get(service).filter_map(excerpt).collect(),
            producers,
        }
    }

    pub(super) fn follow_slice(&mut self, service: &Key, before: Standing, cx: &mut Context) {
        let after = self.standing(service, before.producers);
        if let Some(count) = self.ready_counts.get_mut(service) {
            *count = (*count + after.ready).saturating_sub(before.ready);
        }
        for set in self.sets_by_service.get(service) {
            match before.in_sets.get(set).zip(after.in_sets.get(set)) {
                Some((old, new)) if old.audience == new.audience => {
                    cx.requeue_members(*set, &old.members, &new.members)
                }
                _ => cx.requeue_set(*set),
            }
            cx.count_requeue(Cause::Slice);
        }
        self.requeue_entrances(service, Cause::Slice, cx);
        self.rejudge_routes_to(service, Cause::Slice, cx);
    }
}
