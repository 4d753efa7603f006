//! The store of attachments.

use std::collections::HashMap;

use itertools::Either;

use super::{Attachment, Ready};
use crate::k8s::selector::{Label, Selector};
use crate::model::index::{Edit, Index};
use crate::model::{Key, Name};

#[derive(Default)]
pub struct Attachments {
    /// Boxed, because a hash table doubles to grow and holds both copies meanwhile.
    all: HashMap<Key, Box<Attachment>>,
    by_vpc: Index<Key, Key>,
    by_node: Index<Name, Key>,
    by_label: Index<Label, Key>,
}

impl Attachments {
    pub(super) fn set(
        &mut self,
        key: &Key,
        new: Option<Box<Attachment>>,
    ) -> Option<Box<Attachment>> {
        let old = self.all.remove(key);
        if let Some(old) = &old {
            self.index(Edit::Remove, old);
        }
        if let Some(mut new) = new {
            // A VPC's attachments share one copy of its key.
            new.vpc = self.by_vpc.key(&new.vpc).cloned().unwrap_or(new.vpc);
            self.index(Edit::Add, &new);
            self.all.insert(new.key.clone(), new);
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
    pub fn candidates<'a>(
        &'a self,
        selector: &Selector,
        vpc: Option<&Key>,
        node: Option<&str>,
    ) -> impl Iterator<Item = &'a Key> + use<'a> {
        let labelled = |labels: Vec<_>| {
            labels.into_iter().map(|label| self.by_label.get(&Label::new(label))).collect()
        };
        let indexes = selector.required_labels().map(labelled);
        let indexes = indexes.chain(vpc.map(|vpc| vec![self.by_vpc.get(vpc)]));
        let indexes = indexes.chain(node.map(|node| vec![self.by_node.get(node)]));
        let size = |lists: &Vec<_>| lists.iter().map(ExactSizeIterator::len).sum::<usize>();
        match indexes.min_by_key(size) {
            Some(lists) => Either::Left(lists.into_iter().flatten()),
            None => Either::Right(self.all.keys()),
        }
    }
}
