//! What every source of routes comes down to: workloads bound to devices, routes, and the sets of
//! producers that routes lead to. Nothing here knows of Kubernetes or of the kernel.

pub mod clock;
pub mod event;
pub mod gate;
mod ids;
pub mod index;
pub mod key;
mod node;
mod report;
mod route;
pub mod step;
mod target;

pub use ids::{Grant, NodeId, SetId, TenantId, WorkloadId, hash};
pub use key::Key;
pub use node::{Encryption, Node, NodeKey, TunnelEnd};
pub use report::{Installation, Judgement, Miss, Packets, Trouble};
pub use route::{
    Access, Binding, Caller, Enclosure, Host, Member, Pick, Place, Protocol, RANKS, RateLimit,
    Route, RouteId, Service, Transport,
};
pub use target::Target;

/// A short string that is cheap to clone: names, UIDs, label keys and values.
pub type Name = smol_str::SmolStr;
