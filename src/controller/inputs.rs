//! Everything that this node's routes are worked out from, and the sets of producers in it.

use std::collections::HashMap;
use std::net::SocketAddr;

use crate::api::Name;
use crate::cell::{Attachment, Cell, Endpoint, Source};
use crate::plan::{Health, draining, health, sid};
use crate::requeue::{Mode, Tracker};
use crate::route::{Member, NodeId, SetId, digest};
use crate::source::Update;
use crate::{Key, pods};

/// What this node's own probes have found, by endpoint and then producer.
pub type Probed = HashMap<Key, Vec<(Key, Health)>>;

pub struct Inputs {
    pub node: Name,
    pub node_id: NodeId,
    pub tracker: Tracker,
    pub pods: pods::Cell,
    pub probed: Probed,
}

/// Names a set of producers.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Set {
    /// The attachments that may keep their flows.
    Pool {
        source: Source,
        crosses_nodes: bool,
    },
    /// The one here that a Single endpoint's new flows go to.
    First(Source),
    /// Those here that this Spread endpoint's new flows go to.
    Spread(Key),
    Service(pods::Backends),
}

impl Set {
    pub fn id(&self) -> SetId {
        SetId(digest(self))
    }

    /// Where the endpoint's consumers send new flows if it has producers here.
    pub fn local_to(endpoint: &Endpoint, source: &Source) -> Self {
        match endpoint.is_spread() {
            true => Self::Spread(endpoint.key.clone()),
            false => Self::First(source.clone()),
        }
    }
}

impl Inputs {
    pub fn new(node: &str, cell: Cell, mode: Mode) -> Self {
        Self {
            node: node.into(),
            node_id: NodeId::of(node),
            tracker: Tracker::new(cell, mode),
            pods: pods::Cell::default(),
            probed: Probed::new(),
        }
    }

    /// Before the first pass, nothing follows from an update.
    pub fn load(&mut self, update: Update) {
        match update {
            Update::Platform(update) => self.tracker.load(update),
            Update::Pods(update) => drop(self.pods.apply(update)),
        }
    }

    /// Best first.
    pub fn members(&self, set: &Set) -> Vec<Member> {
        let members =
            match set {
                Set::Pool { source, crosses_nodes } => self.pool(source, *crosses_nodes),
                Set::First(source) => self.local(source, None),
                Set::Spread(key) => self.tracker.cell().endpoint(key).and_then(|endpoint| {
                    self.local(endpoint.source.as_ref().ok()?, Some(endpoint))
                }),
                Set::Service(backends) => Some(self.pods.members(backends, self.node_id)),
            };
        members.unwrap_or_default()
    }

    fn pool(&self, source: &Source, crosses_nodes: bool) -> Option<Vec<Member>> {
        let cell = self.tracker.cell();
        let (pool, all) = (cell.pool_of(source)?, cell.attachments());
        Some(match crosses_nodes {
            true => pool
                .belonging()
                .filter_map(|key| all.get(key))
                .map(|it| self.member(it, None))
                .collect(),
            false => pool.belonging_on(&self.node, all).map(|it| self.member(it, None)).collect(),
        })
    }

    fn local(&self, source: &Source, spread: Option<&Endpoint>) -> Option<Vec<Member>> {
        let cell = self.tracker.cell();
        let (pool, all) = (cell.pool_of(source)?, cell.attachments());
        let ready = pool.on(&self.node).filter_map(|key| all.ready(key));
        let mut members: Vec<_> = match spread {
            None => ready.take(1).map(|it| self.member(&it, Some(0))).collect(),
            Some(endpoint) => {
                let probed = self.probed.get(&endpoint.key).map_or(&[][..], Vec::as_slice);
                let healths =
                    ready.map(|producer| match probed.iter().find(|it| it.0 == producer.key) {
                        Some(&(_, found)) => (producer, found),
                        None => (producer, health(cell, endpoint, producer, self.tracker.now())),
                    });
                let healths: Vec<_> = healths.collect();
                draining(&healths)
                    .map(|(it, drains)| self.member(&it, Some(drains.into())))
                    .collect()
            }
        };
        // The routes turn elsewhere one by one. Until then, a producer on its way out is better than none.
        if members.is_empty() {
            members.extend(pool.belonging_on(&self.node, all).map(|it| self.member(it, Some(2))));
        }
        members.sort_by_key(|member| member.rank);
        Some(members)
    }

    fn member(&self, producer: &Attachment, rank: Option<u8>) -> Member {
        let node = (producer.node != self.node).then(|| NodeId::of(&producer.node));
        let sid = node.and_then(|_| sid(self.tracker.cell(), producer).ok());
        let address = sid.map(|sid| SocketAddr::new(sid.into(), 0));
        Member { workload: producer.id(), node, address, rank }
    }
}
