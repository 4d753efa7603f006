//! Routes: what one node must do for one consumer of one policy.

use std::borrow::Borrow;
use std::net::{IpAddr, Ipv6Addr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Choice, Service, sid};
use crate::model::{Key, Name, Target, Transport};
use crate::sources::attachments::store::Ready;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Route {
    pub kind: RouteKind,
    pub valid_until: Option<Timestamp>,
    pub path: Path,
}

/// Where packets go. Policies that overlap without conflict have equal paths.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Path {
    /// The node that holds the route.
    pub node: Name,
    pub consumer: Peer,
    pub target: Target,
    pub service: IpAddr,
    pub producers: Vec<Producer>,
    pub reach: Reach,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Peer {
    pub key: Key,
    pub uid: Name,
    /// The host-side interface, if the peer is on the node that holds the route.
    pub interface: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Producer {
    pub peer: Peer,
    pub draining: bool,
    pub next_hop: IpAddr,
    /// The service address is also its own, so not all traffic from that address is ours.
    pub owns_service: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Reach {
    Local,
    /// The consumer is here and the producer is not. Without SIDs, the way is the tunnel.
    Outbound(Option<Sids>),
    /// The producer is here and the consumer is not.
    Inbound(Option<Sids>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Sids {
    pub own: Ipv6Addr,
    pub peer: Ipv6Addr,
}

/// What a route does on the node that holds it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumIter,
    strum::IntoStaticStr,
)]
#[non_exhaustive]
pub enum RouteKind {
    /// Leads to a Single endpoint's producer on the consumer's node.
    Local,
    /// Leads to a Spread endpoint's producers on the consumer's node.
    LocalSet,
    /// The consumer's half of a path to another node.
    RemoteConsumer,
    /// The producer's half of a path from another node.
    RemoteProducer,
}

/// Why a consumer of an accepted policy has no route.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumIter,
    strum::IntoStaticStr,
)]
#[non_exhaustive]
pub enum UnservedReason {
    /// The endpoint has no producer that this consumer may use.
    NoProducer,
    /// The producer is on another node, and one of the two ends has no SID.
    #[serde(rename = "SIDUnavailable")]
    #[strum(serialize = "SIDUnavailable")]
    SidUnavailable,
}

impl Path {
    pub fn sids(&self) -> Option<Sids> {
        match self.reach {
            Reach::Local => None,
            Reach::Outbound(sids) | Reach::Inbound(sids) => sids,
        }
    }
}

impl Service<'_> {
    /// One route, or the two halves of a remote path with the consumer's first.
    pub fn routes(&self, consumer: Ready<'_>) -> Result<Vec<Route>, UnservedReason> {
        let choice = self.choose(consumer).ok_or(UnservedReason::NoProducer)?;
        let route = |kind, node, reach| self.route(kind, node, reach, consumer, &choice);
        Ok(match &choice {
            Choice::Local(_) if self.endpoint.is_spread() => {
                vec![route(RouteKind::LocalSet, &consumer.node, Reach::Local)]
            }
            Choice::Local(_) => vec![route(RouteKind::Local, &consumer.node, Reach::Local)],
            Choice::Remote(producer) => {
                let sids = match self.store.transport() {
                    Transport::Vxlan => None,
                    Transport::Srv6 => {
                        let both =
                            sid(self.store, &consumer).ok().zip(sid(self.store, producer).ok());
                        Some(both.ok_or(UnservedReason::SidUnavailable)?)
                    }
                };
                let outbound = Reach::Outbound(sids.map(|(own, peer)| Sids { own, peer }));
                let inbound = Reach::Inbound(sids.map(|(peer, own)| Sids { own, peer }));
                vec![
                    route(RouteKind::RemoteConsumer, &consumer.node, outbound),
                    route(RouteKind::RemoteProducer, &producer.node, inbound),
                ]
            }
        })
    }

    /// Whether another node's consumer gets a producer of this one.
    pub fn is_served_from(&self, node: &str, consumer: Ready<'_>) -> bool {
        self.endpoint.crosses_nodes()
            && self.pool.on(node).next().is_some()
            && (!self.endpoint.is_spread() || self.may_draw_from(node, consumer))
            && matches!(self.choose(consumer), Some(Choice::Remote(producer)) if producer.node == node)
    }

    /// The part of `routes` that concerns one node: its route, or that its own consumer is unserved.
    pub fn route_on(
        &self,
        node: &str,
        consumer: Ready<'_>,
    ) -> Option<Result<Route, UnservedReason>> {
        let is_local = consumer.node == node;
        if !is_local && !self.is_served_from(node, consumer) {
            return None;
        }
        match self.routes(consumer) {
            Ok(routes) => routes.into_iter().find(|route| route.path.node == node).map(Ok),
            Err(reason) => is_local.then_some(Err(reason)),
        }
    }

    fn route(
        &self,
        kind: RouteKind,
        node: &Name,
        reach: Reach,
        consumer: Ready<'_>,
        choice: &Choice<'_>,
    ) -> Route {
        let service = self.endpoint.address;
        let peer = |attachment: Ready<'_>| Peer {
            key: attachment.key.clone(),
            uid: attachment.uid.clone(),
            interface: (attachment.node == *node).then(|| attachment.interface.clone()),
        };
        let producers = choice.members().into_iter().map(|(producer, draining)| {
            let next_hop = producer.address_like(service).unwrap_or(service);
            Producer {
                peer: peer(producer),
                draining,
                next_hop,
                owns_service: producer.owns(service),
            }
        });
        let path = Path {
            node: node.clone(),
            consumer: peer(consumer),
            target: self.target(),
            service,
            producers: producers.collect(),
            reach,
        };
        Route { kind, valid_until: self.policy.valid_until, path }
    }
}

/// The `inputDigest` of one node's routes for one policy, which must come ordered by consumer.
pub fn digest(routes: impl IntoIterator<Item = impl Borrow<Route>>) -> String {
    let mut hash = Sha256::new();
    for route in routes {
        serde_json::to_writer(&mut hash, route.borrow())
            .expect("a route has no map keys and a hash never fails");
    }
    hex::encode(hash.finalize())
}
