//! Cuts each kind's JSON down to what lookups read.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use internment::ArcIntern;
use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{ApiResource, GroupVersionKind};
use serde::Deserialize;

use super::entries::Entry;
use super::pods::{Pod, Template};
use super::services::{Holder, Service, Slice};
use crate::api::{
    EndpointSlice, EntryTarget, Metadata, NodeStatus, Object, PlatformKind, PodKind, PodSpec,
    PodStatus, ip_address, parse,
};
use crate::k8s::watch::Collection;
use crate::lookup::Settings;
use crate::lookup::rule::Root;
use crate::model::key::fingerprint;
use crate::model::{Key, Name};
use crate::sources::attachments::store::Attachment;

/// The kinds that lookups read.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    strum::Display,
    strum::EnumIter,
    strum::EnumString,
    strum::IntoStaticStr,
)]
pub enum Resource {
    ServiceEntry,
    Node,
    Service,
    EndpointSlice,
    Pod,
    #[strum(serialize = "VPCAttachment")]
    Attachment,
}

pub enum Trimmed {
    Entry(Box<Entry>),
    Node(Vec<IpAddr>),
    Service(Arc<Service>),
    Slice(Slice),
    Pod(Arc<Pod>),
    /// Each address, after its VPC's identity.
    Attachment(Vec<(Name, IpAddr)>),
}

impl Resource {
    /// Whether a cluster may lack the kind.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::ServiceEntry | Self::Attachment)
    }

    pub fn collection(self) -> Collection {
        // Every Istio since 1.5 serves this version.
        let entries = GroupVersionKind::gvk("networking.istio.io", "v1beta1", "ServiceEntry");
        Collection::new(match self {
            Self::ServiceEntry => ApiResource::from_gvk_with_plural(&entries, "serviceentries"),
            Self::Node => PodKind::Node.resource(),
            Self::Service => PodKind::Service.resource(),
            Self::EndpointSlice => PodKind::Slice.resource(),
            Self::Pod => PodKind::Pod.resource(),
            Self::Attachment => PlatformKind::Attachment.resource(),
        })
        .optional(self.is_optional())
    }
}

#[derive(Clone)]
pub struct Trimmer(pub Settings);

#[derive(Default, Deserialize)]
#[serde(default)]
struct EntrySpec {
    resolution: Name,
    hosts: Vec<Name>,
    addresses: Vec<Name>,
    endpoints: Vec<EntryEndpoint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EntryEndpoint {
    address: Name,
}

impl Trimmer {
    pub fn trim(&self, resource: Resource, key: &Key, json: &str) -> Result<Trimmed, String> {
        Ok(match resource {
            Resource::ServiceEntry => Trimmed::Entry(self.entry(key, json)?.into()),
            Resource::Node => Trimmed::Node(node(parse(json)?)),
            Resource::Service => Trimmed::Service(self.service(key, json)?.into()),
            Resource::EndpointSlice => Trimmed::Slice(slice(key, parse(json)?)),
            Resource::Pod => Trimmed::Pod(self.pod(key, json)?),
            Resource::Attachment => {
                let Attachment { vpc_identity, addresses, .. } =
                    Attachment::trim(key, parse(json)?)?;
                Trimmed::Attachment(
                    addresses.iter().map(|&address| (vpc_identity.clone(), address)).collect(),
                )
            }
        })
    }

    pub fn pod(&self, key: &Key, json: &str) -> Result<Arc<Pod>, String> {
        let Object { metadata, spec, status } = parse::<Object<PodSpec, PodStatus>>(json)?;
        let status = status.unwrap_or_default();

        Ok(Arc::new(Pod {
            key: key.clone(),
            uid: fingerprint(&metadata.uid),
            uuid: metadata.uid.parse().ok(),
            node: spec.node_name.map(ArcIntern::new),
            addresses: status.addresses().filter(|_| !spec.host_network).collect(),
            addressed: status
                .addressed()
                .or(metadata.creation_timestamp)
                .map_or(0, |time| time.0.as_second().clamp(0, u32::MAX.into()) as u32),
            is_terminating: metadata.is_deleting(),
            has_terminated: status.has_finished(),
            template: ArcIntern::new(Template {
                workload: workload(&metadata),
                labels: metadata.labels.into(),
                fields: self.0.pod_name_rule.read(Root::Pod, json),
            }),
            kept_until: OnceLock::new(),
        }))
    }

