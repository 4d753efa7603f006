//! Where a set's new flows go.

use itertools::Itertools;

use crate::model::index::Edit;
use crate::model::{Member, NodeId, RANKS};

/// So many nodes beyond the best members' are checked.
const FALLBACKS: usize = 16;

/// The rank and the node of each member that takes new flows, in order.
#[derive(Default)]
pub struct Takers(Vec<(u8, Option<NodeId>)>);

impl Takers {
    pub fn among(members: &[Member]) -> Self {
        let takers = members.iter().filter_map(|member| Some((member.rank?, member.node)));
        Self(takers.sorted_unstable().collect())
    }

    pub fn edit(&mut self, edit: Edit, member: &Member) {
        let Some(taker) = member.rank.map(|rank| (rank, member.node)) else { return };
        match (edit, self.0.binary_search(&taker)) {
            (Edit::Add, Ok(place) | Err(place)) => self.0.insert(place, taker),
            (Edit::Remove, Ok(place)) => drop(self.0.remove(place)),
            (Edit::Remove, Err(_)) => {}
        }
    }

    pub fn has_local(&self) -> bool {
        (0..RANKS as u8).any(|rank| self.0.binary_search(&(rank, None)).is_ok())
    }

    pub fn best_rank(&self) -> Option<u8> {
        Some(self.0.first()?.0)
    }

    pub fn count_best(&self) -> usize {
        self.0.partition_point(|&(rank, _)| Some(rank) == self.best_rank())
    }

    /// The node of each of the best members, and then the fallbacks.
    pub fn peers(&self) -> impl Iterator<Item = NodeId> + Clone {
        self.0[..self.count_best()].iter().filter_map(|&(_, node)| node).chain(self.fallbacks())
    }

    /// A few of the nodes that would take new flows if the best members failed.
    pub fn fallbacks(&self) -> impl Iterator<Item = NodeId> + Clone {
        self.0[self.count_best()..].iter().filter_map(|&(_, node)| node).dedup().take(FALLBACKS)
    }
}
