//! One change to a cell, and how to decode it from an object's JSON.

use super::{Attachment, Endpoint, Policy, Report, Router, Vpc, Vrf};
use crate::Key;
use crate::api::{Kind, Name, parse};

/// The object under a key is now this, or is absent. The stores keep the very boxes, so that a long
/// list leaves no holes in the heap.
#[derive(Clone, Debug)]
pub enum Update {
    Attachment(Key, Option<Box<Attachment>>),
    Policy(Key, Option<Box<Policy>>),
    Endpoint(Key, Option<Box<Endpoint>>),
    Report(Key, Option<Box<Report>>),
    Vpc(Key, Option<Vpc>),
    Router(Key, Option<Router>),
    Vrf(Key, Option<Vrf>),
}

impl Update {
    /// The error names the field at fault.
    pub fn decode(kind: Kind, key: &Key, json: &str) -> Result<Self, String> {
        let at = key.clone();
        Ok(match kind {
            Kind::Attachment => {
                Self::Attachment(at, Some(Attachment::trim(key, parse(json)?)?.into()))
            }
            Kind::Policy => Self::Policy(at, Policy::trim(key, parse(json)?).map(Box::new)),
            Kind::Endpoint => Self::Endpoint(at, Some(Endpoint::trim(key, parse(json)?)?.into())),
            Kind::Report => Self::Report(at, Some(Report::trim(key, parse(json)?).into())),
            Kind::Vpc => Self::Vpc(at, Some(Vpc::trim(key, parse(json)?))),
            Kind::Router => Self::Router(at, Some(Router::trim(parse(json)?))),
            Kind::Vrf => Self::Vrf(at, Some(Vrf::trim(parse(json)?))),
        })
    }

    pub fn removal(kind: Kind, key: Key) -> Self {
        match kind {
            Kind::Attachment => Self::Attachment(key, None),
            Kind::Policy => Self::Policy(key, None),
            Kind::Endpoint => Self::Endpoint(key, None),
            Kind::Report => Self::Report(key, None),
            Kind::Vpc => Self::Vpc(key, None),
            Kind::Router => Self::Router(key, None),
            Kind::Vrf => Self::Vrf(key, None),
        }
    }
}

pub(super) fn non_empty(text: Option<String>) -> Option<Name> {
    text.filter(|text| !text.is_empty()).map(Name::from)
}
