//! The two sources of routes, for the code that reads objects of either.

use std::fmt;

use kube::api::ApiResource;
use strum::IntoEnumIterator;

use crate::watch::Collection;
use crate::{Key, Transport, api, cell, pods};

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
        let is_needed = |kind: &api::Kind| {
            transport == Transport::Srv6 || !matches!(kind, api::Kind::Router | api::Kind::Vrf)
        };
        match self {
            Self::Attachments => api::Kind::iter().filter(is_needed).map(Kind::Platform).collect(),
            Self::Pods => Kind::pods().collect(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Platform(api::Kind),
    Pods(pods::Kind),
}

impl Kind {
    pub const POLICY: Self = Self::Platform(api::Kind::Policy);
    pub const ROUTE: Self = Self::Pods(pods::Kind::Route);

    pub const NODE: Self = Self::Pods(pods::Kind::Node);
    pub const POD: Self = Self::Pods(pods::Kind::Pod);

    /// Of a policy or a route. Only a policy has a namespace.
    pub fn granting(key: &Key) -> Self {
        if key.namespace().is_empty() { Self::ROUTE } else { Self::POLICY }
    }

    fn platform() -> impl Iterator<Item = Self> + Clone {
        api::Kind::iter().map(Self::Platform)
    }

    fn pods() -> impl Iterator<Item = Self> + Clone {
        pods::Kind::iter().map(Self::Pods)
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

    pub fn collection(self) -> Collection {
        Collection::new(self.resource())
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

/// The object under a key is now this, or is absent.
#[derive(Clone, Debug)]
pub enum Update {
    Platform(cell::Update),
    Pods(pods::Update),
}

impl Update {
    /// The error names the field at fault.
    pub fn decode(kind: Kind, key: &Key, json: &str) -> Result<Self, String> {
        Ok(match kind {
            Kind::Platform(kind) => Self::Platform(cell::Update::decode(kind, key, json)?),
            Kind::Pods(kind) => Self::Pods(pods::Update::decode(kind, key, json)?),
        })
    }

    pub fn removal(kind: Kind, key: Key) -> Self {
        match kind {
            Kind::Platform(kind) => Self::Platform(cell::Update::removal(kind, key)),
            Kind::Pods(kind) => Self::Pods(pods::Update::removal(kind, key)),
        }
    }
}

/// Everything that a plan is made from.
pub struct Cells {
    pub platform: cell::Cell,
    pub pods: pods::Cell,
}

impl Cells {
    pub fn new(platform: cell::Cell) -> Self {
        Self { platform, pods: pods::Cell::default() }
    }

    pub fn apply(&mut self, update: Update) {
        match update {
            Update::Platform(update) => self.platform.apply(update),
            Update::Pods(update) => drop(self.pods.apply(update)),
        }
    }

    pub fn plan(&self, now: jiff::Timestamp) -> crate::Plan {
        let mut plan = crate::plan::Planner::new(&self.platform, now).document();
        plan.cluster_service_routes = self.pods.document(now);
        plan
    }
}
