//! From labels to the selectors that might match them.

use std::collections::BTreeSet;

use super::{Labels, Selector, Test};
use crate::model::Name;
use crate::model::index::{Edit, Index};

/// A label key, with the value if a particular one is required.
type Anchor = (Name, Option<Name>);

/// Finds the few selectors that might match some labels without trying them all.
pub struct SelectorIndex<T> {
    anchored: Index<Anchor, T>,
    /// Those that require no label, such as `{}`. Every lookup returns them.
    unanchored: BTreeSet<T>,
}

impl<T> Default for SelectorIndex<T> {
    fn default() -> Self {
        Self { anchored: Index::default(), unanchored: BTreeSet::new() }
    }
}

impl<T: Ord + Clone> SelectorIndex<T> {
    pub fn edit(&mut self, edit: Edit, selector: &Selector, owner: &T) {
        let chosen: Vec<Anchor> = match edit {
            // The least crowded, so that a label which all selectors share does not make a scan.
            Edit::Add => {
                anchors(selector).min_by_key(|anchors| self.crowd(anchors)).unwrap_or_default()
            }
            Edit::Remove => anchors(selector).flatten().collect(),
        };
        if chosen.is_empty() {
            edit.apply(&mut self.unanchored, owner);
        }
        for anchor in &chosen {
            self.anchored.edit(edit, anchor, owner);
        }
    }

    /// The owner of every selector that matches, each once, and some that do not.
    pub fn candidates<'a>(&'a self, labels: &Labels) -> impl Iterator<Item = &'a T> {
        let anchors = labels
            .iter()
            .flat_map(|label| [(label.0.clone(), Some(label.1.clone())), (label.0.clone(), None)]);
        anchors.flat_map(|anchor| self.anchored.get(&anchor)).chain(&self.unanchored)
    }

    pub fn is_empty(&self) -> bool {
        self.unanchored.is_empty() && self.anchored.keys().next().is_none()
    }

    fn crowd(&self, anchors: &[Anchor]) -> usize {
        anchors.iter().map(|anchor| self.anchored.get(anchor).len()).sum()
    }
}

/// The ways to file a selector so that every match finds it.
fn anchors(selector: &Selector) -> impl Iterator<Item = Vec<Anchor>> {
    let with_values =
        |labels: Vec<_>| labels.into_iter().map(|(key, value)| (key, Some(value))).collect();
    let keys = selector.0.iter().filter(|requirement| requirement.test == Test::Exists);
    selector
        .required_labels()
        .map(with_values)
        .chain(keys.map(|requirement| vec![(requirement.key.clone(), None)]))
}
