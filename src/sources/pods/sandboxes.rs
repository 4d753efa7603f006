//! This node's pods, from what the container runtime and the API server each say of them. The
//! runtime speaks first and knows their namespaces. The API server knows of later changes to labels.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::PathBuf;

use super::events::{Cause, requeue_pod};
use super::store::{Consumer, Pod};
use super::{HeldPod, PodSource, pod_subject};
use crate::engine::Context;
use crate::k8s::selector::Labels;
use crate::model::{Binding, Enclosure, Key, Name, Place, TenantId, WorkloadId};

/// A pod with a network namespace of its own, as the runtime reports it.
#[derive(Clone, Debug, PartialEq)]
pub struct Sandbox {
    /// The runtime's ID for it. A pod's recreated sandbox has another.
    pub id: String,
    pub key: Key,
    pub uid: Name,
    /// What it started with, until its Pod's are known. `None` if they may have changed unseen.
    pub labels: Option<Labels>,
    /// It comes from the kubelet's own files, so the API server cannot relabel it.
    pub is_static: bool,
    /// Its annotation has the runtime start no container of it without this agent.
    pub requires_agent: bool,
    pub namespace_file: PathBuf,
    pub addresses: Box<[IpAddr]>,
}

impl Sandbox {
    /// So many labels are kept only with a Pod, where they count against its namespace's allowance.
    pub fn keep(labels: Labels) -> Option<Labels> {
        const MAX_LABELS: usize = 128;
        Some(labels).filter(|labels| labels.iter().count() <= MAX_LABELS)
    }

    pub fn pod(&self) -> WorkloadId {
        WorkloadId::of(self.key.namespace(), &self.uid)
    }
}

#[derive(Default)]
pub struct Sandboxes {
    running: HashMap<WorkloadId, Sandbox>,
    /// Pods whose status may still give the addresses that they have let go of.
    stopped: BTreeSet<WorkloadId>,
    /// What each pod's status said when its sandbox started, which was of an earlier sandbox.
    outdated: HashMap<WorkloadId, Box<[IpAddr]>>,
    is_runtime_lost: bool,
    /// Running pods that started without waiting for their routes.
    unheld: BTreeSet<WorkloadId>,
    /// The pods that the API server has on this node.
    keys: HashMap<WorkloadId, Key>,
}

#[derive(Clone, PartialEq)]
pub struct LocalPod {
    pub key: Key,
    pub uid: Name,
    /// Without them, no route selects it.
    pub labels: Option<Labels>,
    pub service_account: Option<Name>,
    pub reserved_ports: Vec<u16>,
    pub binding: Binding,
}

impl LocalPod {
    pub fn is_confined(&self) -> bool {
        self.binding.enclosure.is_some_and(|enclosure| enclosure.is_confined == Some(true))
    }

    pub fn as_consumer(&self) -> Consumer<'_> {
        Consumer {
            namespace: self.key.namespace(),
            labels: self.labels.as_ref(),
            addresses: &self.binding.addresses,
        }
    }
}

fn runtime_id(pod: &Pod) -> WorkloadId {
    WorkloadId::of(pod.key.namespace(), &pod.runtime_uid)
}

impl PodSource {
    pub fn run_sandbox(&mut self, sandbox: Sandbox, cx: &mut Context) {
        let pod = sandbox.pod();
        self.disown_impostor(&sandbox);
        let outdated = self.stored_pod(pod).map(|stored| stored.addresses.clone());
        self.sandboxes.outdated.insert(pod, outdated.unwrap_or_default());
        self.sandboxes.stopped.remove(&pod);
        self.sandboxes.unheld.remove(&pod);
        self.sandboxes.running.insert(pod, sandbox);
        self.requeue_if_changed(pod, cx);
    }

    pub fn stop_sandbox(&mut self, pod: WorkloadId, id: &str, cx: &mut Context) {
        let sandboxes = &mut self.sandboxes;
        if sandboxes.running.get(&pod).is_some_and(|sandbox| sandbox.id == id) {
            sandboxes.running.remove(&pod);
            sandboxes.outdated.remove(&pod);
            sandboxes.stopped.extend(sandboxes.keys.contains_key(&pod).then_some(pod));
            self.requeue_if_changed(pod, cx);
        }
    }