    fn service(&self, key: &Key, json: &str) -> Result<Service, String> {
        let Object { spec, status, .. } =
            parse::<Object<core::ServiceSpec, core::ServiceStatus>>(json)?;
        let ingress = status.and_then(|status| status.load_balancer?.ingress).into_iter().flatten();
        let texts =
            spec.cluster_ips.into_iter().flatten().chain(ingress.filter_map(|ingress| ingress.ip));
        let selector = |labels: BTreeMap<_, _>| LabelSelector {
            match_labels: Some(labels),
            ..Default::default()
        };
        Ok(Service {
            key: key.clone(),
            addresses: texts.filter_map(|text| ip_address(&text)).collect(),
            selector: spec
                .selector
                .filter(|labels| !labels.is_empty())
                .and_then(|labels| selector(labels).try_into().ok()),
            fields: self.0.pod_name_rule.read(Root::Service, json),
        })
    }

    fn entry(&self, key: &Key, json: &str) -> Result<Entry, String> {
        let spec = parse::<Object<Option<EntrySpec>>>(json)?.spec.unwrap_or_default();
        let fields = self.0.service_entry_name_rule.read(Root::ServiceEntry, json);
        let mut entry = Entry { networks: Vec::new(), hosts: Vec::new(), fields };
        match &*spec.resolution {
            _ if self
                .0
                .ignored_service_entry_namespaces
                .iter()
                .any(|ignored| ignored == key.namespace()) => {}
            "STATIC" => {
                let texts = spec
                    .addresses
                    .iter()
                    .chain(spec.endpoints.iter().map(|endpoint| &endpoint.address));
                entry.networks = texts.filter_map(|text| network(text)).collect();
            }
            "DNS" | "DNS_ROUND_ROBIN" => {
                let names = spec.hosts.iter().map(|host| host.to_lowercase());
                entry.hosts = names.filter(|host| is_host(host)).map(Name::from).collect();
            }
            _ => {}
        }
        Ok(entry)
    }
}

fn network(text: &str) -> Option<IpNet> {
    ip_address(text).map(IpNet::from).or_else(|| Some(text.parse::<IpNet>().ok()?.trunc()))
}

fn is_host(text: &str) -> bool {
    !text.is_empty()
        && !text.contains('*')
        && hickory_resolver::proto::rr::Name::from_utf8(text).is_ok()
}

fn node(node: Object<Option<serde::de::IgnoredAny>, NodeStatus>) -> Vec<IpAddr> {
    node.status.unwrap_or_default().addresses(&["InternalIP", "ExternalIP"]).collect()
}

fn slice(key: &Key, slice: EndpointSlice) -> Slice {
    let service = slice.service(key).unwrap_or_else(|| key.sibling(""));
    let ready = slice.endpoints.into_iter().flatten().filter(|entry| entry.conditions.is_ready());
    let listed = ready.flat_map(|entry| {
        let EntryTarget { kind, namespace, name, uid } = entry.target_ref;
        let namespace = if namespace.is_empty() { key.namespace() } else { &namespace };
        let holder = match &*kind {
            "Pod" if !uid.is_empty() => Holder::of(fingerprint(uid)),
            "Pod" if !name.is_empty() => Holder::of(fingerprint(Key::new(namespace, &name))),
            _ => Holder::ANY,
        };
        entry.addresses.into_iter().filter_map(move |text| Some((ip_address(&text)?, holder)))
    });
    Slice { service, ready: listed.collect() }
}

/// Goes by how Deployments and CronJobs name what they own, which saves watching those kinds.
fn workload(pod: &Metadata) -> Option<(Name, Name)> {
    let owner = pod.owner_references.iter().min_by_key(|owner| owner.controller != Some(true))?;
    let (parent, suffix) = owner.name.rsplit_once('-').unwrap_or_default();
    // A CronJob's suffix is the minute that the run was due. A date such as 20260101 is not one.
    let is_recent_minute = || {
        let age =
            pod.creation_timestamp?.0.as_second() / 60 - i64::from(suffix.parse::<u32>().ok()?);
        Some((-60..=366 * 24 * 60).contains(&age))
    };
    Some(match &*owner.kind {
        "ReplicaSet" if pod.labels.get("pod-template-hash").is_some_and(|hash| hash == suffix) => {
            ("Deployment".into(), parent.into())
        }
        "Job" if is_recent_minute() == Some(true) => ("CronJob".into(), parent.into()),
        _ => (owner.kind.clone(), owner.name.clone()),
    })
}
