//! The trimmed objects, and the matching rules that both sources share. It does no I/O, and
//! time is an argument.

mod entries;
mod owners;
mod pods;
mod services;
mod trim;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::IpAddr;

use itertools::Itertools;
use strum::IntoEnumIterator;
use tokio::time::Instant;

pub use entries::Entries;
pub use pods::Pods;
pub use trim::{Resource, Trimmed, Trimmer};

use super::rule::Root;
use super::{Answer, Identity, Kind, NameRule, Query, Settings, Workload};
use crate::k8s::watch::Failure;
use crate::model::{Key, Name};
use owners::Owners;
use pods::{Pod, Template};
use services::Services;

pub struct Catalog {
    pub entries: Entries,
    nodes: Owners<IpAddr>,
    services: Services,
    /// By VPC identity and address.
    attachments: Owners<(Name, IpAddr)>,
    pods: Pods,
    /// How each kind's last read went, once one has ended.
    reads: HashMap<Resource, Result<(), Failure>>,
    has_listed: bool,
    pod_rule: NameRule,
    entry_rule: NameRule,
}

/// A search through kinds in order of precedence.
struct Search<'a> {
    catalog: &'a Catalog,
    /// Whether every kind so far could be read, so that a miss means something.
    is_complete: bool,
}

/// A kind's first read has not ended, and it might hold a better match than any later kind.
struct Unread;

impl Catalog {
    pub fn new(settings: &Settings) -> Self {
        Self {
            entries: Entries::default(),
            nodes: Owners::default(),
            services: Services::default(),
            attachments: Owners::default(),
            pods: Pods::new(settings.deleted_grace),
            reads: HashMap::new(),
            has_listed: false,
            pod_rule: settings.pod_name_rule.clone(),
            entry_rule: settings.service_entry_name_rule.clone(),
        }
    }

    /// Without an object, the key is absent now.
    pub fn set(&mut self, resource: Resource, key: Key, object: Option<Trimmed>, now: Instant) {
        match (resource, object) {
            (_, Some(Trimmed::Entry(entry))) => self.entries.set(&key, Some(*entry)),
            (_, Some(Trimmed::Node(addresses))) => drop(self.nodes.set(&key, addresses)),
            (_, Some(Trimmed::Service(service))) => self.services.set(&key, Some(service)),
            (_, Some(Trimmed::Slice(slice))) => self.services.set_slice(&key, Some(slice)),
            (_, Some(Trimmed::Pod(pod))) => self.pods.set(&key, Some(pod), now),
            (_, Some(Trimmed::Attachment(addresses))) => {
                drop(self.attachments.set(&key, addresses))
            }
            (Resource::ServiceEntry, None) => self.entries.set(&key, None),
            (Resource::Node, None) => drop(self.nodes.set(&key, Vec::new())),
            (Resource::Service, None) => self.services.set(&key, None),
            (Resource::EndpointSlice, None) => self.services.set_slice(&key, None),
            (Resource::Pod, None) => self.pods.set(&key, None, now),
            (Resource::Attachment, None) => drop(self.attachments.set(&key, Vec::new())),
        }
    }

    /// Before its first list, only being forbidden settles a kind. Any other failure may pass, and
    /// answers given without the kind would be wrong.
    pub fn note_read(&mut self, resource: Resource, result: Result<(), Failure>) {
        self.has_listed |= result.is_ok() && !resource.is_optional();
        if matches!(result, Ok(()) | Err(Failure::Forbidden(_)))
            || self.reads.contains_key(&resource)
        {
            self.reads.insert(resource, result);
        }
    }

    /// Whether a first read is still under way.
    pub fn is_loading(&self) -> bool {
        self.reads.len() < Resource::iter().len() || self.entries.has_untried_hosts()
    }

    /// Ready once every kind is listed or forbidden, unless nothing could be listed.
    pub fn readiness(&self) -> Result<(), String> {
        if self.has_listed && self.reads.len() == Resource::iter().len() {
            return Ok(());
        }
        let explain = |resource| match self.reads.get(&resource) {
            None => Some(format!("{resource}: not listed yet; the log shows any failure")),
            Some(result) => result.as_ref().err().map(|failure| format!("{resource}: {failure}")),
        };
        Err(Resource::iter().filter_map(explain).join("\n"))
    }

