//! What every source says of its routes, to people and to the API server.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::Key;

/// What the last reconcile made of an object that grants routes.
pub struct Judgement<'a> {
    pub uid: &'a str,
    pub generation: i64,
    pub is_accepted: bool,
    pub reason: &'static str,
    pub message: &'a str,
    /// The Service that it leads to, and how many of its producers are ready.
    pub service: Option<(&'a str, Option<usize>)>,
}

/// An object that the plan gives routes on this node, which carry nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trouble {
    pub route: String,
    pub count: usize,
    /// Of one of them.
    pub why: String,
}

impl Trouble {
    pub fn new(grantor: &Key, count: usize, why: impl Display) -> Self {
        Self { route: grantor.to_string(), count, why: why.to_string() }
    }
}

/// Why a workload lacks a route: the first check that failed, with the values.
pub struct Miss {
    pub check: &'static str,
    pub why: String,
}

/// How a route stands in a node's kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Installation {
    /// Whether it carries traffic.
    pub installed: bool,
    /// Why not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
    /// What it has carried, if it is installed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packets: Option<Packets>,
}

/// A route's packet counts. A batch that the kernel segments later counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Packets {
    /// Sent on toward a producer.
    pub requests: u64,
    /// Sent on toward the consumer.
    pub replies: u64,
    /// Dropped in either direction.
    pub drops: u64,
}
