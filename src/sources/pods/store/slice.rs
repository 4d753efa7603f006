//! An EndpointSlice, packed: a large cluster's entries are most of the agent's memory.

use std::net::{IpAddr, Ipv4Addr};

use internment::ArcIntern;
use itertools::{Either, Itertools};
use k8s_openapi::api::discovery::v1::EndpointHints;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::SlicePort;
use crate::api::{EndpointSlice, EntryTarget, SliceEntry, ip_address};
use crate::model::{Key, NodeId, WorkloadId, hash};

const MAX_PORTS: usize = 1_000;

/// Those that are kept of a Service's or a slice's.
pub(super) fn first_ports<Port>(key: &Key, mut ports: impl Iterator<Item = Port>) -> Box<[Port]> {
    let first = ports.by_ref().take(MAX_PORTS).collect();
    if ports.next().is_some() {
        warn!(object = %key, "only the first {MAX_PORTS} ports count");
    }
    first
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub service: Key,
    pub ports: ArcIntern<Box<[SlicePort]>>,
    entries: Entries,
    /// By entry. Most slices have none.
    hints: Box<[Hint]>,
    /// What the entries' pod names begin with, and then the rest of each, a line apiece.
    names: Box<str>,
}

/// An IPv4 entry is a third smaller.
#[derive(Clone, Debug, PartialEq)]
enum Entries {
    Ipv4(Box<[Entry<Ipv4Addr>]>),
    Any(Box<[Entry]>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, packed)]
pub struct Entry<Address: Copy = IpAddr> {
    pub workload: WorkloadId,
    pub node: NodeId,
    pub address: Address,
    pub state: ProducerState,
    pub is_serving: bool,
}

/// Says whose traffic an entry is meant for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hint {
    /// Its place among the slice's.
    entry: usize,
    pub audience: Audience,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Audience {
    Node(NodeId),
    Zone(u64),
}

impl Audience {
    pub fn zone(name: &str) -> Self {
        Self::Zone(hash(&[name.as_bytes()]))
    }

    fn all_in(hints: EndpointHints) -> impl Iterator<Item = Self> {
        let nodes =
            hints.for_nodes.into_iter().flatten().map(|node| Self::Node(NodeId::of(&node.name)));
        nodes.chain(hints.for_zones.into_iter().flatten().map(|zone| Self::zone(&zone.name)))
    }
}

/// What an entry of a slice is used for, best first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[non_exhaustive]
pub enum ProducerState {
    /// It takes new flows.
    Ready,
    /// It takes new flows only if no ready one is in reach.
    Terminating,
    /// It only keeps its connections.
    NotReady,
    /// Unused: it is not a scheduled Pod of the Service's own namespace.
    NotAPodOfTheNamespace,
    /// Unused: it has its node's address.
    OnTheHostsNetwork,
}

impl Slice {
    /// A slice of no Service counts as absent.
    pub(super) fn trim(key: &Key, slice: EndpointSlice) -> Option<Self> {
        let service = slice.service(key)?;
        let (mut entries, mut names, mut hints) = (Vec::new(), Vec::new(), Vec::new());
        for mut written in slice.endpoints.into_iter().flatten() {
            let audiences = Audience::all_in(written.hints.take().unwrap_or_default());
            let Some((entry, name)) = Entry::trim(written, key.namespace()) else { continue };
            hints.extend(audiences.map(|audience| Hint { entry: entries.len(), audience }));
            entries.push(entry);
            names.push(name);
        }
        let shared = names.iter().map(String::as_str).reduce(common_prefix).unwrap_or_default();
        let rests = names.iter().map(|name| &name[shared.len()..]);
        Some(Self {
            service,
            ports: ArcIntern::new(first_ports(
                key,
                slice.ports.iter().flatten().filter_map(SlicePort::trim),
            )),
            entries: Entries::pack(entries),
            hints: hints.into(),
            names: [shared].into_iter().chain(rests).join("\n").into(),
        })
    }

