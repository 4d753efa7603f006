//! The `conservative` mapper: it looks at neither readiness nor what changed.

use std::collections::BTreeSet;

use super::mappers::policies_of;
use crate::model::Key;
use crate::sources::attachments::store::{Store, Update};

/// The policies that might concern an object, before its update is applied. `None` stands for all.
pub fn related(store: &Store, update: &Update) -> Option<BTreeSet<Key>> {
    let policies = store.policies();
    let related: Vec<&Key> = match update {
        Update::Attachment(key, new) => {
            let versions = store.attachments().get(key).into_iter().chain(new.as_deref());
            let near = versions.flat_map(|version| {
                let pools = store.pools_matching(version).into_iter();
                let selecting = store.policies_matching(version).map(|policy| &policy.key);
                selecting.chain(pools.flat_map(|pool| policies_of(store, pool)))
            });
            near.chain(store.opaque_policies()).collect()
        }
        Update::Endpoint(key, _) => policies.of_endpoint(key).collect(),
        Update::Vpc(key, _) => policies.of_vpc(key).collect(),
        Update::Report(key, new) => {
            let versions = store.reports().get(key).into_iter().chain(new.as_deref());
            versions.flat_map(|report| policies.of_endpoint(&report.endpoint)).collect()
        }
        Update::Policy(..) | Update::Router(..) | Update::Vrf(..) => return None,
    };
    Some(related.into_iter().cloned().collect())
}