    /// All that the runtime has, or with `None` that it cannot be asked.
    pub fn set_sandboxes(&mut self, all: Option<Vec<Sandbox>>, cx: &mut Context) {
        let before = self.local_pods();
        all.iter().flatten().for_each(|sandbox| self.disown_impostor(sandbox));
        let sandboxes = &mut self.sandboxes;
        sandboxes.stopped.clear();
        sandboxes.outdated.clear();
        sandboxes.is_runtime_lost = all.is_none();
        if let Some(all) = all {
            // A pod may have been relabelled and deleted since the runtime was given its labels.
            let known = std::mem::take(&mut sandboxes.running);
            for mut sandbox in all {
                if !sandbox.is_static {
                    sandbox.labels = known.get(&sandbox.pod()).and_then(|old| old.labels.clone());
                }
                sandboxes.running.insert(sandbox.pod(), sandbox);
            }
        }
        for pod in before.into_iter().chain(self.local_pods()) {
            self.forget_superseded_sandbox(pod);
            self.requeue_if_changed(pod, cx);
        }
    }

    /// Anyone may write a mirror's annotation, but only the true mirror has the sandbox's name.
    fn disown_impostor(&mut self, sandbox: &Sandbox) {
        let keys = &mut self.sandboxes.keys;
        if keys.get(&sandbox.pod()).is_some_and(|key| *key != sandbox.key) {
            keys.remove(&sandbox.pod());
            keys.extend(
                self.store
                    .pod(&sandbox.key)
                    .map(|pod| (runtime_id(pod), pod.key.clone()))
                    .filter(|(id, _)| *id == sandbox.pod()),
            );
        }
    }

    pub fn note_unheld(&mut self, pods: impl IntoIterator<Item = WorkloadId>) {
        let Sandboxes { unheld, running, .. } = &mut self.sandboxes;
        unheld.extend(pods);
        unheld.retain(|pod| running.contains_key(pod));
    }

    /// The pods that have routes and started without waiting for them, each with its UID.
    pub fn unheld(&self) -> impl Iterator<Item = (&Key, &Name)> {
        let held = self.sandboxes.unheld.iter().filter_map(|pod| self.held.get(pod));
        held.filter(|held| !held.routes.is_empty()).map(|held| (&held.pod.key, &held.pod.uid))
    }

    pub fn knows_namespace(&self, name: &str) -> bool {
        self.store.namespace(name).is_some()
    }

    /// Whether a new sandbox has all that holding it up could get it.
    pub fn is_pod_ready(&self, pod: WorkloadId, cx: &Context) -> bool {
        self.held.get(&pod).is_some_and(|held| self.knows_namespace(held.pod.key.namespace()))
            && !cx.queue.contains(&pod_subject(pod))
            && !cx.ledger.dataplane.is_hooking(pod)
    }

    /// Why a new sandbox must not start, if it must not. `is_current` says that no watch is behind.
    pub fn objection_to(&self, pod: WorkloadId, is_current: bool, cx: &Context) -> Option<String> {
        let sandbox = self.sandboxes.running.get(&pod)?;
        match self.store.is_confined(sandbox.key.namespace()) {
            Some(true) => self
                .why_unconfined(pod, cx)
                .map(|why| format!("the pod is not confined yet: {why}")),
            Some(false) if is_current => None,
            _ => sandbox.requires_agent.then(|| {
                "the agent does not know yet whether the pod's namespace is confined".into()
            }),
        }
    }

    pub(super) fn why_unconfined(&self, pod: WorkloadId, cx: &Context) -> Option<String> {
        match self.held.get(&pod).filter(|held| held.pod.is_confined() && cx.has_started) {
            Some(HeldPod { unbound: Some(why), .. }) => Some(why.to_string()),
            Some(_) if self.is_pod_ready(pod, cx) => None,
            _ => Some("its veth is still being hooked".into()),
        }
    }

    pub(super) fn index_pods(&mut self) {
        self.sandboxes.keys.clear();
        for pod in self.store.pods() {
            if let Some(id) = self.local_id(pod) {
                self.sandboxes.keys.insert(id, pod.key.clone());
            }
        }
    }

    /// `None` for a pod of another node, and for one that claims to mirror a pod of another name.
    fn local_id(&self, pod: &Pod) -> Option<WorkloadId> {
        let id = runtime_id(pod);
        let sandbox = self.sandboxes.running.get(&id).map(|sandbox| &sandbox.key);
        let owner = self.stored_pod(id).filter(|other| other.uid == other.runtime_uid);
        let rival = sandbox.or(owner.map(|owner| &owner.key));
        (pod.node == self.node && rival.is_none_or(|key| *key == pod.key)).then_some(id)
    }

