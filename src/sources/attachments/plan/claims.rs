//! Which policies claim the same tuple, and whether they conflict over it.

use itertools::Itertools;
use jiff::Timestamp;

use super::{Service, judge};
use crate::model::Key;
use crate::sources::attachments::store::{Ready, Store};

/// One address, protocol and port that two or more policies could claim for one consumer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Contest {
    /// All of them, with a producer or not, since a producer can appear.
    pub contenders: Vec<Key>,
    /// Those that do claim it, if they are in conflict. Otherwise empty.
    pub conflicting: Vec<Key>,
}

impl Contest {
    /// Each policy in conflict, paired with each of its rivals.
    pub fn rivalries(&self) -> impl Iterator<Item = (&Key, &Key)> {
        self.conflicting
            .iter()
            .cartesian_product(&self.conflicting)
            .filter(|(policy, rival)| policy != rival)
    }
}

/// The consumer's contests, in a stable order. Most consumers have none.
pub fn contests(store: &Store, consumer: Ready<'_>, now: Timestamp) -> Vec<Contest> {
    let policies = store.policies_selecting(consumer);
    let mut services: Vec<_> =
        policies.into_iter().filter_map(|policy| judge(store, policy, now).ok()).collect();
    services.sort_by_key(|service| (service.target(), &service.policy.key));
    services
        .chunk_by(|a, b| a.target() == b.target())
        .filter(|contenders| contenders.len() > 1)
        .map(|contenders| settle(contenders, consumer))
        .collect()
}

fn settle(contenders: &[Service<'_>], consumer: Ready<'_>) -> Contest {
    let claims: Vec<_> = contenders
        .iter()
        .filter_map(|service| {
            let members = service.choose(consumer)?.members().into_iter();
            Some((
                service.policy,
                members.map(|(producer, drains)| (&producer.get().key, drains)).collect_vec(),
            ))
        })
        .collect();
    let has_frontend = claims.iter().any(|(policy, _)| policy.frontend.is_some());
    let agree = claims.iter().map(|(_, producers)| producers).all_equal();
    let in_conflict = claims.len() > 1 && (has_frontend || !agree);
    Contest {
        contenders: contenders.iter().map(|service| service.policy.key.clone()).collect(),
        conflicting: claims
            .iter()
            .filter(|_| in_conflict)
            .map(|(policy, _)| policy.key.clone())
            .collect(),
    }
}
