//! Private routes from workloads in isolated VPCs to shared services.
//!
//! This is the library behind the `serviceroute` command. It offers the planner, through
//! [`Snapshot`], and address and pod [`lookup`]s. These are the resources that a plan is made from:
//!
//! ```text
//!                      ServiceRoutePolicy ---- consumerVPCRef ---> VPC
//!                        |            |
//!        attachmentSelector          serviceRef
//!                        v            v
//!     VPCAttachment (consumer)      ServiceEndpoint <--- ServiceEndpointProducerReport
//!             :                       | attachmentSelector or attachmentRef
//!             :                       v
//!             :                     VPCAttachment (producer)
//!             :                       :
//!             '...> BGPVRFInstance <..'       gives each end of a remote path its SID
//!                        '---> BGPRouter
//! ```
//!
//! ```
//! use serviceroute::{Reason, Snapshot};
//!
//! let mut snapshot = Snapshot::new();
//! snapshot.add_manifests("example", "
//! apiVersion: galactic.datumapis.com/v1alpha1
//! kind: ServiceRoutePolicy
//! metadata: {namespace: blue, name: dns}
//! spec: {serviceRef: {name: dns}, attachmentSelector: {}}
//! ".as_bytes())?;
//!
//! let plan = snapshot.plan(jiff::Timestamp::now());
//! assert_eq!(plan.policies[0].reason, Reason::EndpointNotFound);
//! # Ok::<(), serviceroute::ManifestError>(())
//! ```

mod agent;
mod api;
mod cell;
mod cli;
mod clock;
mod controller;
mod dataplane;
mod event;
mod health;
mod index;
mod key;
mod lease;
pub mod lookup;
mod manifest;
#[cfg(target_os = "linux")]
mod nri;
mod plan;
mod pods;
#[cfg(feature = "replay")]
mod replay;
mod requeue;
mod route;
mod selector;
mod server;
mod source;
mod status;
mod step;
mod watch;

#[cfg(test)]
mod testing;

pub use api::Protocol;
pub use cell::Transport;
#[doc(hidden)]
pub use cli::main;
pub use key::{Key, ParseKeyError};
pub use manifest::{ManifestError, Snapshot};
pub use plan::{
    Installation, Packets, Plan, PlannedProducer, PlannedRoute, PolicyPlan, Reason, RouteKind,
    Unserved, UnservedReason,
};
pub use pods::{
    PodRoute, PodUnservedReason, ProducerState, RouteReason, ServiceProducer, ServiceRoutePlan,
    UnservedPod,
};
#[cfg(feature = "replay")]
#[doc(hidden)]
pub use replay::Replay;
