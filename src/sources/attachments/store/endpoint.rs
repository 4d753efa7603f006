//! A ServiceEndpoint.

use std::net::IpAddr;
use std::sync::Arc;

use super::update::non_empty;
use crate::api::{DeliveryMode, Distribution, EndpointSpec, HealthCheck, Object, Port};
use crate::k8s::selector::{Selector, SelectorError};
use crate::model::{Key, Name, Protocol};

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub key: Key,
    pub uid: Name,
    pub deleting: bool,
    pub address: IpAddr,
    pub protocol: Protocol,
    pub port: Port,
    pub delivery: DeliveryMode,
    pub distribution: Distribution,
    pub selection: Result<Selection, SelectorError>,
    pub region: Option<Name>,
    /// Read by the prober alone.
    pub health_check: Option<HealthCheck>,
}

/// How an endpoint names its producers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Selection {
    Named(Key),
    Selected(Arc<Selector>),
}

impl Endpoint {
    pub fn trim(
        key: &Key,
        Object { metadata, spec, .. }: Object<EndpointSpec>,
    ) -> Result<Self, String> {
        let selection = match (spec.attachment_ref, spec.attachment_selector) {
            (Some(named), None) => Ok(Selection::Named(Key::new(&named.namespace, &named.name))),
            (None, Some(selector)) => selector.try_into().map(Arc::new).map(Selection::Selected),
            _ => return Err("spec: set exactly one of attachmentRef and attachmentSelector".into()),
        };
        Ok(Self {
            key: key.clone(),
            deleting: metadata.is_deleting(),
            uid: metadata.uid_or(key),
            address: spec.address.0,
            protocol: spec.protocol,
            port: spec.port,
            delivery: spec.delivery_mode,
            distribution: spec.distribution.unwrap_or_default(),
            selection,
            region: non_empty(spec.region),
            health_check: spec.health_check,
        })
    }

    pub fn is_spread(&self) -> bool {
        self.distribution == Distribution::Spread
    }

    pub fn crosses_nodes(&self) -> bool {
        self.delivery == DeliveryMode::PreferNodeLocal
    }
}
