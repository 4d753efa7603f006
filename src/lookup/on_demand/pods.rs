//! Asks the API server for the pod with a name, or the pods with an address.

use std::net::IpAddr;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::fetch::{Age, Fetcher};
use crate::k8s::watch::{Collection, Failure, Head, change};
use crate::lookup::catalog::{Pods, Resource};
use crate::model::Key;
use crate::model::index::{Edit, Index};

/// How many pods tell whether a cluster is dual-stack.
const SAMPLE: u32 = 500;

#[derive(Default)]
pub struct PodSearch {
    /// The API server finds a pod by its first address only. These are the others: IPv6, then IPv4.
    second_addresses: [Mutex<(Age, Index<IpAddr, Key>)>; 2],
    /// Set when a list was forbidden, which is then not asked again for each address.
    refusal: parking_lot::Mutex<Age>,
}

impl PodSearch {
    pub async fn by_name(
        &self,
        fetcher: &Fetcher,
        key: &Key,
        into: &mut Pods,
    ) -> Result<(), Failure> {
        let pods = Resource::Pod.collection().in_namespace(key.namespace());
        if let Some(json) =
            fetcher.note(Resource::Pod, pods.get(&fetcher.client, key.name()).await)?
        {
            keep(fetcher, key, &json, into);
        }
        Ok(())
    }

    pub async fn by_address(
        &self,
        fetcher: &Fetcher,
        address: IpAddr,
        into: &mut Pods,
    ) -> Result<(), Failure> {
        let holders = Resource::Pod.collection().with_fields(format!("status.podIP={address}"));
        self.list(fetcher, holders, |head, json| keep(fetcher, &head.key(), json, into)).await?;
        if into.at(address, Instant::now()).is_none() {
            for key in self.second_holders(fetcher, address).await? {
                self.by_name(fetcher, &key, into).await?;
            }
        }
        Ok(())
    }

    /// Only a miss in a dual-stack cluster's second family pays for a list of all pods.
    async fn second_holders(
        &self,
        fetcher: &Fetcher,
        address: IpAddr,
    ) -> Result<Vec<Key>, Failure> {
        let (age, known) = &mut *self.second_addresses[usize::from(address.is_ipv4())].lock().await;
        let (settings, is_any) =
            (&fetcher.settings, |index: &Index<_, _>| index.keys().next().is_some());
        let max_age =
            if is_any(known) { settings.retry_not_found_after } else { settings.refresh_after };
        if age.is_due(max_age, settings, Instant::now()) {
            let all = Resource::Pod.collection().with_fields("status.podIP!=".into());
            let result = match self.index(fetcher, all.clone().sample(SAMPLE), address).await {
                Ok(sample) if is_any(&sample) => self.index(fetcher, all, address).await,
                result => result,
            };
            *age = Age::new(result.map(|listed| *known = listed));
        }
        let holders: Vec<_> = known.get(&address).cloned().collect();
        if holders.is_empty() { age.result().map(|()| holders) } else { Ok(holders) }
    }

    /// The pods' second addresses in the same family as `like`.
    async fn index(
        &self,
        fetcher: &Fetcher,
        pods: Collection,
        like: IpAddr,
    ) -> Result<Index<IpAddr, Key>, Failure> {
        let mut index = Index::default();
        let add = |head: Head<'_>, json: &str| {
            let Ok(pod) = fetcher.trimmer.pod(&head.key(), json) else { return };
            for address in
                pod.addresses.iter().skip(1).filter(|address| address.is_ipv4() == like.is_ipv4())
            {
                index.edit(Edit::Add, address, &pod.key);
            }
        };
        self.list(fetcher, pods, add).await.map(|()| index)
    }

    async fn list(
        &self,
        fetcher: &Fetcher,
        pods: Collection,
        visit: impl FnMut(Head<'_>, &str),
    ) -> Result<(), Failure> {
        if !self.refusal.lock().is_due(Duration::ZERO, &fetcher.settings, Instant::now()) {
            return self.refusal.lock().result();
        }
        let result = fetcher.note(Resource::Pod, pods.list(&fetcher.client, visit).await).map(drop);
        if matches!(result, Err(Failure::Forbidden(_))) {
            *self.refusal.lock() = Age::new(result.clone());
        }
        result
    }
}

fn keep(fetcher: &Fetcher, key: &Key, json: &str, pods: &mut Pods) {
    let trim = |key: &_, json: &_| fetcher.trimmer.pod(key, json);
    let pod = change(&Resource::Pod.collection(), trim, key.clone(), json).object;
    pods.set(key, pod.present(), Instant::now());
}
