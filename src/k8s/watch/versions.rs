//! Turns a new list into what changed since the last.

use std::collections::HashMap;

use kube::Client;

use super::{Change, Collection, Failure, Head, State, change};
use crate::model::Key;

/// A fingerprint of the version of each object that has been seen.
#[derive(Default)]
pub struct Versions(HashMap<Key, u64>);

pub struct Listing<T> {
    pub changes: Vec<Change<T>>,
    /// Where a watch would go on from.
    pub resource_version: String,
}

impl Versions {
    /// Decodes only what changed, and takes no note of a list that fails before its last page.
    pub async fn relist<T>(
        &mut self,
        client: &Client,
        collection: &Collection,
        decode: impl Fn(&Key, &str) -> Result<T, String>,
    ) -> Result<Listing<T>, Failure> {
        let (mut listed, mut changes) = (HashMap::new(), Vec::new());
        let resource_version = collection.list(client, |head, json| {
            // The key from before is the one that the stores share.
            let (key, fingerprint) = match self.0.get_key_value(&head.key()) {
                Some((key, &fingerprint)) => (key.clone(), Some(fingerprint)),
                None => (head.key(), None),
            };
            if fingerprint != Some(head.fingerprint()) {
                changes.push(change(collection, &decode, key.clone(), json));
            }
            listed.insert(key, head.fingerprint());
        });
        let resource_version = resource_version.await?;
        let earlier = std::mem::replace(&mut self.0, listed);
        let gone = earlier.into_keys().filter(|key| !self.0.contains_key(key));
        changes.extend(gone.map(|key| Change { key, object: State::Deleted }));
        Ok(Listing { changes, resource_version })
    }

    pub(super) fn insert(&mut self, key: &Key, head: &Head<'_>) {
        self.0.insert(key.clone(), head.fingerprint());
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.0.remove(key);
    }
}
