//! Producer sets. A change writes only the members that it touches, in an order that leaves a packet
//! a producer at every step.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::layout::{self, MAX_MEMBERS, MAX_SETS, MemberKey, PickKey, RANKS, Set};
use super::maps::Loaded;
use super::table::Table;
use crate::dataplane::NotInstalled;
use crate::model::{Member, SetId, WorkloadId};

pub struct Sets {
    counts: Table<u64, Set>,
    picks: Table<PickKey, u64>,
    members: Table<MemberKey, layout::Member>,
    written: HashMap<u64, Written>,
    /// An attachment has left a set since this was last cleared.
    pub has_withdrawn: bool,
}

#[derive(Default)]
struct Written {
    members: HashMap<u64, layout::Member>,
    /// The members that take new flows, by rank and place.
    picks: [Vec<u64>; RANKS],
}

impl Written {
    fn counts(&self) -> Set {
        Set { counts: self.picks.each_ref().map(|picks| picks.len() as u32) }
    }
}

impl Sets {
    pub fn new(loaded: &mut Loaded) -> anyhow::Result<Self> {
        Ok(Self {
            counts: loaded.growing("sets", MAX_SETS)?,
            picks: loaded.growing("picks", MAX_MEMBERS)?,
            members: loaded.growing("members", MAX_MEMBERS)?,
            written: HashMap::new(),
            has_withdrawn: false,
        })
    }

    pub fn usage(&self) -> (&'static str, usize, usize) {
        ("members", self.written.values().map(|set| set.members.len()).sum(), MAX_MEMBERS as usize)
    }

    /// Those of all sets that are on this node.
    pub fn local_members(&self) -> impl Iterator<Item = u64> {
        let members = self.written.values().flat_map(|set| &set.members);
        members.filter(|(_, member)| member.node == 0).map(|(&id, _)| id)
    }

    pub fn write(&mut self, set: SetId, members: &[Member]) -> Result<(), NotInstalled> {
        let kept: HashSet<_> = members.iter().map(|member| member.workload).collect();
        let gone = self.members_of(set).map(|(id, _)| id).filter(|id| !kept.contains(id));
        self.change(set, members, &gone.collect_vec())
    }

    pub fn shrink(&mut self, set: SetId, size: usize) -> Result<(), NotInstalled> {
        let worst = self.members_of(set).sorted_by_key(|&(_, rank)| rank).skip(size);
        self.change(set, &[], &worst.map(|(id, _)| id).collect_vec())
    }

    /// Each with its rank.
    fn members_of(&self, SetId(set): SetId) -> impl Iterator<Item = (WorkloadId, u16)> {
        let members = self.written.get(&set).into_iter().flat_map(|written| &written.members);
        members.map(|(&id, member)| (WorkloadId(id), member.rank))
    }

