//! A policy's status as the API server has it, cut to what this node's writes depend on.

use jiff::Timestamp;
use serde::de::IgnoredAny;

use crate::api::{Acknowledgment, Condition, Name, Object, PolicyStatus, parse};
use crate::controller::Reconciled;

pub const ACCEPTED: &str = "Accepted";

pub struct StoredStatus {
    pub uid: Name,
    pub generation: i64,
    pub resource_version: Name,
    pub observed_generation: Option<i64>,
    /// Each entry comes with its position, which a JSON Patch needs.
    pub accepted: Option<(usize, Condition)>,
    pub own: Option<(usize, Acknowledgment)>,
    /// The other node's acknowledgment that ends first.
    pub oldest_other: Option<(usize, Name, Timestamp)>,
    pub has_status: bool,
    pub has_conditions: bool,
    pub has_nodes: bool,
}

impl StoredStatus {
    /// Whether the reconcile was of this very version of the spec.
    pub(super) fn is_of(&self, reconciled: &Reconciled) -> bool {
        (&self.uid, self.generation) == (&reconciled.uid, reconciled.generation)
    }

    pub fn decode(json: &str, node: &str) -> Result<Self, String> {
        let Object { metadata, status, .. } =
            parse::<Object<Option<IgnoredAny>, PolicyStatus>>(json)?;
        let has_status = status.is_some();
        let PolicyStatus { observed_generation, conditions, nodes } = status.unwrap_or_default();
        let others =
            nodes.iter().flatten().enumerate().filter(|(_, entry)| entry.node_name != node);
        let oldest = others.min_by_key(|(_, entry)| entry.valid_until.0);
        Ok(Self {
            uid: metadata.uid,
            generation: metadata.generation,
            resource_version: metadata.resource_version,
            observed_generation,
            has_status,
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
