//! The planner: claims, producers and verdicts, as pure functions of a store and a time. The agent
//! and every command share it.

mod claims;
mod document;
mod entrances;
mod explain;
mod ports;
mod producers;
mod verdict;

pub use claims::{Claim, Refusal, deciding};
pub use document::{
    ConfinedPod, PodRoute, PodUnservedReason, ServiceRoutePlan, Writer, describe_destination,
};
pub use producers::{Backends, Excerpt};
pub use verdict::{RouteReason, Verdict};
