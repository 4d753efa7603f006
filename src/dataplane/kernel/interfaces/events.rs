//! Follows the node's links as they come, change and go.

use std::collections::HashSet;

use super::{Interfaces, report};
use crate::dataplane::{Link, LinkEvent, Via};
use crate::model::Name;

impl Interfaces {
    pub fn apply(&mut self, event: LinkEvent) -> Vec<Via> {
        let names = match event {
            LinkEvent::Changed(link) => self.update(link),
            LinkEvent::Gone(index) => self.forget(index).into_iter().collect(),
            LinkEvent::Listed(links) => self.resync(links),
            LinkEvent::Rerouted => Vec::new(),
        };
        names.into_iter().map(|name| self.via(name)).collect()
    }

    /// Returns the names that now stand for another device, or for none.
    pub(super) fn update(&mut self, link: Link) -> Vec<Name> {
        let old = self.links.insert(link.index, link.clone());
        let mut changed = Vec::new();
        if let Some(old) = old.as_ref().filter(|old| old.name != link.name) {
            changed.extend(self.unname(old));
        }
        if self.indexes.insert(link.name.clone(), link.index) != Some(link.index) {
            changed.push(link.name.clone());
        }
        let shape = |link: &Link| (link.mtu, link.bridge, link.peer);
        if old.as_ref().is_some_and(|old| shape(old) != shape(&link))
            && self.hooked.contains_key(&link.index)
        {
            report(self.hooks.register(&link, self.program(&link.name)));
        }
        if old.is_some_and(|old| old.peer != link.peer) {
            changed.push(link.name.clone());
        }
        self.hook_early(&link.name);
        self.close_if_confined(&link);
        changed
    }

    fn forget(&mut self, index: u32) -> Option<Name> {
        let link = self.links.remove(&index)?;
        self.troubled.remove(&index);
        self.confined.retain(|_, own| *own != index);
        if self.hooked.remove(&index).is_some() {
            self.hooks.remove(index);
        }
        self.unname(&link)
    }

    fn unname(&mut self, link: &Link) -> Option<Name> {
        if self.indexes.get(&link.name) != Some(&link.index) {
            return None;
        }
        self.indexes.remove(&link.name);
        self.hook_early(&link.name);
        Some(link.name.clone())
    }

    fn resync(&mut self, links: Vec<Link>) -> Vec<Name> {
        let present: HashSet<u32> = links.iter().map(|link| link.index).collect();
        let was_replaced = |index| {
            self.hooked.get(&index).is_some_and(|hooked| self.hooks.id_of(index) != Some(hooked.id))
        };
        let gone: Vec<u32> = self
            .links
            .keys()
            .copied()
            .filter(|&index| !present.contains(&index) || was_replaced(index))
            .collect();
        let mut changed: Vec<Name> =
            gone.into_iter().filter_map(|index| self.forget(index)).collect();
        changed.extend(links.into_iter().flat_map(|link| self.update(link)));
        changed
    }
}
