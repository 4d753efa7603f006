//! The objects that pod routes are planned from, and what each change to them affects.

mod objects;
mod route;
mod service;
mod slice;

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;

pub use objects::{Exempt, Pod, Update};
pub use route::{PortRule, ServiceRoute};
pub use service::{Service, ServicePort, SlicePort};
pub use slice::{Audience, Entry, Hint, ProducerState, Slice};

use crate::k8s::selector::{Labels, SelectorIndex};
use crate::model::index::{Edit, Index};
use crate::model::{Key, Name, Node, NodeId, WorkloadId, hash};

/// With the value `true`, it confines a namespace's pods.
pub const CONFINED: &str = "serviceroute.dev/confined";

#[derive(Default)]
pub struct Store {
    routes: HashMap<Key, Box<ServiceRoute>>,
    /// By their namespace selector, or by their pod selector if only that requires a label.
    by_namespace_labels: SelectorIndex<Key>,
    by_pod_labels: SelectorIndex<Key>,
    by_service: Index<Key, Key>,
    /// Past ones too, so that a clock which steps back crosses them again.
    deadlines: BTreeSet<(Timestamp, Key)>,
    namespaces: HashMap<Name, Labels>,
    services: HashMap<Key, Service>,
    slices: HashMap<Key, Slice>,
    slices_of: Index<Key, Key>,
    nodes: HashMap<NodeId, Arc<Node>>,
    pods: HashMap<Key, Box<Pod>>,
}

/// A pod, as far as routes select it.
#[derive(Clone, Copy)]
pub struct Consumer<'a> {
    pub namespace: &'a str,
    /// Without them, no route selects it.
    pub labels: Option<&'a Labels>,
    /// They matter only for their families. Empty if they are not known yet.
    pub addresses: &'a [IpAddr],
}

/// What an update changed, of all that plans read.
#[derive(Debug, PartialEq)]
pub enum Effect {
    /// With the Service that it led to, if it leads there no more.
    Route(Key, Option<Key>),
    /// With the labels that it had.
    Namespace(Name, Option<Labels>),
    /// Its spec, or whether it exists.
    Service(Key),
    /// The producers of a Service.
    Producers(Key),
    /// With the addresses that it had.
    Node(NodeId, Option<Arc<Node>>),
    /// With what it was.
    Pod(Key, Option<Box<Pod>>),
}

impl Store {
    pub fn apply(&mut self, update: Update) -> Vec<Effect> {
        let effect = match update {
            Update::Route(key, new) => self.set_route(key, new),
            Update::Slice(key, new) => return self.set_slice(key, new),
            Update::Namespace(key, new) => {
                let name = Name::from(key.name());
                change(&mut self.namespaces, &name, new).map(|old| Effect::Namespace(name, old))
            }
            Update::Service(key, mut new) => {
                if let Some((new, old)) = new.as_mut().zip(self.services.get(&key)) {
                    new.succeed(old);
                }
                change(&mut self.services, &key, new).map(|_| Effect::Service(key))
            }
            Update::Node(key, new) => {
                let id = NodeId::of(key.name());
                change(&mut self.nodes, &id, new).map(|old| Effect::Node(id, old))
            }
            Update::Pod(key, new) => {
                change(&mut self.pods, &key, new).map(|old| Effect::Pod(key, old))
            }
        };
        effect.into_iter().collect()
    }

    fn set_route(&mut self, key: Key, new: Option<Box<ServiceRoute>>) -> Option<Effect> {
        let old = change(&mut self.routes, &key, new.clone())?;
        let [former, current] =
            [&old, &new].map(|route| route.as_ref().map(|route| route.service.clone()));
        for (edit, route) in [(Edit::Remove, old), (Edit::Add, new)] {
            let Some(route) = route else { continue };
            self.by_service.edit(edit, &route.service, &key);
            if let Some(end) = route.valid_until {
                edit.apply(&mut self.deadlines, &(end, key.clone()));
            }
            match &route.selectors {
                Ok(selectors) if selectors.namespaces.required_labels().next().is_some() => {
                    self.by_namespace_labels.edit(edit, &selectors.namespaces, &key);
                }
                Ok(selectors) => self.by_pod_labels.edit(edit, &selectors.pods, &key),
                Err(_) => {}
            }
        }
        Some(Effect::Route(key, former.filter(|former| Some(former) != current.as_ref())))
    }

    fn set_slice(&mut self, key: Key, new: Option<Slice>) -> Vec<Effect> {
        let joins = new.as_ref().map(|slice| slice.service.clone());
        let Some(old) = change(&mut self.slices, &key, new) else { return Vec::new() };
        let leaves =
            old.map(|slice| slice.service).filter(|service| Some(service) != joins.as_ref());
        leaves.iter().for_each(|service| self.slices_of.edit(Edit::Remove, service, &key));
        joins.iter().for_each(|service| self.slices_of.edit(Edit::Add, service, &key));
        leaves.into_iter().chain(joins).map(Effect::Producers).collect()
    }

