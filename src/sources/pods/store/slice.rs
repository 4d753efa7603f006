//! An EndpointSlice, packed: a large cluster's entries are most of the agent's memory.

use std::net::IpAddr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::objects::{NamedPort, named_ports};
use crate::api::{EndpointSlice, EntryTarget, SliceEntry, ip_address};
use crate::model::{Key, NodeId, WorkloadId};

#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub service: Key,
    pub ports: Box<[NamedPort]>,
    entries: Box<[Entry]>,
    /// What the entries' pod names begin with, and then the rest of each, a line apiece.
    names: Box<str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, packed)]
pub struct Entry {
    pub workload: WorkloadId,
    pub node: NodeId,
    pub address: IpAddr,
    pub state: ProducerState,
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
        let endpoints = slice.endpoints.into_iter().flatten();
        let (entries, names): (Vec<_>, Vec<_>) =
            endpoints.filter_map(|it| Entry::trim(it, key.namespace())).unzip();
        let shared = names.iter().map(String::as_str).reduce(common_prefix).unwrap_or_default();
        let rests = names.iter().map(|name| &name[shared.len()..]);
        Some(Self {
            service,
            ports: named_ports(slice.ports),
            entries: entries.into(),
            names: [shared].into_iter().chain(rests).join("\n").into(),
        })
    }

    pub fn entries(&self) -> &[Entry] {
        #[cfg(test)]
        self.entries.iter().for_each(|_| crate::testing::count_operation());
        &self.entries
    }

    /// Each entry with its pod's name, which is empty if it names none.
    pub fn named_entries(&self) -> impl Iterator<Item = (&Entry, String)> {
        let mut lines = self.names.split('\n');
        let shared = lines.next().unwrap_or_default();
        self.entries.iter().zip(lines.map(move |rest| format!("{shared}{rest}")))
    }
}

impl Entry {
    /// With its pod's name.
    fn trim(written: SliceEntry, namespace: &str) -> Option<(Self, String)> {
        let SliceEntry { addresses, conditions, target_ref, node_name } = written;
        let EntryTarget { kind, namespace: theirs, name, uid } = target_ref;
        let is_own_pod =
            kind == "Pod" && (theirs.is_empty() || theirs == namespace) && !name.is_empty();
        let state = match conditions.is_terminating() {
            _ if !is_own_pod || node_name.is_empty() => ProducerState::NotAPodOfTheNamespace,
            false if conditions.is_ready() => ProducerState::Ready,
            true if conditions.is_serving() => ProducerState::Terminating,
            _ => ProducerState::NotReady,
        };
        // Pods in files have no UID, and go by their key instead.
        let uid = if uid.is_empty() { Key::new(namespace, &name).to_string().into() } else { uid };
        let entry = Self {
            workload: WorkloadId::of(namespace, &uid),
            node: NodeId::of(&node_name),
            address: ip_address(addresses.first()?)?,
            state,
        };
        Some((entry, name.escape_debug().take(253).collect()))
    }
}

fn common_prefix<'a>(one: &'a str, other: &'a str) -> &'a str {
    let same = one.chars().zip(other.chars()).take_while(|(a, b)| a == b);
    &one[..same.map(|(character, _)| character.len_utf8()).sum()]
}
