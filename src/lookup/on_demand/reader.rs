//! Reads what one query needs: its own pods, and the lists that all queries share.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::warn;

use crate::Key;
use crate::lookup::catalog::{Pods, Resource, Trimmer};
use crate::lookup::{Answer, Kind, Query, Settings, Shared};
use crate::server::{Counters, register};
use crate::watch::{Change, Collection, Failure, Head, change};

/// How many pods tell whether a cluster is dual-stack.
const SAMPLE: u32 = 500;

pub struct Reader {
    shared: Arc<Shared>,
    client: Client,
    trimmer: Trimmer,
    /// Locked while it is read, so that the other lane waits for the result instead of asking too.
    lists: HashMap<Resource, Mutex<(Age, HashSet<Key>)>>,
    /// The API server finds a pod by its first address only.
    second_addresses: Mutex<(Age, SecondAddresses)>,
    /// When and why a search for pods was last forbidden.
    refusal: parking_lot::Mutex<Option<(Instant, Failure)>>,
    reads: Counters<2>,
}

#[derive(Default)]
struct SecondAddresses(HashMap<IpAddr, Vec<Key>>);

/// When a list was last tried, and how that went.
#[derive(Default)]
struct Age(Option<(Instant, Result<(), Failure>)>);

impl Age {
    /// One that failed waits a whole refresh period, however much it is missed.
    fn is_due(&self, max_age: Duration, settings: &Settings, now: Instant) -> bool {
        self.0.as_ref().is_none_or(|(tried, result)| {
            now >= *tried + if result.is_ok() { max_age } else { settings.refresh_after }
        })
    }
}

impl Reader {
    pub fn new(
        shared: Arc<Shared>,
        client: Client,
        settings: &Settings,
        registry: &mut Registry,
    ) -> Self {
        let reads: Counters<2> =
            register(registry, "serviceroute_lookup_reads", "Reads from the API server");
        for (resource, result) in itertools::iproduct!(Resource::iter(), ["success", "error"]) {
            reads.get_or_create(&[("kind", resource.into()), ("result", result)]).inc_by(0);
        }
        Self {
            shared,
            client,
            trimmer: Trimmer(settings.clone()),
            lists: Resource::iter().map(|resource| (resource, Mutex::default())).collect(),
            second_addresses: Mutex::default(),
            refusal: parking_lot::Mutex::default(),
            reads,
        }
    }

    pub async fn probe(&self) -> Result<(), String> {
        let mut causes = Vec::new();
        for resource in [Resource::Service, Resource::Node, Resource::Pod] {
            match resource.collection().sample(1).list(&self.client, |_, _| ()).await {
                Ok(_) => return Ok(()),
                Err(failure) => causes.push(format!("{resource}: {failure}")),
            }
        }
        Err(causes.join("\n"))
    }

