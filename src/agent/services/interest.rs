//! Which Services the routes name. A route that names a new one waits until that has been listed, so that
//! the controller never takes a Service for missing only because nobody has asked for it.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::KINDS;
use crate::api::Kind;
use crate::model::Key;
use crate::sources::{Update, pods};

/// Routes are applied in order, but after this long a revocation overtakes one that waits for a list.
const PATIENCE: Duration = Duration::from_secs(1);
/// Then an edit is applied without its Service, and so refuses its pods. The old version must not stay in force.
const GIVE_UP: Duration = Duration::from_secs(10);
/// A Service outlasts its last route, for the pods that have yet to be led elsewhere.
const LINGER: Duration = Duration::from_mins(1);

pub type Services = Arc<BTreeSet<Key>>;

#[derive(Default)]
pub struct Interest {
    /// Each with when a route was last seen to name it.
    named: HashMap<Key, Instant>,
    is_published: bool,
    wanted: watch::Sender<Services>,
    listed: BTreeMap<Kind, Services>,
    waiting: VecDeque<Waiting>,
}

struct Waiting {
    route: Key,
    service: Option<Key>,
    update: Update,
    since: Instant,
}

impl Interest {
    pub fn subscribe(&self) -> watch::Receiver<Services> {
        let mut receiver = self.wanted.subscribe();
        if self.is_published {
            receiver.mark_changed();
        }
        receiver
    }

    /// Takes the updates of one event of the routes' watch.
    pub fn hold(&mut self, updates: impl Iterator<Item = Update>) {
        let (known, since) = (self.named.len(), Instant::now());
        for update in updates {
            let Update::Pods(pods::store::Update::Route(route, new)) = &update else { continue };
            let (route, service) = (route.clone(), new.as_ref().map(|new| new.service.clone()));
            self.named.extend(service.clone().map(|service| (service, since)));
            self.waiting.push_back(Waiting { route, service, update, since });
        }
        if self.named.len() > known || !self.is_published {
            self.publish();
        }
    }

    pub fn note_listed(&mut self, kind: Kind, services: Services) {
        self.listed.insert(kind, services);
    }

    /// The updates that may be applied now. The first pass waits for any time, since it would withdraw what works.
    pub fn release(&mut self, has_started: bool) -> Vec<Update> {
        let (mut released, mut kept) = (Vec::new(), VecDeque::<Waiting>::new());
        for waiting in std::mem::take(&mut self.waiting) {
            let is_listed = |service| {
                KINDS.iter().all(|kind| {
                    self.listed.get(kind).is_some_and(|listed| listed.contains(service))
                })
            };
            let is_overdue = has_started && waiting.since.elapsed() > GIVE_UP;
            if (is_overdue || waiting.service.iter().all(is_listed))
                && kept.front().is_none_or(|first| first.since.elapsed() > PATIENCE)
            {
                kept.retain(|earlier| earlier.route != waiting.route);
                released.push(waiting.update);
            } else {
                kept.push_back(waiting);
            }
        }
        self.waiting = kept;
        released
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether a route is about to be released, as far as can be told.
    pub fn is_about_to_release(&self) -> bool {
        self.waiting.back().is_some_and(|last| last.since.elapsed() <= PATIENCE)
    }

    /// Forgets what no route has named for a while. It is due every second or so.
    pub fn tidy<'a>(&mut self, in_use: impl Iterator<Item = &'a Key>) {
        let (known, now) = (self.named.len(), Instant::now());
        let mut renew =
            |service: &Key| self.named.get_mut(service).into_iter().for_each(|seen| *seen = now);
        in_use.for_each(&mut renew);
        self.waiting.iter().flat_map(|waiting| &waiting.service).for_each(renew);
        self.named.retain(|_, seen| now - *seen < LINGER);
        if self.named.len() < known {
            self.publish();
        }
    }

    fn publish(&mut self) {
        let wanted: Services = Arc::new(self.named.keys().cloned().collect());
        for listed in self.listed.values_mut() {
            *listed = Arc::new(listed.intersection(&wanted).cloned().collect());
        }
        self.wanted.send_replace(wanted);
        self.is_published = true;
    }
}
