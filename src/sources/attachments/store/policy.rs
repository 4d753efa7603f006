//! Policies, the VPCs that they pin, and the store of policies.

use std::collections::HashMap;
use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};

use super::Attachment;
use super::update::non_empty;
use crate::api::{Object, PolicySpec, VpcSpec, VpcStatus};
use crate::k8s::selector::{Selector, SelectorError, SelectorIndex};
use crate::model::clock::Shift;
use crate::model::index::{Edit, Index};
use crate::model::{Key, Name, Protocol};

/// How far ahead `validUntil` may be: two minutes, plus the 5 s within which clocks must agree.
pub const AUTHORIZATION_WINDOW: SignedDuration = SignedDuration::from_secs(125);

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub key: Key,
    pub uid: Name,
    pub generation: i64,
    pub endpoint: Key,
    pub selector: Result<Selector, SelectorError>,
    pub vpc: Option<VpcPin>,
    pub frontend: Option<IpAddr>,
    pub valid_until: Option<Timestamp>,
    pub protocol_ports: Vec<(Protocol, u16)>,
    pub region: Option<Name>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VpcPin {
    pub key: Key,
    pub uid: Name,
}

impl Policy {
    /// A policy that is being deleted counts as absent.
    pub fn trim(key: &Key, Object { metadata, spec, .. }: Object<PolicySpec>) -> Option<Self> {
        (!metadata.is_deleting()).then(|| Self {
            key: key.clone(),
            uid: metadata.uid_or(key),
            generation: metadata.generation,
            endpoint: key.sibling(&spec.service_ref.name),
            selector: spec.attachment_selector.try_into(),
            vpc: spec
                .consumer_vpc_ref
                .map(|vpc| VpcPin { key: key.sibling(&vpc.name), uid: vpc.uid.into() }),
            frontend: spec.frontend.map(|frontend| frontend.address.0),
            valid_until: spec
                .authorization
                .and_then(|authorization| authorization.valid_until)
                .map(|time| time.0),
            protocol_ports: spec
                .protocol_ports
                .iter()
                .flatten()
                .map(|entry| (entry.protocol, entry.port.get()))
                .collect(),
            region: non_empty(spec.region),
        })
    }

    /// What the spec alone says: neither readiness nor the VPC's identity is checked.
    pub fn matches(&self, attachment: &Attachment) -> bool {
        self.vpc.as_ref().is_none_or(|pin| pin.key == attachment.vpc)
            && self.selector.as_ref().is_ok_and(|selector| selector.matches(&attachment.labels))
    }

    /// When the authorization starts and ends.
    pub fn boundaries(&self) -> impl Iterator<Item = Timestamp> + use<> {
        self.valid_until.into_iter().flat_map(|end| [end.minus(AUTHORIZATION_WINDOW), end])
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Vpc {
    pub uid: Name,
    pub deleting: bool,
    /// `status.vpc`; empty until it is allocated.
    pub identity: Name,
}

impl Vpc {
    pub fn trim(
        key: &Key,
        Object { metadata, status, .. }: Object<Option<VpcSpec>, VpcStatus>,
    ) -> Self {
        Self {
            deleting: metadata.is_deleting(),
            uid: metadata.uid_or(key),
            identity: status.and_then(|status| status.vpc).unwrap_or_default().into(),
        }
    }
}

#[derive(Default)]
pub struct Policies {
    all: HashMap<Key, Box<Policy>>,
    by_endpoint: Index<Key, Key>,
    by_vpc: Index<Key, Key>,
    /// By the VPC that they pin, if any.
    by_selector: HashMap<Option<Key>, SelectorIndex<Key>>,
}

impl Policies {
    pub(super) fn set(&mut self, key: &Key, new: Option<Box<Policy>>) -> Option<Box<Policy>> {
        let old = self.all.remove(key);
        if let Some(old) = &old {
            self.index(Edit::Remove, old);
        }
        if let Some(new) = new {
            self.index(Edit::Add, &new);
            self.all.insert(new.key.clone(), new);
        }
        old
    }

    fn index(&mut self, edit: Edit, policy: &Policy) {
        self.by_endpoint.edit(edit, &policy.endpoint, &policy.key);
        let vpc = policy.vpc.as_ref().map(|pin| pin.key.clone());
        vpc.iter().for_each(|vpc| self.by_vpc.edit(edit, vpc, &policy.key));
        if let Ok(selector) = &policy.selector {
            let selectors = self.by_selector.entry(vpc.clone()).or_default();
            selectors.edit(edit, selector, &policy.key);
            if selectors.is_empty() {
                self.by_selector.remove(&vpc);
            }
        }
    }

    pub fn get(&self, key: &Key) -> Option<&Policy> {
        self.all.get(key).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Policy> {
        self.all.values().map(Box::as_ref)
    }

    pub fn of_endpoint<'a>(&'a self, endpoint: &Key) -> impl Iterator<Item = &'a Key> + use<'a> {
        self.by_endpoint.get(endpoint)
    }

    pub fn of_vpc<'a>(&'a self, vpc: &Key) -> impl Iterator<Item = &'a Key> + use<'a> {
        self.by_vpc.get(vpc)
    }

    /// Every policy that matches the attachment, and some that do not.
    pub(super) fn candidates(&self, attachment: &Attachment) -> impl Iterator<Item = &Policy> {
        let scopes = [Some(attachment.vpc.clone()), None].into_iter();
        let selectors = scopes.filter_map(|vpc| self.by_selector.get(&vpc));
        selectors
            .flat_map(|index| index.candidates(&attachment.labels))
            .filter_map(|key| self.get(key))
    }
}
