//! One change to the store, and how to decode it from an object's JSON.

use super::{Attachment, Endpoint, Policy, Report, Router, Vpc, Vrf};
use crate::api::{PlatformKind, parse};
use crate::model::{Key, Name};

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
    pub fn decode(kind: PlatformKind, key: &Key, json: &str) -> Result<Self, String> {
        let at = key.clone();
        Ok(match kind {
            PlatformKind::Attachment => {
                Self::Attachment(at, Some(Attachment::trim(key, parse(json)?)?.into()))
            }
            PlatformKind::Policy => Self::Policy(at, Policy::trim(key, parse(json)?).map(Box::new)),
            PlatformKind::Endpoint => {
                Self::Endpoint(at, Some(Endpoint::trim(key, parse(json)?)?.into()))
            }
            PlatformKind::Report => Self::Report(at, Some(Report::trim(key, parse(json)?).into())),
            PlatformKind::Vpc => Self::Vpc(at, Some(Vpc::trim(key, parse(json)?))),
            PlatformKind::Router => Self::Router(at, Some(Router::trim(parse(json)?))),
            PlatformKind::Vrf => Self::Vrf(at, Some(Vrf::trim(parse(json)?))),
        })
    }

    pub fn removal(kind: PlatformKind, key: Key) -> Self {
        match kind {
            PlatformKind::Attachment => Self::Attachment(key, None),
            PlatformKind::Policy => Self::Policy(key, None),
            PlatformKind::Endpoint => Self::Endpoint(key, None),
            PlatformKind::Report => Self::Report(key, None),
            PlatformKind::Vpc => Self::Vpc(key, None),
            PlatformKind::Router => Self::Router(key, None),
            PlatformKind::Vrf => Self::Vrf(key, None),
        }
    }
}

pub(super) fn non_empty(text: Option<String>) -> Option<Name> {
    text.filter(|text| !text.is_empty()).map(Name::from)
}