    pub(super) fn weight(&self) -> usize {
        let entries = match &self.entries {
            Entries::Ipv4(entries) => size_of_val(&**entries),
            Entries::Any(entries) => size_of_val(&**entries),
        };
        entries + size_of_val(&**self.ports) * 2 + size_of_val(&*self.hints) + self.names.len()
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> + Clone {
        let entries = match &self.entries {
            Entries::Ipv4(entries) => {
                Either::Left(entries.iter().map(|entry| entry.at(entry.address.into())))
            }
            Entries::Any(entries) => Either::Right(entries.iter().copied()),
        };
        #[cfg(test)]
        let entries = entries.inspect(|_| crate::testing::count_operation());
        entries
    }

    pub fn len(&self) -> usize {
        self.entries().size_hint().0
    }

    /// `None` if it is empty.
    pub fn is_ipv4(&self) -> Option<bool> {
        self.entries().next().map(|entry| entry.address.is_ipv4())
    }

    /// `producers` are in order.
    pub fn has_any_of(&self, producers: &[WorkloadId]) -> bool {
        self.entries().any(|entry| entry.is_among(producers))
    }

    /// The producers of which the two say different things, in order.
    pub(super) fn differences(old: Option<&Self>, new: Option<&Self>) -> Vec<WorkloadId> {
        let is_alike = old.zip(new).is_some_and(|(old, new)| {
            (&old.service, &old.ports, old.is_ipv4()) == (&new.service, &new.ports, new.is_ipv4())
        });
        let [old, new] = [old, new].map(|slice| {
            let entries = slice.into_iter().flat_map(Self::hinted_entries);
            entries.sorted_by_key(|(entry, _)| entry.workload)
        });
        let is_same = |(one, ones): &(Entry, &[Hint]), (other, others): &(Entry, &[Hint])| {
            let audience = |hint: &Hint| hint.audience;
            is_alike && one == other && ones.iter().map(audience).eq(others.iter().map(audience))
        };
        let pairs = old.merge_join_by(new, |(old, _), (new, _)| {
            Ord::cmp(&{ old.workload }, &{ new.workload })
        });
        let changed =
            pairs.filter(|pair| pair.as_ref().both().is_none_or(|(old, new)| !is_same(old, new)));
        changed.map(|pair| pair.into_left().0.workload).dedup().collect()
    }

    pub fn hinted_entries(&self) -> impl Iterator<Item = (Entry, &[Hint])> + Clone {
        let mut rest = &self.hints[..];
        self.entries().enumerate().map(move |(place, entry)| {
            let own;
            (own, rest) = rest.split_at(rest.iter().take_while(|hint| hint.entry == place).count());
            (entry, own)
        })
    }

    /// Each entry with its pod's name, which is empty if it names none.
    pub fn named_entries(&self) -> impl Iterator<Item = (Entry, String)> {
        let mut lines = self.names.split('\n');
        let shared = lines.next().unwrap_or_default();
        self.entries().zip(lines.map(move |rest| format!("{shared}{rest}")))
    }
}

impl Entries {
    fn pack(entries: Vec<Entry>) -> Self {
        let narrow = |entry: &Entry| match entry.address {
            IpAddr::V4(address) => Some(entry.at(address)),
            IpAddr::V6(_) => None,
        };
        let narrowed: Option<_> = entries.iter().map(narrow).collect();
        narrowed.map_or_else(|| Self::Any(entries.into()), Self::Ipv4)
    }
}

impl<Address: Copy> Entry<Address> {
    fn at<Other: Copy>(self, address: Other) -> Entry<Other> {
        let Self { workload, node, state, is_serving, .. } = self;
        Entry { workload, node, address, state, is_serving }
    }
}

impl Entry {
    /// `producers` are in order.
    pub fn is_among(self, producers: &[WorkloadId]) -> bool {
        producers.binary_search(&{ self.workload }).is_ok()
    }

    /// With its pod's name.
    fn trim(written: SliceEntry, namespace: &str) -> Option<(Self, String)> {
        let SliceEntry { addresses, conditions, target_ref, node_name, .. } = written;
        let EntryTarget { kind, namespace: theirs, name, uid } = target_ref;
        let is_own_pod =
            kind == "Pod" && (theirs.is_empty() || theirs == namespace) && !name.is_empty();
        let state = match conditions.is_ready() {
            _ if !is_own_pod || node_name.is_empty() => ProducerState::NotAPodOfTheNamespace,
            // With `publishNotReadyAddresses`, a terminating pod is ready too.
            true => ProducerState::Ready,
            false if conditions.is_terminating() && conditions.is_serving() => {
                ProducerState::Terminating
            }
            false => ProducerState::NotReady,
        };
        // Pods in files have no UID, and go by their key instead.
        let uid = if uid.is_empty() { Key::new(namespace, &name).to_string().into() } else { uid };
        let entry = Self {
            workload: WorkloadId::of(namespace, &uid),
            node: NodeId::of(&node_name),
            address: ip_address(addresses.first()?)?,
            state,
            is_serving: conditions.is_ready() || conditions.is_serving(),
        };
        Some((entry, name.escape_debug().take(253).collect()))
    }
}

fn common_prefix<'a>(one: &'a str, other: &'a str) -> &'a str {
    let same = one.chars().zip(other.chars()).take_while(|(a, b)| a == b);
    &one[..same.map(|(character, _)| character.len_utf8()).sum()]
}
