//! The store of attachments.

use std::collections::HashMap;

use super::{Attachment, Ready};
use crate::Key;
use crate::api::Name;
use crate::index::{Edit, Index};
use crate::selector::Selector;

#[derive(Default)]
pub struct Attachments {
    /// Boxed, because a hash table doubles to grow and holds both copies meanwhile.
    all: HashMap<Key, Box<Attachment>>,
    by_vpc: Index<Key, Key>,
    by_node: Index<Name, Key>,
    by_label: Index<(Name, Name), Key>,
}

impl Attachments {
    pub(super) fn set(&mut self, key: &Key, new: Option<Attachment>) -> Option<Attachment> {
        let old = self.all.remove(key).map(|old| *old);
        if let Some(old) = &old {
            self.index(Edit::Remove, old);
        }
        if let Some(new) = new {
            self.index(Edit::Add, &new);
            self.all.insert(new.key.clone(), Box::new(new));
        }
        old
    }

    fn index(&mut self, edit: Edit, attachment: &Attachment) {
        let Attachment { key, vpc, node, labels, .. } = attachment;
        self.by_vpc.edit(edit, vpc, key);
        self.by_node.edit(edit, node, key);
        labels.iter().for_each(|label| self.by_label.edit(edit, label, key));
    }

    pub fn get(&self, key: &Key) -> Option<&Attachment> {
        self.all.get(key).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Attachment> {
        self.all.values().map(Box::as_ref)
    }

    pub fn ready(&self, key: &Key) -> Option<Ready<'_>> {
        self.get(key)?.ready()
    }

    pub fn all_ready(&self) -> impl Iterator<Item = Ready<'_>> {
        self.iter().filter_map(Attachment::ready)
    }

    pub fn on<'a>(&'a self, node: &str) -> impl Iterator<Item = &'a Attachment> + use<'a> {
        self.by_node.get(node).filter_map(|key| self.get(key))
    }

    /// Every attachment that the selector matches, in this VPC and on this node if they are given,
    /// and some others. It starts from whichever index has the fewest.
    pub fn candidates(
        &self,
        selector: &Selector,
        vpc: Option<&Key>,
        node: Option<&str>,
    ) -> Vec<&Attachment> {
        let labelled =
            |labels: Vec<_>| labels.iter().map(|label| self.by_label.get(label)).collect();
        let indexes = selector.required_labels().map(labelled);
        let indexes = indexes.chain(vpc.map(|vpc| vec![self.by_vpc.get(vpc)]));
        let indexes = indexes.chain(node.map(|node| vec![self.by_node.get(node)]));
        match indexes
            .min_by_key(|lists: &Vec<_>| lists.iter().map(ExactSizeIterator::len).sum::<usize>())
        {
            Some(lists) => lists.into_iter().flatten().filter_map(|key| self.get(key)).collect(),
            None => self.iter().collect(),
        }
    }
}
