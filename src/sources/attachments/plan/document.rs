//! The part of the plan document that is about attachments.

use std::net::{IpAddr, Ipv6Addr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Reason, Route, RouteKind, UnservedReason, Verdict};
use crate::model::{Installation, Key, Protocol};

/// What one policy comes to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PolicyPlan {
    /// The ServiceRoutePolicy.
    pub policy: Key,
    /// Only an accepted policy has routes or unserved consumers.
    pub accepted: bool,
    /// The reason of its `Accepted` condition.
    pub reason: Reason,
    /// The objects and values at fault, for people.
    pub message: String,
    /// The policies that it is in conflict with.
    pub conflicts_with: Vec<Key>,
    /// Sorted by consumer, with the consumer's half of a remote path first.
    pub routes: Vec<PlannedRoute>,
    /// The consumers that have no route.
    pub unserved: Vec<Unserved>,
}

/// What one node does for one consumer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PlannedRoute {
    /// The node that holds the route.
    pub node: String,
    /// What the route does there.
    pub kind: RouteKind,
    /// The consumer's VPCAttachment.
    pub consumer: Key,
    /// The address dialled, also for a policy without a frontend.
    pub frontend: IpAddr,
    /// The address that the producers see as the destination.
    pub service: IpAddr,
    /// The transport protocol.
    pub protocol: Protocol,
    /// The destination port.
    pub port: u16,
    /// One producer, or for `LocalSet` up to 16.
    pub producers: Vec<PlannedProducer>,
    /// The other end's SID, on a remote route.
    #[serde(rename = "peerSID", skip_serializing_if = "Option::is_none")]
    pub peer_sid: Option<Ipv6Addr>,
    /// When access ends, on a time-bounded route.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_until: Option<Timestamp>,
    /// How the route stands in the kernel. Only an agent can say.
    #[serde(flatten)]
    pub installation: Option<Installation>,
}

/// One of a route's producers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlannedProducer {
    /// The producer's VPCAttachment.
    pub attachment: Key,
    /// It keeps its TCP connections but gets no new flows.
    pub draining: bool,
}

/// A consumer of an accepted policy that has no route.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Unserved {
    /// The consumer's VPCAttachment.
    pub consumer: Key,
    /// What is missing.
    pub reason: UnservedReason,
}

impl PolicyPlan {
    pub(crate) fn new(
        policy: &Key,
        verdict: &Verdict,
        routes: Vec<PlannedRoute>,
        unserved: Vec<Unserved>,
    ) -> Self {
        Self {
            policy: policy.clone(),
            accepted: verdict.is_accepted(),
            reason: verdict.reason,
            message: verdict.message.clone(),
            conflicts_with: verdict.rivals.clone(),
            routes,
            unserved,
        }
    }
}

impl PlannedRoute {
    pub(crate) fn new(Route { kind, valid_until, path }: &Route) -> Self {
        let producers = path.producers.iter();
        Self {
            node: path.node.to_string(),
            kind: *kind,
            consumer: path.consumer.key.clone(),
            frontend: path.target.address,
            service: path.service,
            protocol: path.target.protocol,
            port: path.target.port,
            producers: producers
                .map(|producer| PlannedProducer {
                    attachment: producer.peer.key.clone(),
                    draining: producer.draining,
                })
                .collect(),
            peer_sid: path.sids().map(|sids| sids.peer),
            valid_until: *valid_until,
            installation: None,
        }
    }
}
