//! The watches that cover some Services.
//!
//! Each watch is a connection. So a few Services get one each, and a new one costs only its own list. Beyond
//! those, slices share watches by their label. No selector can name two Services, so all of them are watched then.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::api::Kind;
use crate::k8s::watch::Collection;
use crate::model::{Key, Name};

const MOST_ALONE: usize = 8;
/// So many of the longest names fit in the 8 KB that proxies allow a request's line.
const NAMES_PER_SELECTOR: usize = 120;
const LABEL: &str = "kubernetes.io/service-name";

#[derive(Default)]
pub struct Scope {
    /// By name, with the one namespace in which it is wanted, or else an empty one.
    alone: BTreeMap<Name, Name>,
    /// In all namespaces.
    shared: BTreeSet<Name>,
}

impl Scope {
    /// A Service without a namespace stands for that name in each.
    pub fn cover(&mut self, services: &BTreeSet<Key>) {
        self.alone.clear();
        for service in services {
            self.alone
                .entry(service.name().into())
                .and_modify(|namespace| *namespace = Name::default())
                .or_insert(service.namespace().into());
        }
        if self.alone.len() <= MOST_ALONE {
            self.shared.clear();
        } else if self.alone.keys().filter(|&name| !self.shared.contains(name)).count() > MOST_ALONE
        {
            self.shared = self.alone.keys().cloned().collect();
        }
        self.alone.retain(|name, _| !self.shared.contains(name));
    }

    pub fn collections(&self, kind: Kind) -> Vec<Collection> {
        if kind == Kind::SERVICE && !self.shared.is_empty() {
            return vec![Collection::of(kind)];
        }
        let alone = self.alone.iter().map(|(name, namespace)| {
            let all = Collection::of(kind);
            let near = if namespace.is_empty() { all } else { all.in_namespace(namespace) };
            match kind {
                Kind::SERVICE => near.with_fields(format!("metadata.name={name}")),
                _ => near.with_labels(format!("{LABEL}={name}")),
            }
        });
        let shared = self.shared.iter().chunks(NAMES_PER_SELECTOR);
        let shared = shared.into_iter().map(|mut names| {
            Collection::of(kind).with_labels(format!("{LABEL} in ({})", names.join(",")))
        });
        alone.chain(shared).collect()
    }
}
