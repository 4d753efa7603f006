//! A policy's or a route's status as the API server has it, cut to what this node's writes depend on.

use jiff::Timestamp;
use serde::de::IgnoredAny;

use crate::api::{
    Acknowledgment, Condition, Kind, Object, PolicyStatus, ServiceRouteStatus, parse,
};
use crate::model::{Judgement, Name};

pub const ACCEPTED: &str = "Accepted";

pub struct StoredStatus {
    pub kind: Kind,
    pub uid: Name,
    pub generation: i64,
    pub resource_version: Name,
    pub observed_generation: Option<i64>,
    /// Each entry comes with its position, which a JSON Patch needs.
    pub accepted: Option<(usize, Condition)>,
    pub own: Option<(usize, Acknowledgment)>,
    /// The other node's acknowledgment that ends first.
    pub oldest_other: Option<(usize, Name, Timestamp)>,
    /// A route's Service, and how many of its producers are ready.
    pub service: Option<(String, Option<usize>)>,
    pub has_status: bool,
    pub has_conditions: bool,
    pub has_nodes: bool,
}

impl StoredStatus {
    /// Whether the reconcile was of this very version of the spec.
    pub fn is_of(&self, judgement: &Judgement<'_>) -> bool {
        (&*self.uid, self.generation) == (judgement.uid, judgement.generation)
    }

    pub fn decode(kind: Kind, json: &str, node: &str) -> Result<Self, String> {
        let of_route = (kind == Kind::ROUTE)
            .then(|| parse::<Object<Option<IgnoredAny>, ServiceRouteStatus>>(json));
        let of_route = of_route.transpose()?.and_then(|route| route.status).unwrap_or_default();
        let Object { metadata, status, .. } =
            parse::<Object<Option<IgnoredAny>, PolicyStatus>>(json)?;
        let has_status = status.is_some();
        let PolicyStatus { observed_generation, conditions, nodes } = status.unwrap_or_default();
        let others =
            nodes.iter().flatten().enumerate().filter(|(_, entry)| entry.node_name != node);
        let oldest = others.min_by_key(|(_, entry)| entry.valid_until.0);
        Ok(Self {
            kind,
            uid: metadata.uid,
            generation: metadata.generation,
            resource_version: metadata.resource_version,
            observed_generation,
            has_status,
            service: of_route
                .service
                .map(|name| (name, of_route.ready_producers.map(|count| count as usize))),
            has_conditions: conditions.is_some(),
            has_nodes: nodes.is_some(),
            oldest_other: oldest.map(|(position, entry)| {
                (position, entry.node_name.as_str().into(), entry.valid_until.0)
            }),
            accepted: conditions
                .into_iter()
                .flatten()
                .enumerate()
                .find(|(_, condition)| condition.type_ == ACCEPTED),
            own: nodes.into_iter().flatten().enumerate().find(|(_, entry)| entry.node_name == node),
        })
    }
}
