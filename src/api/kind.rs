//! The kinds that routes are planned from.

use std::fmt;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ApiResource;
use strum::{Display, EnumIter, EnumString, IntoEnumIterator, IntoStaticStr};

use super::{ClusterServiceRoute, GROUP, VERSION};
use crate::model::Transport;

/// What an agent gives routes to.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Workloads {
    /// The platform's VPCAttachments, by ServiceRoutePolicies
    Attachments,
    /// Ordinary pods, by ClusterServiceRoutes
    Pods,
}

impl Workloads {
    /// The kinds that their routes are planned from. The one that grants routes comes first.
    pub fn kinds(self, transport: Transport) -> Vec<Kind> {
        let is_needed = |kind: &PlatformKind| {
            transport == Transport::Srv6
                || !matches!(kind, PlatformKind::Router | PlatformKind::Vrf)
        };
        match self {
            Self::Attachments => {
                PlatformKind::iter().filter(is_needed).map(Kind::Platform).collect()
            }
            Self::Pods => Kind::pods().collect(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Platform(PlatformKind),
    Pods(PodKind),
}

impl Kind {
    pub const POLICY: Self = Self::Platform(PlatformKind::Policy);
    pub const ROUTE: Self = Self::Pods(PodKind::Route);

    pub const REPORT: Self = Self::Platform(PlatformKind::Report);
    pub const NODE: Self = Self::Pods(PodKind::Node);
    pub const POD: Self = Self::Pods(PodKind::Pod);
    pub const SERVICE: Self = Self::Pods(PodKind::Service);
    pub const SLICE: Self = Self::Pods(PodKind::Slice);

    fn platform() -> impl Iterator<Item = Self> + Clone {
        PlatformKind::iter().map(Self::Platform)
    }

    fn pods() -> impl Iterator<Item = Self> + Clone {
        PodKind::iter().map(Self::Pods)
    }

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        Self::platform().chain(Self::pods())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Platform(kind) => kind.into(),
            Self::Pods(kind) => kind.into(),
        }
    }

    pub fn resource(self) -> ApiResource {
        match self {
            Self::Platform(kind) => kind.resource(),
            Self::Pods(kind) => kind.resource(),
        }
    }

    pub fn is_namespaced(self) -> bool {
        !matches!(self, Self::Pods(kind) if !kind.is_namespaced())
    }

    /// Whether this project defines the kind.
    pub fn is_owned(self) -> bool {
        self == Self::ROUTE || matches!(self, Self::Platform(kind) if kind.is_owned())
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The platform's seven kinds.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Display,
    EnumIter,
    EnumString,
    IntoStaticStr,
)]
pub enum PlatformKind {
    #[strum(serialize = "ServiceRoutePolicy")]
    Policy,
    #[strum(serialize = "ServiceEndpoint")]
    Endpoint,
    #[strum(serialize = "ServiceEndpointProducerReport")]
    Report,
    #[strum(serialize = "VPC")]
    Vpc,
    #[strum(serialize = "VPCAttachment")]
    Attachment,
    #[strum(serialize = "BGPRouter")]
    Router,
    #[strum(serialize = "BGPVRFInstance")]
    Vrf,
}

impl PlatformKind {
    /// Whether this project defines the kind, as opposed to only reading the platform's.
    pub fn is_owned(self) -> bool {
        matches!(self, Self::Policy | Self::Endpoint | Self::Report)
    }

    pub fn plural(self) -> &'static str {
        match self {
            Self::Policy => "serviceroutepolicies",
            Self::Endpoint => "serviceendpoints",
            Self::Report => "serviceendpointproducerreports",
            Self::Vpc => "vpcs",
            Self::Attachment => "vpcattachments",
            Self::Router => "bgprouters",
            Self::Vrf => "bgpvrfinstances",
        }
    }

    pub fn resource(self) -> ApiResource {
        let gvk = kube::core::GroupVersionKind::gvk(GROUP, VERSION, self.into());
        ApiResource::from_gvk_with_plural(&gvk, self.plural())
    }
}

/// The kinds that pods' routes are planned from.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Display,
    EnumIter,
    EnumString,
    IntoStaticStr,
)]
pub enum PodKind {
    #[strum(serialize = "ClusterServiceRoute")]
    Route,
    Namespace,
    Service,
    #[strum(serialize = "EndpointSlice")]
    Slice,
    Node,
    Pod,
}

impl PodKind {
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
