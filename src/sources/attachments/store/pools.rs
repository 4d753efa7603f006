//! One pool of producers for each distinct way of naming them, so that thousands of endpoints with
//! the same selector share its evaluation.

use std::collections::{BTreeSet, HashMap};

use super::{Attachment, Attachments, Ready, Selection};
use crate::k8s::selector::SelectorIndex;
use crate::model::index::{Edit, Index};
use crate::model::{Key, Name};

/// Only this many producers on each node count. A surplus is never an error.
pub const PRODUCERS_PER_NODE: usize = 16;

#[derive(Debug, Default)]
pub struct Pool {
    endpoints: BTreeSet<Key>,
    /// The ready ones.
    members: BTreeSet<Key>,
    by_node: Index<Name, Key>,
    nodes: BTreeSet<Name>,
    /// They get no new flows, but keep those that they have.
    unready: BTreeSet<Key>,
}

impl Pool {
    pub fn endpoints(&self) -> impl Iterator<Item = &Key> {
        self.endpoints.iter()
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn first(&self) -> Option<&Key> {
        self.members.first()
    }

    /// Every attachment that belongs, ready or not and however many share a node.
    pub fn belonging(&self) -> impl Iterator<Item = &Key> {
        self.members.iter().chain(&self.unready)
    }

    /// The same on one node.
    pub fn belonging_on<'a>(
        &'a self,
        node: &'a str,
        all: &'a Attachments,
    ) -> impl Iterator<Item = &'a Attachment> {
        let keys = self.by_node.get(node).chain(&self.unready);
        keys.filter_map(|key| all.get(key)).filter(move |member| member.node == node)
    }

    /// The producers on one node, in order.
    pub fn on<'a>(&'a self, node: &str) -> impl Iterator<Item = &'a Key> + use<'a> {
        self.by_node.get(node).take(PRODUCERS_PER_NODE)
    }

    /// The producers on every node, by node.
    pub fn everywhere(&self) -> impl Iterator<Item = &Key> {
        self.nodes.iter().flat_map(|node| self.on(node))
    }

    /// Whether a matching attachment is, or was until now, among the first on its node.
    pub fn counts(&self, member: Ready<'_>) -> bool {
        self.on(&member.node).filter(|&other| *other < member.key).count() < PRODUCERS_PER_NODE
    }

    fn edit(&mut self, edit: Edit, member: &Attachment) {
        if member.ready().is_none() {
            return edit.apply(&mut self.unready, &member.key);
        }
        edit.apply(&mut self.members, &member.key);
        self.by_node.edit(edit, &member.node, &member.key);
        Edit::when(self.by_node.key(&member.node).is_some()).apply(&mut self.nodes, &member.node);
    }
}

#[derive(Default)]
pub struct Pools {
    all: HashMap<Selection, Pool>,
    by_selector: SelectorIndex<Selection>,
}

impl Pools {
    pub fn get(&self, selection: &Selection) -> Option<&Pool> {
        self.all.get(selection)
    }

    /// The selections that match or name the attachment.
    pub fn matching(&self, attachment: &Attachment) -> impl Iterator<Item = Selection> {
        let selects = |selection: &&Selection| matches!(selection, Selection::Selected(selector) if selector.matches(&attachment.labels));
        let selecting = self.by_selector.candidates(&attachment.labels).filter(selects).cloned();
        selecting.chain([Selection::Named(attachment.key.clone())])
    }

    pub fn edit_producer(&mut self, edit: Edit, attachment: &Attachment) {
        for selection in self.matching(attachment).collect::<Vec<_>>() {
            if let Some(pool) = self.all.get_mut(&selection) {
                pool.edit(edit, attachment);
            }
        }
    }

    pub fn move_endpoint(
        &mut self,
        endpoint: &Key,
        old: Option<Selection>,
        new: Option<Selection>,
        all: &Attachments,
    ) {
        if old == new {
            return;
        }
        if let Some(old) = old {
            self.leave(endpoint, &old);
        }
        if let Some(new) = new {
            self.join(endpoint, new, all);
        }
    }

    fn join(&mut self, endpoint: &Key, selection: Selection, attachments: &Attachments) {
        let pool = self.all.entry(selection).or_insert_with_key(|selection| {
            let members: Vec<_> = match selection {
                Selection::Named(key) => attachments.get(key).into_iter().collect(),
                Selection::Selected(selector) => {
                    self.by_selector.edit(Edit::Add, selector, selection);
                    let candidates = attachments.candidates(selector, None, None);
                    let candidates = candidates.filter_map(|key| attachments.get(key));
                    candidates.filter(|attachment| selector.matches(&attachment.labels)).collect()
                }
            };
            let mut pool = Pool::default();
            members.into_iter().for_each(|member| pool.edit(Edit::Add, member));
            pool
        });
        pool.endpoints.insert(endpoint.clone());
    }

    fn leave(&mut self, endpoint: &Key, selection: &Selection) {
        let Some(pool) = self.all.get_mut(selection) else { return };
        pool.endpoints.remove(endpoint);
        if pool.endpoints.is_empty() {
            self.all.remove(selection);
            if let Selection::Selected(selector) = selection {
                self.by_selector.edit(Edit::Remove, selector, selection);
            }
        }
    }
}
