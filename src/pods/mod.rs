//! The source of routes for ordinary pods: ClusterServiceRoutes, and the Kubernetes kinds that they
//! are planned from. Pure: no I/O and no clock.

mod cell;
mod claims;
mod document;
mod objects;
mod producers;
mod route;
mod slice;
mod trace;
mod verdict;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ApiResource;

pub use cell::{Cell, Effect};
pub use claims::{Claim, Consumer, Refusal};
pub use document::{
    PodRoute, PodUnservedReason, ProducerState, ServiceProducer, ServiceRoutePlan, UnservedPod,
    Writer,
};
pub use objects::{Node, Pod, Service, Update};
pub use producers::Backends;
pub use route::ServiceRoute;
pub use verdict::{RouteReason, Verdict};

use crate::api::ClusterServiceRoute;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    strum::Display,
    strum::EnumIter,
    strum::EnumString,
    strum::IntoStaticStr,
)]
pub enum Kind {
    #[strum(serialize = "ClusterServiceRoute")]
    Route,
    Namespace,
    Service,
    #[strum(serialize = "EndpointSlice")]
    Slice,
    Node,
    Pod,
}

impl Kind {
    pub fn resource(self) -> ApiResource {
        match self {
            Self::Route => ApiResource::erase::<ClusterServiceRoute>(&()),
            Self::Namespace => ApiResource::erase::<core::Namespace>(&()),
            Self::Service => ApiResource::erase::<core::Service>(&()),
            Self::Slice => ApiResource::erase::<EndpointSlice>(&()),
            Self::Node => ApiResource::erase::<core::Node>(&()),
            Self::Pod => ApiResource::erase::<core::Pod>(&()),
        }
    }

    pub fn is_namespaced(self) -> bool {
        matches!(self, Self::Service | Self::Slice | Self::Pod)
    }
}
