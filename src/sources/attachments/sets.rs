//! The sets of producers that attachments' routes lead to.

use std::net::SocketAddr;

use super::plan::{draining, health, sid};
use super::store::{Attachment, Endpoint, Selection};
use super::{AttachmentSource, ID};
use crate::engine::{ProducerSets, SourceId};
use crate::model::{Key, Member, NodeId, SetId};

/// Names a set of producers.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Set {
    /// The attachments that may keep their flows.
    Pool { selection: Selection, crosses_nodes: bool },
    /// The one here that a Single endpoint's new flows go to.
    First(Selection),
    /// Those here that this Spread endpoint's new flows go to.
    Spread(Key),
}

impl Set {
    /// Where the endpoint's consumers send new flows if it has producers here.
    pub fn local_to(endpoint: &Endpoint, selection: &Selection) -> Self {
        match endpoint.is_spread() {
            true => Self::Spread(endpoint.key.clone()),
            false => Self::First(selection.clone()),
        }
    }
}

impl ProducerSets for AttachmentSource {
    type Set = Set;

    fn id(&self) -> SourceId {
        ID
    }

    fn hold_set(&mut self, id: SetId, set: &Set) {
        self.sets.insert(id, set.clone());
    }

    fn release_set(&mut self, id: SetId) {
        self.sets.remove(&id);
    }

    fn members(&self, id: SetId) -> Vec<Member> {
        let members = self.sets.get(&id).and_then(|set| match set {
            Set::Pool { selection, crosses_nodes } => self.pool(selection, *crosses_nodes),
            Set::First(selection) => self.local(selection, None),
            Set::Spread(key) => {
                let endpoint = self.store().endpoint(key)?;
                self.local(endpoint.selection.as_ref().ok()?, Some(endpoint))
            }
        });
        members.unwrap_or_default()
    }
}

impl AttachmentSource {
    fn pool(&self, selection: &Selection, crosses_nodes: bool) -> Option<Vec<Member>> {
        let store = self.store();
        let (pool, all) = (store.pool_of(selection)?, store.attachments());
        Some(match crosses_nodes {
            true => pool
                .belonging()
                .filter_map(|key| all.get(key))
                .map(|producer| self.member(producer, None))
                .collect(),
            false => pool
                .belonging_on(&self.node, all)
                .map(|producer| self.member(producer, None))
                .collect(),
        })
    }

    fn local(&self, selection: &Selection, spread: Option<&Endpoint>) -> Option<Vec<Member>> {
        let store = self.store();
        let (pool, all) = (store.pool_of(selection)?, store.attachments());
        let ready = pool.on(&self.node).filter_map(|key| all.ready(key));
        let mut members: Vec<_> = match spread {
            None => ready.take(1).map(|producer| self.member(&producer, Some(0))).collect(),
            Some(endpoint) => {
                let probed = self.probed.get(&endpoint.key).map_or(&[][..], Vec::as_slice);
                let healths = ready.map(|producer| {
                    match probed.iter().find(|probe| probe.0 == producer.key) {
                        Some(&(_, found)) => (producer, found),
                        None => (producer, health(store, endpoint, producer, self.tracker.now())),
                    }
                });
                let healths: Vec<_> = healths.collect();
                draining(&healths)
                    .map(|(producer, drains)| self.member(&producer, Some(drains.into())))
                    .collect()
            }
        };
        // The routes turn elsewhere one by one. Until then, a producer on its way out is better than none.
        if members.is_empty() {
            members.extend(
                pool.belonging_on(&self.node, all).map(|producer| self.member(producer, Some(2))),
            );
        }
        members.sort_by_key(|member| member.rank);
        Some(members)
    }

    fn member(&self, producer: &Attachment, rank: Option<u8>) -> Member {
        let node = (producer.node != self.node).then(|| NodeId::of(&producer.node));
        let sid = node.and_then(|_| sid(self.store(), producer).ok());
        let address = sid.map(|sid| SocketAddr::new(sid.into(), 0));
        Member { workload: producer.id(), node, address, rank, is_serving: false }
    }
}
