//! Reads what one query needs: its own pods, and the lists that all queries share.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use strum::IntoEnumIterator;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::fetch::{Age, Fetcher};
use super::pods::PodSearch;
use crate::k8s::watch::{Change, Failure, Versions};
use crate::lookup::catalog::{Pods, Resource};
use crate::lookup::{Answer, Kind, Query, Settings, Shared};

/// How long a new list of ServiceEntries waits for its hosts, before misses count as failed reads.
const HOSTS_PATIENCE: Duration = Duration::from_secs(5);

pub struct Reader {
    shared: Arc<Shared>,
    fetcher: Fetcher,
    /// Locked while it is read, so that the other lane waits for the result instead of asking too.
    lists: HashMap<Resource, Mutex<(Age, Versions)>>,
    pods: PodSearch,
}

impl Reader {
    pub fn new(shared: Arc<Shared>, fetcher: Fetcher) -> Self {
        let lists = Resource::iter().map(|resource| (resource, Mutex::default())).collect();
        Self { shared, fetcher, lists, pods: PodSearch::default() }
    }

    pub async fn probe(&self) -> Result<(), String> {
        let mut causes = Vec::new();
        for resource in [Resource::Service, Resource::Node, Resource::Pod] {
            match resource.collection().sample(1).list(&self.fetcher.client, |_, _| ()).await {
                Ok(_) => return Ok(()),
                Err(failure) => causes.push(format!("{resource}: {failure}")),
            }
        }
        Err(causes.join("\n"))
    }

    pub async fn read(&self, query: &Query) -> Answer {
        let Settings { refresh_after, retry_not_found_after, .. } = self.fetcher.settings;
        let lists: &[Resource] = match query {
            Query::Address(_) => &[
                Resource::ServiceEntry,
                Resource::Node,
                Resource::Service,
                Resource::EndpointSlice,
            ],
            Query::TenantAddress(..) => &[Resource::Attachment],
            Query::Pod(_) => &[Resource::Service],
        };
        let answer = |pods: &Pods, read| {
            self.shared.catalog.read().answer_among(query, pods, read, Instant::now())
        };
        let mut pods = Pods::default();
        self.refresh(lists, refresh_after).await;
        if let found @ Answer::Found(_) = answer(&pods, None) {
            return found;
        }
        let read = match query {
            Query::Address(address) => {
                self.pods.by_address(&self.fetcher, address.to_canonical(), &mut pods).await
            }
            Query::TenantAddress(..) => Ok(()),
            Query::Pod(key) => self.pods.by_name(&self.fetcher, key, &mut pods).await,
        };
        match answer(&pods, Some(&read)) {
            Answer::Found(identity) if identity.kind != Kind::Pod || identity.service.is_some() => {
                Answer::Found(identity)
            }
            // What is missing may be newer than the lists.
            _ => {
                self.refresh(lists, retry_not_found_after).await;
                answer(&pods, Some(&read))
            }
        }
    }

    async fn refresh(&self, resources: &[Resource], max_age: Duration) {
        for &resource in resources {
            let (age, known) = &mut *self.lists[&resource].lock().await;
            if age.is_due(max_age, &self.fetcher.settings, Instant::now()) {
                *age = Age::new(self.relist(resource, known).await);
                self.shared.catalog.write().note_read(resource, age.result());
                if resource == Resource::ServiceEntry {
                    let _ = timeout(HOSTS_PATIENCE, self.hosts_tried()).await;
                }
            }
        }
    }

    async fn hosts_tried(&self) {
        let mut progress = self.shared.progress.notified();
        while self.shared.catalog.read().entries.has_untried_hosts() {
            progress.await;
            progress = self.shared.progress.notified();
        }
    }

    /// A list that fails changes nothing.
    async fn relist(&self, resource: Resource, known: &mut Versions) -> Result<(), Failure> {
        let trim = |key: &_, json: &_| self.fetcher.trimmer.trim(resource, key, json);
        let listing = known.relist(&self.fetcher.client, &resource.collection(), trim).await;
        let changes = self.fetcher.note(resource, listing)?.changes;
        let (mut catalog, now) = (self.shared.catalog.write(), Instant::now());
        for Change { key, object } in changes {
            catalog.set(resource, key, object.present(), now);
        }
        Ok(())
    }
}
