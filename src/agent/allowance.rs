//! Bounds what is kept of one namespace's objects, so that no tenant can exhaust every agent's memory.

use std::collections::{BTreeMap, HashMap};

use crate::api::Kind;
use crate::model::key::fingerprint;
use crate::model::{Key, Name};

/// For each kind.
const ALLOWANCE: usize = 6 << 20;

/// Objects and namespaces go by their fingerprints, since there is an entry for each in the cluster.
#[derive(Default)]
pub struct Allowances {
    /// An object that is left out has none.
    weights: HashMap<u64, Option<u32>>,
    used: HashMap<u64, usize>,
    left_out: BTreeMap<(Name, Kind), usize>,
}

impl Allowances {
    /// An object that does not fit counts as absent until it next changes.
    pub fn admit(&mut self, kind: Kind, key: &Key, weight: usize) -> Result<(), String> {
        self.release(kind, key);
        if weight == 0 || !kind.is_namespaced() {
            return Ok(());
        }
        let used = self.used.entry(fingerprint((kind, key.namespace()))).or_default();
        let fits = *used + weight <= ALLOWANCE;
        self.weights.insert(fingerprint((kind, key)), fits.then_some(weight as u32));
        if !fits {
            *self.left_out.entry((key.namespace().into(), kind)).or_default() += 1;
            return Err(format!(
                "its namespace's objects of this kind would take over {} MiB",
                ALLOWANCE >> 20
            ));
        }
        *used += weight;
        Ok(())
    }

    pub fn release(&mut self, kind: Kind, key: &Key) {
        match self.weights.remove(&fingerprint((kind, key))) {
            Some(Some(weight)) => {
                let namespace = fingerprint((kind, key.namespace()));
                let left = self.used.remove(&namespace).map(|used| used - weight as usize);
                self.used.extend(left.filter(|&left| left > 0).map(|left| (namespace, left)));
            }
            Some(None) => {
                let place = (Name::from(key.namespace()), kind);
                let left = self.left_out.remove(&place).filter(|&count| count > 1);
                self.left_out.extend(left.map(|count| (place, count - 1)));
            }
            None => {}
        }
    }

    pub fn describe_left_out(&self) -> impl Iterator<Item = String> {
        self.left_out
            .iter()
            .map(|((namespace, kind), count)| format!("{count} of kind {kind} in {namespace}"))
    }
}

#[cfg(test)]
#[test]
fn a_namespace_uses_up_only_its_own_allowance_and_gets_it_back() {
    let (mut allowances, half) = (Allowances::default(), ALLOWANCE / 2);
    let mut admit =
        |namespace, name| allowances.admit(Kind::POD, &Key::new(namespace, name), half).is_ok();
    let admitted = [("a", "1"), ("a", "2"), ("a", "2"), ("a", "3"), ("b", "1")]
        .map(|(namespace, name)| admit(namespace, name));
    assert_eq!(admitted, [true, true, true, false, true]);
    assert_eq!(allowances.describe_left_out().collect::<Vec<_>>(), ["1 of kind Pod in a"]);
    allowances.release(Kind::POD, &Key::new("a", "1"));
    assert_eq!(allowances.admit(Kind::POD, &Key::new("a", "3"), half), Ok(()));
    assert_eq!(allowances.describe_left_out().count(), 0);
}
