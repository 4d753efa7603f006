//! What this node keeps of the plan. A producer's node has a route for each consumer in the cell, so
//! what routes have in common is kept once.

use std::net::IpAddr;

use internment::ArcIntern;
use jiff::Timestamp;

use crate::dataplane::Via;
use crate::model::{Key, Name, RouteId};
use crate::sources::attachments::plan::{
    Path, Peer, Producer, Reach, Route, RouteKind, UnservedReason,
};

/// What one policy comes to for one consumer on this node.
#[derive(PartialEq)]
pub enum Slot {
    Route(Box<HeldRoute>),
    Unserved(UnservedReason),
    /// The policy is rejected, and only guards its frontend.
    Refused,
    /// New flows go elsewhere, and a producer here keeps those that it has.
    Former,
}

impl Slot {
    pub fn route(&self) -> Option<&HeldRoute> {
        if let Self::Route(route) = self { Some(route) } else { None }
    }
}

#[derive(PartialEq)]
pub struct HeldRoute {
    pub id: RouteId,
    consumer_uid: Name,
    reach: Reach,
    common: ArcIntern<Common>,
}

#[derive(PartialEq, Eq, Hash)]
struct Common {
    kind: RouteKind,
    valid_until: Option<Timestamp>,
    node: Name,
    consumer_interface: Option<Name>,
    service: IpAddr,
    producers: Box<[Producer]>,
}

impl HeldRoute {
    pub fn new(id: RouteId, Route { kind, valid_until, path }: Route) -> Self {
        let Path { node, consumer, target: _, service, producers, reach } = path;
        let (consumer_interface, producers) = (consumer.interface, producers.into());
        let common = Common { kind, valid_until, node, consumer_interface, service, producers };
        Self { id, consumer_uid: consumer.uid, reach, common: common.into() }
    }

    /// The route that this was made from.
    pub fn planned(&self, consumer: &Key) -> Route {
        let Common { kind, valid_until, node, consumer_interface, service, producers } =
            &*self.common;
        let (uid, interface) = (self.consumer_uid.clone(), consumer_interface.clone());
        let path = Path {
            node: node.clone(),
            consumer: Peer { key: consumer.clone(), uid, interface },
            target: self.id.target,
            service: *service,
            producers: producers.to_vec(),
            reach: self.reach,
        };
        Route { kind: *kind, valid_until: *valid_until, path }
    }

    pub fn kind(&self) -> RouteKind {
        self.common.kind
    }

    pub fn producers(&self) -> impl Iterator<Item = &Peer> {
        self.common.producers.iter().map(|producer| &producer.peer)
    }

    /// What it runs through beyond its consumer's interface.
    pub fn vias(&self) -> impl Iterator<Item = Via> {
        let interfaces = self.producers().filter_map(|peer| peer.interface.clone());
        interfaces.map(Via::Interface).chain((self.reach != Reach::Local).then_some(Via::Fabric))
    }
}
