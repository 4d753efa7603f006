//! Which producers a consumer gets.

use std::cmp::Reverse;

use jiff::Timestamp;

use super::Service;
use crate::api::ProbeState;
use crate::model::Key;
use crate::sources::attachments::store::{Endpoint, Ready, Store};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Healthy,
    Unhealthy,
    Unknown,
    /// Its node has stopped reporting, which may only mean that the agent is down.
    Expired,
}

impl Health {
    fn is_eligible(self) -> bool {
        matches!(self, Self::Healthy | Self::Unknown)
    }
}

pub fn health(store: &Store, endpoint: &Endpoint, producer: Ready<'_>, now: Timestamp) -> Health {
    match store.reports().entry(endpoint, &producer) {
        None => Health::Unknown,
        Some(entry) if entry.expiry().is_none_or(|expiry| expiry <= store.health_time(now)) => {
            Health::Expired
        }
        Some(entry) => match entry.state {
            ProbeState::Healthy => Health::Healthy,
            ProbeState::Unhealthy => Health::Unhealthy,
            ProbeState::Unknown => Health::Unknown,
        },
    }
}

pub enum Choice<'a> {
    /// Producers on the consumer's node, each with whether it drains.
    Local(Vec<(Ready<'a>, bool)>),
    Remote(Ready<'a>),
}

impl<'a> Choice<'a> {
    /// Each producer, with whether it drains.
    pub fn members(&self) -> Vec<(Ready<'a>, bool)> {
        match self {
            Self::Local(members) => members.clone(),
            Self::Remote(producer) => vec![(*producer, false)],
        }
    }
}

impl<'a> Service<'a> {
    pub fn choose(&self, consumer: Ready<'_>) -> Option<Choice<'a>> {
        if self.endpoint.is_spread() {
            self.choose_spread(consumer)
        } else {
            self.choose_single(consumer)
        }
    }

    fn choose_single(&self, consumer: Ready<'_>) -> Option<Choice<'a>> {
        let ready = |key| self.store.attachments().ready(key);
        match self.pool.on(&consumer.node).next() {
            Some(local) => Some(Choice::Local(vec![(ready(local)?, false)])),
            None if self.endpoint.crosses_nodes() => ready(self.pool.first()?).map(Choice::Remote),
            None => None,
        }
    }

    fn choose_spread(&self, consumer: Ready<'_>) -> Option<Choice<'a>> {
        let local = self.with_health(self.pool.on(&consumer.node));
        let any = |wanted: Health| local.iter().any(|&(_, health)| health == wanted);
        let failing = any(Health::Unhealthy) && !any(Health::Healthy) && !any(Health::Expired);
        if self.endpoint.crosses_nodes() {
            let draw = |group| self.draw(consumer, group);
            if local.is_empty() {
                let remote =
                    draw(Health::is_eligible).or_else(|| draw(|health| health == Health::Expired));
                return remote.or_else(|| draw(|_| true)).map(Choice::Remote);
            }
            if failing && let Some(remote) = draw(Health::is_eligible) {
                return Some(Choice::Remote(remote));
            }
        }
        (!local.is_empty()).then(|| Choice::Local(draining(&local).collect()))
    }

    /// Rendezvous hashing among the other nodes' producers in `group`, so that losing a producer
    /// moves only its own consumers.
    fn draw(&self, consumer: Ready<'_>, group: fn(Health) -> bool) -> Option<Ready<'a>> {
        let score = scorer(&consumer.uid);
        self.everywhere()
            .iter()
            .filter(|(producer, health)| producer.node != consumer.node && group(*health))
            .map(|&(producer, _)| producer)
            .max_by_key(|producer| (score(&producer.uid), Reverse(&producer.get().key)))
    }

    /// The other node that serves the consumer can only be this one if this holds. It is far cheaper
    /// than a draw, since it stops at the first producer that beats all of the node's.
    pub fn may_draw_from(&self, node: &str, consumer: Ready<'_>) -> bool {
        let (score, all) = (scorer(&consumer.uid), self.store.attachments());
        let best = self.pool.on(node).filter_map(|key| Some(score(&all.get(key)?.uid))).max();
        let wins = |(other, health): &(Ready<'_>, Health)| {
            health.is_eligible() && other.node != consumer.node && Some(score(&other.uid)) > best
        };
        !self.everywhere().iter().any(wins)
    }

    fn everywhere(&self) -> &[(Ready<'a>, Health)] {
        self.everywhere.get_or_init(|| self.with_health(self.pool.everywhere()))
    }

    fn with_health(&self, keys: impl Iterator<Item = &'a Key>) -> Vec<(Ready<'a>, Health)> {
        let producers = keys.filter_map(|key| self.store.attachments().ready(key));
        producers
            .map(|producer| (producer, health(self.store, self.endpoint, producer, self.now)))
            .collect()
    }
}

/// Each of one node's producers, with whether it leaves new flows to the others.
pub fn draining<'a>(local: &[(Ready<'a>, Health)]) -> impl Iterator<Item = (Ready<'a>, bool)> {
    let drains = |health| match health {
        Health::Unhealthy => local.iter().any(|&(_, other)| other != Health::Unhealthy),
        Health::Unknown => local.iter().any(|&(_, other)| other == Health::Healthy),
        Health::Healthy | Health::Expired => false,
    };
    local.iter().map(move |&(producer, health)| (producer, drains(health)))
}

/// FNV-1a, then the SplitMix64 finalizer. Every node and every release must agree on this.
fn scorer(consumer_uid: &str) -> impl Fn(&str) -> u64 + use<> {
    let absorb = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let prefix = consumer_uid.bytes().chain([0]).fold(0xcbf2_9ce4_8422_2325, absorb);
    move |producer_uid| {
        #[cfg(test)]
        crate::testing::count_operation();
        let hash = producer_uid.bytes().fold(prefix, absorb);
        let hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        hash ^ (hash >> 31)
    }
}

#[cfg(test)]
#[test]
fn the_score_never_changes() {
    assert_eq!(scorer("blue/web-1")("dns/resolver-a"), 0x5b04_f74d_705e_cbc9);
}
