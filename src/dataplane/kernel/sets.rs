//! Producer sets. A change writes only the members that it touches, in an order that leaves a packet
//! a producer at every step.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::layout::{self, MAX_MEMBERS, MAX_SETS, MemberKey, PickKey, RANKS, Set};
use super::maps::Loaded;
use super::table::Table;
use crate::dataplane::NotInstalled;
use crate::model::{Member, SetId};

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

    /// Members that do not fit are left out, and the rest still serve.
    pub fn write(&mut self, SetId(set): SetId, members: &[Member]) -> Result<(), NotInstalled> {
        self.write_entries(set, members.iter().map(|member| (member.workload.0, encode(member))))
    }

    pub fn shrink(&mut self, SetId(set): SetId, size: usize) -> Result<(), NotInstalled> {
        let members =
            self.written.get(&set).into_iter().flat_map(|written| written.members.clone());
        self.write_entries(set, members.sorted_by_key(|(_, member)| member.rank).take(size))
    }

    fn write_entries(
        &mut self,
        set: u64,
        members: impl Iterator<Item = (u64, layout::Member)>,
    ) -> Result<(), NotInstalled> {
        let old = self.written.remove(&set).unwrap_or_default();
        let (mut new, mut result) = (Written::default(), Ok(()));
        let mut ranked: [Vec<u64>; RANKS] = Default::default();
        for (workload, entry) in members {
            if old.members.get(&workload) != Some(&entry)
                && let Err(error) = self.members.set(&MemberKey { set, workload }, &entry)
            {
                result = Err(error);
                continue;
            }
            new.members.insert(workload, entry);
            if let Some(of_its_rank) = ranked.get_mut(usize::from(entry.rank)) {
                of_its_rank.push(workload);
            }
        }

        let key = |rank, index| PickKey { set, rank: rank as u32, index: index as u32 };
        for (rank, wanted) in ranked.iter().enumerate() {
            for (index, workload) in keep_places(&old.picks[rank], wanted).into_iter().enumerate() {
                if old.picks[rank].get(index) != Some(&workload)
                    && let Err(error) = self.picks.set(&key(rank, index), &workload)
                {
                    result = Err(error);
                    break;
                }
                new.picks[rank].push(workload);
            }
        }
        result = result.and(match new.members.is_empty() {
            true => self.counts.delete(&set),
            false => self.counts.set(&set, &new.counts()),
        });

        for rank in 0..RANKS {
            for index in new.picks[rank].len()..old.picks[rank].len() {
                result = result.and(self.picks.delete(&key(rank, index)));
            }
        }
        for (&workload, member) in
            old.members.iter().filter(|(id, _)| !new.members.contains_key(id))
        {
            // A pod, which has a port of its own, keeps its connections.
            self.has_withdrawn |= member.port == 0;
            result = result.and(self.members.delete(&MemberKey { set, workload }));
        }
        if !new.members.is_empty() {
            self.written.insert(set, new);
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

/// `wanted`, in the order that moves the fewest of `old`.
fn keep_places(old: &[u64], wanted: &[u64]) -> Vec<u64> {
    let is_wanted: HashSet<u64> = wanted.iter().copied().collect();
    let stays = |place: usize| old.get(place).copied().filter(|id| is_wanted.contains(id));
    let staying: HashSet<u64> = (0..wanted.len()).filter_map(stays).collect();
    let mut others = wanted.iter().copied().filter(|id| !staying.contains(id));
    (0..wanted.len()).filter_map(|place| stays(place).or_else(|| others.next())).collect()
}

#[cfg(test)]
#[test]
fn a_member_that_comes_or_goes_moves_one_other_at_most() {
    assert_eq!(keep_places(&[1, 2, 3, 4], &[4, 3, 1]), [1, 4, 3]);
    assert_eq!(keep_places(&[1, 2, 3], &[0, 1, 2, 3]), [1, 2, 3, 0]);
    assert_eq!(keep_places(&[1, 2, 3], &[1, 3, 9]), [1, 9, 3]);
}