    /// Members that do not fit are left out, and the rest still serve.
    pub fn change(
        &mut self,
        SetId(set): SetId,
        members: &[Member],
        gone: &[WorkloadId],
    ) -> Result<(), NotInstalled> {
        let (mut written, mut result) = (self.written.remove(&set).unwrap_or_default(), Ok(()));
        let mut gone = gone.iter().map(|id| id.0).collect_vec();
        // The last is for those without a rank.
        let mut moves: [Moves; RANKS + 1] = Default::default();
        for (workload, new) in members.iter().map(|member| (member.workload.0, encode(member))) {
            if written.members.get(&workload) != Some(&new)
                && let Err(error) = self.members.set(&MemberKey { set, workload }, &new)
            {
                result = Err(error);
                gone.push(workload);
                continue;
            }
            let old_rank = written.members.insert(workload, new).map(|old| old.rank);
            if old_rank != Some(new.rank) {
                old_rank.inspect(|&rank| moves[usize::from(rank)].leaving.push(workload));
                moves[usize::from(new.rank)].joining.push(workload);
            }
        }
        for (&workload, old) in gone.iter().filter_map(|id| written.members.get_key_value(id)) {
            moves[usize::from(old.rank)].leaving.push(workload);
        }

        let key = |rank, index| PickKey { set, rank: rank as u32, index: index as u32 };
        let Set { counts: old_counts } = written.counts();
        for (rank, (picks, moves)) in written.picks.iter_mut().zip(moves).enumerate() {
            let old = std::mem::take(picks);
            *picks = moves.made_in(&old);
            let mut moved =
                picks.iter().enumerate().filter(|&(index, id)| old.get(index) != Some(id));
            let write = |(index, id)| Some((index, self.picks.set(&key(rank, index), id).err()?));
            if let Some((index, error)) = moved.find_map(write) {
                result = Err(error);
                gone.extend(picks.drain(index..));
            }
        }
        let gone = gone.iter().filter_map(|id| written.members.remove_entry(id)).collect_vec();
        result = result.and(match written.members.is_empty() {
            true => self.counts.delete(&set),
            false => self.counts.set(&set, &written.counts()),
        });

        for (rank, picks) in written.picks.iter().enumerate() {
            for index in picks.len()..old_counts[rank] as usize {
                result = result.and(self.picks.delete(&key(rank, index)));
            }
        }
        for (workload, member) in gone {
            // A pod, which has a port of its own, keeps its connections.
            self.has_withdrawn |= member.port == 0;
            result = result.and(self.members.delete(&MemberKey { set, workload }));
        }
        if !written.members.is_empty() {
            self.written.insert(set, written);
        }
        result
    }

    /// Makes the maps hold exactly what was written, and returns how many entries differed.
    pub fn repair(&mut self) -> usize {
        let sets = || self.written.iter();
        let members = sets().flat_map(|(&set, written)| {
            written
                .members
                .iter()
                .map(move |(&workload, &entry)| (MemberKey { set, workload }, entry))
        });
        let picks = sets().flat_map(|(&set, written)| {
            (0..).zip(&written.picks).flat_map(move |(rank, picks)| {
                (0..).zip(picks).map(move |(index, &id)| (PickKey { set, rank, index }, id))
            })
        });
        self.members.restore(&members.collect())
            + self.picks.restore(&picks.collect())
            + self.counts.restore(&sets().map(|(&set, written)| (set, written.counts())).collect())
    }
}

fn encode(member: &Member) -> layout::Member {
    layout::Member {
        node: member.node.map_or(0, |node| node.0),
        address: member.address.map(|address| address.ip().into()).unwrap_or_default(),
        port: member.address.map_or(0, |address| address.port().to_be()),
        rank: member.rank.map_or(RANKS as u16, u16::from),
        is_serving: member.is_serving.into(),
    }
}

/// The members that join and leave one rank.
#[derive(Default)]
struct Moves {
    joining: Vec<u64>,
    leaving: Vec<u64>,
}

impl Moves {
    /// The last ones fill the gaps, so that the fewest change places.
    fn made_in(mut self, old: &[u64]) -> Vec<u64> {
        self.leaving.sort_unstable();
        let mut picks = [old, &self.joining].concat();
        for place in (0..old.len()).rev() {
            if self.leaving.binary_search(&old[place]).is_ok() {
                picks.swap_remove(place);
            }
        }
        picks
    }
}

#[cfg(test)]
#[test]
fn a_member_that_comes_or_goes_moves_one_other_at_most() {
    let made = |joining: &[u64], leaving: &[u64]| {
        Moves { joining: joining.into(), leaving: leaving.into() }.made_in(&[1, 2, 3, 4])
    };
    assert_eq!(made(&[], &[2]), [1, 4, 3]);
    assert_eq!(made(&[0], &[]), [1, 2, 3, 4, 0]);
    assert_eq!(made(&[9], &[2]), [1, 9, 3, 4]);
    assert_eq!(made(&[], &[4, 1]), [3, 2]);
}
