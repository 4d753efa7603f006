//! The BGP objects that SIDs come from. Their values are judged in `plan::sid`, which can say what
//! is wrong with them.

use crate::api::{Object, OptionalNameRef, RouterSpec, VrfSpec};
use crate::model::Name;

#[derive(Clone, Debug, PartialEq)]
pub struct Router {
    pub node: Name,
    pub locator: Option<ipnet::Ipv6Net>,
    pub node_id: i64,
    pub has_class: bool,
}

impl Router {
    pub fn trim(object: Object<Option<RouterSpec>>) -> Self {
        let spec = object.spec.unwrap_or_default();
        Self {
            node: name_of(spec.target_ref),
            locator: spec.srv6_locator.and_then(|locator| locator.parse().ok()),
            node_id: spec.node_id.unwrap_or_default(),
            has_class: spec.router_class_name.is_some_and(|class| !class.is_empty()),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Vrf {
    pub router: Name,
    pub id: i64,
}

impl Vrf {
    pub fn trim(object: Object<Option<VrfSpec>>) -> Self {
        let spec = object.spec.unwrap_or_default();
        Self { router: name_of(spec.router_ref), id: spec.vrf_id.unwrap_or_default() }
    }
}

fn name_of(reference: Option<OptionalNameRef>) -> Name {
    reference.and_then(|reference| reference.name).unwrap_or_default().into()
}