    pub async fn read(&self, query: &Query) -> Answer {
        let Settings { refresh_after, retry_not_found_after, .. } = self.trimmer.0;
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
            Query::Address(address) => self.read_pods_at(address.to_canonical(), &mut pods).await,
            Query::TenantAddress(..) => Ok(()),
            Query::Pod(key) => self.read_pod(key, &mut pods).await,
        };
        match answer(&pods, Some(&read)) {
            Answer::Found(it) if it.kind != Kind::Pod || it.service.is_some() => Answer::Found(it),
            // What is missing may be newer than the lists.
            _ => {
                self.refresh(lists, retry_not_found_after).await;
                answer(&pods, Some(&read))
            }
        }
    }

    async fn refresh(&self, resources: &[Resource], max_age: Duration) {
        for resource in resources {
            let (age, keys) = &mut *self.lists[resource].lock().await;
            if age.is_due(max_age, &self.trimmer.0, Instant::now()) {
                let result = self.relist(*resource, keys).await;
                self.shared.catalog.write().note_read(*resource, result.clone());
                *age = Age(Some((Instant::now(), result)));
            }
        }
        while resources.contains(&Resource::ServiceEntry) {
            let progress = self.shared.progress.notified();
            if !self.shared.catalog.read().entries.has_untried_hosts() {
                break;
            }
            progress.await;
        }
    }

    /// A list that fails changes nothing.
    async fn relist(&self, resource: Resource, keys: &mut HashSet<Key>) -> Result<(), Failure> {
        let (collection, mut changes) = (resource.collection(), Vec::new());
        let trim = |key: &_, json: &_| self.trimmer.trim(resource, key, json);
        let keep =
            |head: Head<'_>, json: &str| changes.push(change(&collection, trim, head.key(), json));
        match collection.list(&self.client, keep).await {
            Err(Failure::NotServed) => {}
            result => drop(self.note(resource, result)?),
        }
        let (mut catalog, now) = (self.shared.catalog.write(), Instant::now());
        let earlier = std::mem::replace(keys, changes.iter().map(|it| it.key.clone()).collect());
        for Change { key, object } in changes {
            catalog.set(resource, key, object.present(), now);
        }
        earlier.difference(keys).for_each(|gone| catalog.set(resource, gone.clone(), None, now));
        Ok(())
    }

    async fn read_pod(&self, key: &Key, pods: &mut Pods) -> Result<(), Failure> {
        let collection = Resource::Pod.collection().in_namespace(key.namespace());
        if let Some(json) =
            self.note(Resource::Pod, collection.get(&self.client, key.name()).await)?
        {
            self.keep_pod(pods, key, &json);
        }
        Ok(())
    }

    async fn read_pods_at(&self, address: IpAddr, pods: &mut Pods) -> Result<(), Failure> {
        let holders = Resource::Pod.collection().with_fields(format!("status.podIP={address}"));
        self.list_pods(holders, |head, json| self.keep_pod(pods, &head.key(), json)).await?;
        if pods.at(address, Instant::now()).is_none() {
            for key in self.second_holders(address).await? {
                self.read_pod(&key, pods).await?;
            }
        }
        Ok(())
    }

    /// Only a dual-stack cluster pays for the list of all pods.
    async fn second_holders(&self, address: IpAddr) -> Result<Vec<Key>, Failure> {
        let (age, known) = &mut *self.second_addresses.lock().await;
        let settings = &self.trimmer.0;
        let has_family =
            known.0.keys().next().is_some_and(|other| other.is_ipv4() == address.is_ipv4());
        let max_age =
            if has_family { settings.retry_not_found_after } else { settings.refresh_after };
        if age.is_due(max_age, settings, Instant::now()) {
            let all = Resource::Pod.collection().with_fields("status.podIP!=".into());
            let result = match self.list_second_addresses(all.clone().sample(SAMPLE)).await {
                Ok(sample) if !sample.0.is_empty() => self.list_second_addresses(all).await,
                result => result,
            };
            *age = Age(Some((Instant::now(), result.map(|listed| *known = listed))));
        }
        match (known.0.get(&address), &age.0) {
            (None, Some((_, Err(failure)))) => Err(failure.clone()),
            (holders, _) => Ok(holders.cloned().unwrap_or_default()),
        }
    }

    async fn list_second_addresses(&self, pods: Collection) -> Result<SecondAddresses, Failure> {
        let mut found = SecondAddresses::default();
        let note = |head: Head<'_>, json: &str| {
            for pod in self.trimmer.pod(&head.key(), json).iter() {
                for &address in pod.addresses.iter().skip(1) {
                    found.0.entry(address).or_default().push(pod.key.clone());
                }
            }
        };
        self.list_pods(pods, note).await.map(|()| found)
    }

    /// Once that is forbidden, it is not asked again for a refresh period.
    async fn list_pods(
        &self,
        pods: Collection,
        visit: impl FnMut(Head<'_>, &str),
    ) -> Result<(), Failure> {
        let refusal = self.refusal.lock().clone();
        if let Some((_, failure)) =
            refusal.filter(|(at, _)| at.elapsed() < self.trimmer.0.refresh_after)
        {
            return Err(failure);
        }
        let result = self.note(Resource::Pod, pods.list(&self.client, visit).await);
        if let Err(failure @ Failure::Forbidden(_)) = &result {
            *self.refusal.lock() = Some((Instant::now(), failure.clone()));
        }
        result.map(drop)
    }

    fn keep_pod(&self, pods: &mut Pods, key: &Key, json: &str) {
        let trim = |key: &_, json: &_| self.trimmer.pod(key, json);
        let pod = change(&Resource::Pod.collection(), trim, key.clone(), json).object;
        pods.set(key, pod.present(), Instant::now());
    }

    fn note<T>(&self, resource: Resource, result: Result<T, Failure>) -> Result<T, Failure> {
        let label = if result.is_ok() { "success" } else { "error" };
        self.reads.get_or_create(&[("kind", resource.into()), ("result", label)]).inc();
        result.inspect_err(
            |failure| warn!(kind = %resource, cause = ?failure.to_string(), "cannot read a kind"),
        )
    }
}

#[cfg(test)]
#[test]
fn a_list_that_lacks_something_is_read_again_sooner_unless_it_failed() {
    let (settings, start) = (Settings::default(), Instant::now());
    let due_at = |result, max_age| {
        let age = Age(Some((start, result)));
        (0..).find(|&minute| age.is_due(max_age, &settings, start + Duration::from_mins(minute)))
    };
    assert_eq!(due_at(Ok(()), settings.refresh_after), Some(3));
    assert_eq!(due_at(Ok(()), settings.retry_not_found_after), Some(1));
    assert_eq!(
        due_at(Err(Failure::Silent(Duration::ZERO)), settings.retry_not_found_after),
        Some(3)
    );
}
