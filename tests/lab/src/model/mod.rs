//! A second opinion on the plan: random cells, and a naive planner for them. It works on raw JSON,
//! scans everything for every question, and cannot share code with the product, which this crate
//! does not depend on.

mod generator;
mod planner;
mod pod_generator;
mod pod_planner;
mod requeue;

use std::collections::BTreeMap;
use std::{env, panic};

pub use generator::{Generator, INTERFACES, NODES};
pub use planner::Planner;
pub use pod_planner::Access;
pub use requeue::{affected_by_change, affected_by_time};

use crate::objects::Object;

/// Objects by kind, namespace and name.
#[derive(Clone, Default)]
pub struct World(BTreeMap<[String; 3], Object>);

#[derive(Clone, Debug)]
pub enum Change {
    Put(Object),
    Delete(Object),
}

impl Change {
    pub fn object(&self) -> &Object {
        let (Self::Put(object) | Self::Delete(object)) = self;
        object
    }

    pub fn id(&self) -> [String; 3] {
        let object = self.object();
        [object.kind(), object.namespace(), object.name()].map(String::from)
    }
}

impl World {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Put(object) => self.0.insert(change.id(), object.clone()),
            Change::Delete(_) => self.0.remove(&change.id()),
        };
    }

    pub fn get(&self, kind: &str, namespace: &str, name: &str) -> Option<&Object> {
        self.0.get(&[kind, namespace, name].map(String::from))
    }

    /// This world's version of an object.
    pub fn version_of(&self, object: &Object) -> Option<&Object> {
        self.get(object.kind(), object.namespace(), object.name())
    }

    /// Sorted by namespace and then name.
    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Object> {
        self.0.iter().filter(move |(id, _)| id[0] == kind).map(|(_, object)| object)
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.0.values()
    }
}

/// Checks a property for seeds from 0, or for `SEEDS=FROM..TO`, and names the one that fails.
pub fn for_seeds(count: u64, property: impl Fn(u64)) {
    let seeds = env::var("SEEDS").map_or(0..count, |text| {
        let ends =
            text.split_once("..").and_then(|(from, to)| from.parse().ok().zip(to.parse().ok()));
        let (from, to) = ends.expect("SEEDS: expected a range such as 0..1000");
        from..to
    });
    for seed in seeds {
        if panic::catch_unwind(panic::AssertUnwindSafe(|| property(seed))).is_err() {
            panic!("it fails with SEEDS={seed}..{}", seed + 1);
        }
    }
}
