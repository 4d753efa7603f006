//! An EndpointSlice, packed: a large cluster's entries are most of the agent's memory.

use std::net::IpAddr;

use itertools::Itertools;
use serde::Deserialize;

use super::ProducerState;
use super::objects::{NamedPort, WrittenPort, named_ports};
use crate::Key;
use crate::api::{Metadata, Name, ip_address};
use crate::route::{NodeId, WorkloadId};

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

#[derive(Deserialize)]
pub(super) struct Written {
    metadata: Metadata,
    ports: Option<Vec<WrittenPort>>,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Endpoint {
    addresses: Vec<Name>,
    conditions: Conditions,
    target_ref: Reference,
    node_name: Name,
}

#[derive(Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    kind: Name,
    namespace: Name,
    name: Name,
    uid: Name,
}

impl Slice {
    /// A slice of no Service counts as absent.
    pub(super) fn trim(key: &Key, slice: Written) -> Option<Self> {
        let service = key.sibling(slice.metadata.labels.get("kubernetes.io/service-name")?);
        let endpoints = slice.endpoints.into_iter().flatten();
        let (entries, names): (Vec<_>, Vec<_>) =
            endpoints.filter_map(|it| it.trim(key.namespace())).unzip();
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

impl Endpoint {
    fn trim(self, namespace: &str) -> Option<(Entry, String)> {
        let Reference { kind, namespace: theirs, name, uid } = self.target_ref;
        let is_own_pod =
            kind == "Pod" && (theirs.is_empty() || theirs == namespace) && !name.is_empty();
        // Kubernetes takes an absent `ready` for true, and an absent `serving` for the same as `ready`.
        let Conditions { ready, serving, terminating } = self.conditions;
        let state = match terminating.unwrap_or(false) {
            _ if !is_own_pod || self.node_name.is_empty() => ProducerState::NotAPodOfTheNamespace,
            false if ready.unwrap_or(true) => ProducerState::Ready,
            true if serving.or(ready).unwrap_or(true) => ProducerState::Terminating,
            _ => ProducerState::NotReady,
        };
        // Pods in files have no UID, and go by their key instead.
        let uid = if uid.is_empty() { Key::new(namespace, &name).to_string().into() } else { uid };
        let entry = Entry {
            workload: WorkloadId::of(namespace, &uid),
            node: NodeId::of(&self.node_name),
            address: ip_address(self.addresses.first()?)?,
            state,
        };
        Some((entry, name.escape_debug().take(253).collect()))
    }
}

fn common_prefix<'a>(one: &'a str, other: &'a str) -> &'a str {
    let same = one.chars().zip(other.chars()).take_while(|(a, b)| a == b);
    &one[..same.map(|(character, _)| character.len_utf8()).sum()]
}
