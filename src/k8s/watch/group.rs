//! Watches of one kind that come and go, as one stream of changes. No two may select the same object.

use std::collections::HashSet;
use std::future::poll_fn;
use std::task::Poll;

use futures::StreamExt;
use futures::stream::BoxStream;

use super::{Change, Collection, Event, State};
use crate::model::Key;

pub struct Group<T, W> {
    watch: W,
    members: Vec<Member<T>>,
    /// The objects of watches that have gone. They count as deleted unless the others list them.
    orphans: HashSet<Key>,
    /// The members have changed, and no event has said yet that all have listed.
    is_unsettled: bool,
}

struct Member<T> {
    collection: Collection,
    events: BoxStream<'static, Event<T>>,
    keys: HashSet<Key>,
    has_listed: bool,
    is_failing: bool,
}

impl<T, W: Fn(Collection) -> BoxStream<'static, Event<T>>> Group<T, W> {
    pub fn new(watch: W) -> Self {
        Self { watch, members: Vec::new(), orphans: HashSet::new(), is_unsettled: true }
    }

    /// The watches of the collections that stay go on undisturbed.
    pub fn follow(&mut self, collections: Vec<Collection>) {
        let gone = self.members.extract_if(.., |member| !collections.contains(&member.collection));
        self.orphans.extend(gone.flat_map(|member| member.keys));
        for collection in collections {
            if self.members.iter().all(|member| member.collection != collection) {
                let (events, keys) = ((self.watch)(collection.clone()), HashSet::new());
                self.members.push(Member {
                    collection,
                    events,
                    keys,
                    has_listed: false,
                    is_failing: false,
                });
            }
        }
        self.is_unsettled = true;
    }

    /// Whether the events so far have given all that the collections hold.
    pub fn is_complete(&self) -> bool {
        !self.is_unsettled
    }

    pub fn is_failing(&self) -> bool {
        self.members.iter().any(|member| member.is_failing)
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Event<T> {
        loop {
            if let Some(deletions) = self.settle() {
                return if deletions.is_empty() && !self.is_empty() {
                    Event::Contact
                } else {
                    Event::Listed(deletions)
                };
            }
            let mut event = self.next_of_any().await;
            if let Event::Listed(changes) = &mut event {
                changes.extend(self.settle().into_iter().flatten());
            }
            match event {
                Event::Changed(Change { key, object: State::Deleted })
                    if self.relist_holder_of(&key) => {}
                event => return event,
            }
        }
    }

    fn settle(&mut self) -> Option<Vec<Change<T>>> {
        if !self.is_unsettled || !self.members.iter().all(|member| member.has_listed) {
            return None;
        }
        self.is_unsettled = false;
        let is_gone = |key: &Key| self.members.iter().all(|member| !member.keys.contains(key));
        let gone = std::mem::take(&mut self.orphans).into_iter().filter(is_gone);
        Some(gone.map(|key| Change { key, object: State::Deleted }).collect())
    }

    /// The member that gave it goes last, so that a busy one starves none.
    async fn next_of_any(&mut self) -> Event<T> {
        let (place, event) = poll_fn(|context| {
            let mut polls = self
                .members
                .iter_mut()
                .map(|member| member.events.poll_next_unpin(context))
                .enumerate();
            let ready = polls.find_map(|(place, poll)| {
                if let Poll::Ready(Some(event)) = poll { Some((place, event)) } else { None }
            });
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        self.members[place].note(&event);
        self.members.rotate_left(place + 1);
        event
    }

    /// An object that has moved between two watches may have come from them in either order.
    fn relist_holder_of(&mut self, key: &Key) -> bool {
        let Some(holder) = self.members.iter_mut().find(|member| member.keys.contains(key)) else {
            return false;
        };
        self.orphans.extend(holder.keys.drain());
        (holder.events, holder.has_listed) = ((self.watch)(holder.collection.clone()), false);
        self.is_unsettled = true;
        true
    }
}

impl<T> Member<T> {
    fn note(&mut self, event: &Event<T>) {
        self.is_failing = matches!(event, Event::Failed(_));
        self.has_listed |= matches!(event, Event::Listed(_));
        let changes = match event {
            Event::Listed(changes) => &changes[..],
            Event::Changed(change) => std::slice::from_ref(change),
            Event::Contact | Event::Failed(_) => &[],
        };
        for Change { key, object } in changes {
            match object {
                State::Deleted => self.keys.remove(key),
                _ => self.keys.insert(key.clone()),
            };
        }
    }
}
