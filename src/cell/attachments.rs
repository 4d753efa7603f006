//! The store of attachments. Only the ready ones are indexed.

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
        let Some(ready) = attachment.ready() else { return };
        self.by_vpc.edit(edit, &ready.vpc, &ready.key);
        self.by_node.edit(edit, &ready.node, &ready.key);
        for label in ready.labels.iter() {
            self.by_label.edit(edit, label, &ready.key);
        }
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

    pub fn ready_in<'a>(&'a self, vpc: &Key) -> impl Iterator<Item = Ready<'a>> + use<'a> {
        self.by_vpc.get(vpc).filter_map(|key| self.ready(key))
    }

    pub fn ready_on<'a>(&'a self, node: &str) -> impl Iterator<Item = Ready<'a>> + use<'a> {
        self.by_node.get(node).filter_map(|key| self.ready(key))
    }

    /// Starts from the rarest label that the selector requires, and scans only if there is none.
    pub fn ready_matching(&self, selector: &Selector) -> Vec<Ready<'_>> {
        let carriers = |labels: &Vec<_>| {
            labels.iter().map(|label| self.by_label.get(label).len()).sum::<usize>()
        };
        let matches = |ready: &Ready<'_>| selector.matches(&ready.labels);
        match selector.required_labels().min_by_key(carriers) {
            Some(labels) => {
                let keys = labels.iter().flat_map(|label| self.by_label.get(label));
                keys.filter_map(|key| self.ready(key)).filter(matches).collect()
            }
            None => self.all_ready().filter(matches).collect(),
        }
    }
}