    /// The Services whose entries would change if this became the slice, and their producers in order.
    pub fn touched_by(&self, key: &Key, new: Option<&Slice>) -> (Vec<Key>, Vec<WorkloadId>) {
        let old = self.slices.get(key);
        let services = old.into_iter().chain(new).map(|slice| slice.service.clone());
        (services.dedup().collect(), Slice::differences(old, new))
    }

    pub fn route(&self, key: &Key) -> Option<&ServiceRoute> {
        self.routes.get(key).map(Box::as_ref)
    }

    pub fn routes(&self) -> impl Iterator<Item = &ServiceRoute> {
        self.routes.values().map(Box::as_ref)
    }

    /// The routes that name this Service with its namespace.
    pub fn routes_to<'a>(&'a self, service: &Key) -> impl Iterator<Item = &'a Key> + use<'a> {
        self.by_service.get(service)
    }

    /// In order of name. A pod whose namespace is not known has none.
    pub fn routes_selecting(&self, consumer: &Consumer<'_>) -> Vec<&ServiceRoute> {
        self.routes_matching(self.namespace(consumer.namespace), consumer.labels)
    }

    /// Stands for a pod, its confinement and the version of each route that selects it. Commands
    /// compare it with agents'.
    pub fn stamp_for(&self, uid: &str, consumer: &Consumer<'_>) -> u64 {
        let routes = self.routes_selecting(consumer).into_iter();
        let is_confined = self.is_confined(consumer.namespace) == Some(true);
        routes.fold(hash(&[uid.as_bytes()]) ^ u64::from(is_confined), |stamp, route| {
            stamp ^ route.stamp()
        })
    }

    pub fn routes_matching(
        &self,
        namespace: Option<&Labels>,
        pod: Option<&Labels>,
    ) -> Vec<&ServiceRoute> {
        let Some((namespace, pod)) = namespace.zip(pod) else { return Vec::new() };
        let candidates = self
            .by_namespace_labels
            .candidates(namespace)
            .chain(self.by_pod_labels.candidates(pod));
        let routes = candidates.filter_map(|key| self.route(key));
        let mut routes: Vec<_> = routes.filter(|route| route.matches(namespace, pod)).collect();
        routes.sort_by_key(|route| &route.key);
        routes
    }

    pub fn selects(&self, route: &ServiceRoute, consumer: &Consumer<'_>) -> bool {
        self.namespace(consumer.namespace)
            .zip(consumer.labels)
            .is_some_and(|(namespace, pod)| route.matches(namespace, pod))
    }

    /// The deadlines later than `time`, soonest first, each with its route.
    pub fn deadlines_after(&self, time: Timestamp) -> impl Iterator<Item = &(Timestamp, Key)> {
        self.deadlines.range((time, Key::new("", ""))..).filter(move |(at, _)| *at > time)
    }

    pub fn namespace(&self, name: &str) -> Option<&Labels> {
        self.namespaces.get(name)
    }

    /// `None` while the namespace is not known.
    pub fn is_confined(&self, namespace: &str) -> Option<bool> {
        self.namespace(namespace).map(confines)
    }

    pub fn service(&self, key: &Key) -> Option<&Service> {
        self.services.get(key)
    }

    pub fn services(&self) -> impl Iterator<Item = (&Key, &Service)> {
        self.services.iter()
    }

    pub fn slices<'a>(&'a self, service: &Key) -> impl Iterator<Item = &'a Slice> + use<'a> {
        self.slices_of.get(service).filter_map(|key| self.slices.get(key))
    }

    pub fn all_slices(&self) -> impl Iterator<Item = &Slice> {
        self.slices.values()
    }

    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(&id).map(Arc::as_ref)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().map(Arc::as_ref)
    }

    pub fn pod(&self, key: &Key) -> Option<&Pod> {
        self.pods.get(key).map(Box::as_ref)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(Box::as_ref)
    }
}

pub fn confines(namespace: &Labels) -> bool {
    namespace.get(CONFINED).is_some_and(|value| value == "true")
}

/// Returns what was there, unless that is the same.
fn change<K: Hash + Eq + Clone, V: PartialEq>(
    map: &mut HashMap<K, V>,
    key: &K,
    new: Option<V>,
) -> Option<Option<V>> {
    (map.get(key) != new.as_ref()).then(|| match new {
        Some(new) => map.insert(key.clone(), new),
        None => map.remove(key),
    })
}