    pub fn answer(&self, query: &Query, now: Instant) -> Answer {
        self.answer_among(query, &self.pods, self.reads.get(&Resource::Pod), now)
    }

    /// The same with other pods than the catalog's own, and how reading those went.
    pub fn answer_among(
        &self,
        query: &Query,
        pods: &Pods,
        read: Option<&Result<(), Failure>>,
        now: Instant,
    ) -> Answer {
        let mut search = Search { catalog: self, is_complete: true };
        match search.run(query, pods, read, now) {
            Ok(Some(identity)) => Answer::Found(identity.into()),
            Ok(None) if search.is_complete => Answer::NotFound,
            Ok(None) | Err(Unread) => Answer::Unknown,
        }
    }
}

impl Search<'_> {
    fn run(
        &mut self,
        query: &Query,
        pods: &Pods,
        read: Option<&Result<(), Failure>>,
        now: Instant,
    ) -> Result<Option<Identity>, Unread> {
        let (pod, address) = match query {
            Query::TenantAddress(vpc, address) => {
                self.consult(Resource::Attachment)?;
                let owner = self.catalog.attachments.first(&(vpc.into(), address.to_canonical()));
                return Ok(owner.map(|key| Identity::new(Kind::VpcAttachment, key)));
            }
            Query::Address(address) => {
                let address = address.to_canonical();
                if let Some(identity) = self.ahead_of_pods(address)? {
                    return Ok(Some(identity));
                }
                (pods.at(address, now), Some(address))
            }
            Query::Pod(key) => (pods.named(key, now), None),
        };
        self.is_complete &= read.ok_or(Unread)?.is_ok();
        pod.map(|pod| self.describe(pod, address)).transpose()
    }

    fn ahead_of_pods(&mut self, address: IpAddr) -> Result<Option<Identity>, Unread> {
        let Catalog { entries, nodes, services, entry_rule, .. } = self.catalog;
        self.consult(Resource::ServiceEntry)?;
        self.is_complete &= entries.are_hosts_resolved();
        if let Some((key, fields)) = entries.at(address) {
            let display_name = Some(entry_rule.render(&[(Root::ServiceEntry, key, fields)]));
            return Ok(Some(Identity { display_name, ..Identity::new(Kind::ServiceEntry, key) }));
        }
        self.consult(Resource::Node)?;
        if let Some(key) = nodes.first(&address) {
            return Ok(Some(Identity::new(Kind::Node, key)));
        }
        self.consult(Resource::Service)?;
        Ok(services.at(address).map(|key| Identity::new(Kind::Service, key)))
    }

    fn describe(&mut self, pod: &Pod, address: Option<IpAddr>) -> Result<Identity, Unread> {
        let Catalog { services, pod_rule, .. } = self.catalog;
        let service = address
            .and_then(|address| services.listing(address, pod))
            .or_else(|| services.selecting(pod));
        self.consult(Resource::Service)?;
        if address.is_some() {
            self.consult(Resource::EndpointSlice)?;
        }
        let objects = service.iter().map(|service| (Root::Service, &service.key, &service.fields));
        let Template { labels, workload, fields } = &*pod.template;
        let objects = objects.chain([(Root::Pod, &pod.key, fields)]).collect_vec();
        Ok(Identity {
            display_name: Some(pod_rule.render(&objects)),
            labels: Some(
                labels.iter().map(|label| (label.0.to_string(), label.1.to_string())).collect(),
            ),
            node: pod.node.as_deref().map(Name::to_string),
            workload: workload
                .as_ref()
                .map(|(kind, name)| Workload { kind: kind.to_string(), name: name.to_string() }),
            service: service.map(|service| service.key.clone()),
            uid: pod.uuid.map(String::from),
            ended: Some(pod.has_ended()),
            ..Identity::new(Kind::Pod, &pod.key)
        })
    }

    fn consult(&mut self, resource: Resource) -> Result<(), Unread> {
        self.is_complete &= self.catalog.reads.get(&resource).ok_or(Unread)?.is_ok();
        Ok(())
    }
}