    /// Those that the runtime vouches for come first, so that no other takes their veths.
    pub(super) fn local_pods(&self) -> Vec<WorkloadId> {
        let Sandboxes { running, keys, .. } = &self.sandboxes;
        running.keys().chain(keys.keys().filter(|id| !running.contains_key(id))).copied().collect()
    }

    pub(super) fn local_pod(&self, id: WorkloadId) -> Option<LocalPod> {
        let stored = self.stored_pod(id);
        let (key, uid, labels, place, addresses) = match (self.sandboxes.running.get(&id), stored) {
            (Some(sandbox), _) => {
                let labels = stored.map(|pod| &pod.labels).or(sandbox.labels.as_ref());
                // Older runtimes give no addresses.
                let is_current =
                    |addresses: &_| self.sandboxes.outdated.get(&id) != Some(addresses);
                let published = stored
                    .map(|pod| &pod.addresses)
                    .filter(|&addresses| sandbox.addresses.is_empty() && is_current(addresses));
                let place = Place::Sandbox(sandbox.namespace_file.clone());
                (&sandbox.key, &sandbox.uid, labels, place, published.unwrap_or(&sandbox.addresses))
            }
            (None, Some(pod))
                if pod.exempt.is_none()
                    && !pod.addresses.is_empty()
                    && !self.sandboxes.stopped.contains(&id) =>
            {
                let place = if pod.is_terminating {
                    Place::Ending
                } else {
                    Place::Unreported(pod.last_started)
                };
                (&pod.key, &pod.runtime_uid, Some(&pod.labels), place, &pod.addresses)
            }
            _ => return None,
        };
        let alias = stored
            .map(|pod| WorkloadId::of(key.namespace(), &pod.uid))
            .filter(|&alias| alias != id);
        let reserved_ports = self.reserved_ports([Some(id), alias]);
        let enclosure = Some(Enclosure {
            tenant: TenantId::of(key.namespace()),
            is_confined: self.store.is_confined(key.namespace()),
            has_reservations: !reserved_ports.is_empty(),
        });
        Some(LocalPod {
            key: key.clone(),
            uid: uid.clone(),
            labels: labels.cloned(),
            service_account: stored.and_then(|pod| pod.service_account.clone()),
            reserved_ports,
            binding: Binding {
                place,
                addresses: addresses.clone(),
                sid: None,
                checks_source: true,
                alias,
                enclosure,
            },
        })
    }

    pub(super) fn follow_pod(&mut self, key: &Key, old: Option<&Pod>, cx: &mut Context) {
        let is_indexed = |old: &&Pod| self.sandboxes.keys.get(&runtime_id(old)) == Some(key);
        let (old, new) =
            (old.filter(is_indexed), self.store.pod(key).and_then(|pod| self.local_id(pod)));
        let sandboxes = &mut self.sandboxes;
        if let Some((id, old)) =
            old.map(|old| (runtime_id(old), old)).filter(|(id, _)| Some(*id) != new)
        {
            sandboxes.keys.remove(&id);
            sandboxes.stopped.remove(&id);
            match sandboxes.running.get_mut(&id) {
                // A label that was taken off must not come back with the pod's deletion.
                Some(sandbox) if !sandboxes.is_runtime_lost => {
                    sandbox.labels = Sandbox::keep(old.labels.clone())
                }
                _ => drop(sandboxes.running.remove(&id)),
            }
        }
        sandboxes.keys.extend(new.map(|id| (id, key.clone())));
        for id in old.map(runtime_id).into_iter().chain(new).collect::<BTreeSet<_>>() {
            self.forget_superseded_sandbox(id);
            self.requeue_if_changed(id, cx);
        }
    }

    /// With the runtime out of reach, a pod's status is the only news of a recreated sandbox.
    fn forget_superseded_sandbox(&mut self, id: WorkloadId) {
        if self.sandboxes.is_runtime_lost
            && self.stored_pod(id).is_some_and(|pod| !pod.addresses.is_empty())
        {
            self.sandboxes.running.remove(&id);
        }
    }

    fn stored_pod(&self, id: WorkloadId) -> Option<&Pod> {
        self.store.pod(self.sandboxes.keys.get(&id)?)
    }

    fn requeue_if_changed(&mut self, id: WorkloadId, cx: &mut Context) {
        if cx.has_started && self.local_pod(id).as_ref() != self.held.get(&id).map(|held| &held.pod)
        {
            requeue_pod(id, Cause::Pod, cx);
        }
    }
}
