//! Private routes from pods and isolated VPCs to shared services.
//!
//! This is the library behind the `serviceroute` command. It offers [`lookup`]s from an address or a
//! pod to its workload, and through [`Snapshot`] the planner that the command and the agents use:
//!
//! ```
//! use serviceroute::Snapshot;
//!
//! let mut snapshot = Snapshot::new();
//! snapshot.add_manifests("example", "
//! apiVersion: serviceroute.dev/v1alpha1
//! kind: ClusterServiceRoute
//! metadata: {name: dns}
//! spec:
//!   from: {namespaceSelector: {}}
//!   addresses: [169.254.53.53]
//!   to: {service: {namespace: dns, name: resolver}}
//! ".as_bytes())?;
//!
//! let plan = snapshot.plan(jiff::Timestamp::now());
//! assert_eq!(plan.cluster_service_routes[0].message, "Service dns/resolver does not exist");
//! # Ok::<(), serviceroute::ManifestError>(())
//! ```
//!
//! It plans the policies of VPC attachments in the same way:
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
mod cli;
mod dataplane;
mod engine;
mod k8s;
pub mod lookup;
mod metrics;
mod model;
mod offline;
mod server;
mod sources;

#[cfg(test)]
mod testing;

#[cfg(feature = "replay")]
#[doc(hidden)]
pub use agent::replay::Replay;
#[doc(hidden)]
pub use cli::main;
pub use model::key::{Key, ParseKeyError};
pub use offline::{ManifestError, Plan, Snapshot};
pub use sources::attachments::plan::Reason;
