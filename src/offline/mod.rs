//! A cluster's objects at one moment, from manifests or from a cluster.

mod cluster;
mod document;
mod merge;
mod read;
mod schema;
mod skipped;
mod tree;
mod validate;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::anyhow;
use itertools::Itertools;
use jiff::Timestamp;
use tracing::warn;

use crate::api::{Kind, PodKind};
use crate::model::{Key, Transport};
use crate::sources::attachments::store::{DEFAULT_BGP_NAMESPACE, Store};
use crate::sources::{Stores, Update};
pub use document::Plan;
use skipped::Skipped;

/// A manifest that cannot be read, or that the API server would refuse. It names the source, and
/// where they apply the object and the field.
#[derive(Debug, thiserror::Error)]
#[error("{source_name}: {cause}")]
pub struct ManifestError {
    source_name: String,
    cause: String,
}

/// The objects that a plan is made from.
#[derive(Clone)]
pub struct Snapshot {
    /// Each as JSON, which is far smaller than a parsed tree.
    objects: BTreeMap<(Kind, Key), Box<str>>,
    skipped: Skipped,
    default_namespace: String,
    bgp_namespace: String,
    transport: Transport,
}

impl Default for Snapshot {
    fn default() -> Self {
        Self::new()
    }
}

impl Snapshot {
    /// A snapshot without objects.
    pub fn new() -> Self {
        Self {
            objects: BTreeMap::new(),
            skipped: Skipped::default(),
            default_namespace: "default".into(),
            bgp_namespace: DEFAULT_BGP_NAMESPACE.into(),
            transport: Transport::default(),
        }
    }

    /// Sets the namespace for objects that name none, from now on. It starts as `default`.
    pub fn with_default_namespace(self, namespace: &str) -> Self {
        Self { default_namespace: namespace.into(), ..self }
    }

    /// Sets where the BGPRouters and BGPVRFInstances are. It starts as `galactic-system`.
    pub fn with_bgp_namespace(self, namespace: &str) -> Self {
        Self { bgp_namespace: namespace.into(), ..self }
    }

    /// Sets how policies' paths cross between nodes. It starts as SRv6.
    pub(crate) fn with_transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Adds YAML documents, JSON or a `List`, as kubectl would take them. Unrelated kinds are skipped,
    /// and a later object replaces an earlier one of its name. `source_name` is for errors, after
    /// which the snapshot is as it was.
    pub fn add_manifests(
        &mut self,
        source_name: &str,
        input: impl Read,
    ) -> Result<(), ManifestError> {
        let mut added = Self::new();
        let mut add = |mut object| {
            match validate::accept(&mut object, &self.default_namespace)? {
                Some((id, json)) => drop(added.objects.insert(id, json.as_str().into())),
                None => added.skipped.note(&object),
            }
            Ok(())
        };
        read::objects(input, &mut add)
            .map_err(|cause| ManifestError { source_name: source_name.into(), cause })?;
        self.append(added);
        Ok(())
    }

    fn append(&mut self, mut other: Self) {
        if self.objects.is_empty() {
            std::mem::swap(&mut self.objects, &mut other.objects);
        }
        self.objects.extend(other.objects);
        self.skipped.append(&mut other.skipped);
    }

    pub(crate) fn skipped(&self) -> &Skipped {
        &self.skipped
    }

    /// Adds a file, or the `.yaml`, `.yml` and `.json` files directly inside a folder, except its
    /// kustomization.
    pub fn add_path(&mut self, path: &Path) -> Result<(), ManifestError> {
        let failure = |path: &Path, cause: std::io::Error| ManifestError {
            source_name: path.display().to_string(),
            cause: cause.to_string(),
        };
        let mut added = Self::new().with_default_namespace(&self.default_namespace);
        for file in read::files(path).map_err(|cause| failure(path, cause))? {
            let input = std::fs::File::open(&file).map_err(|cause| failure(&file, cause))?;
            added.add_manifests(&file.display().to_string(), input)?;
        }
        self.append(added);
        Ok(())
    }

    /// Every policy's and every ClusterServiceRoute's verdict and routes at the given time.
    pub fn plan(&self, now: Timestamp) -> Plan {
        Plan::of(&self.stores(), now)
    }

    pub(crate) fn has(&self, kind: Kind) -> bool {
        self.objects.keys().any(|(other, _)| *other == kind)
    }

    /// The cluster as it would be after `kubectl apply` of these manifests.
    pub(crate) fn after_applying(&self, manifests: &Self) -> anyhow::Result<Self> {
        let mut after = self.clone();
        for (id @ (kind, key), json) in &manifests.objects {
            let merged = merge::apply(self.objects.get(id).map(Box::as_ref), json);
            Update::decode(*kind, key, &merged).map_err(|cause| {
                anyhow!("{kind} {key}, with the fields that applying would leave in place: {cause}")
            })?;
            after.objects.insert(id.clone(), merged.into());
        }
        Ok(after)
    }

    pub(crate) fn stores(&self) -> Stores {
        let mut store = Stores::new(Store::new(&self.bgp_namespace, self.transport));
        // Files often hold pods without their namespaces.
        let homes = self
            .objects
            .keys()
            .filter(|(kind, _)| *kind == Kind::POD)
            .map(|(_, pod)| pod.namespace());
        let bare = Box::from(r#"{"metadata": {}}"#);
        let implied: Vec<_> = homes
            .dedup()
            .map(|name| (Kind::Pods(PodKind::Namespace), Key::new("", name)))
            .collect();
        for ((kind, key), json) in implied.iter().map(|id| (id, &bare)).chain(&self.objects) {
            match Update::decode(*kind, key, json) {
                Ok(update) => store.apply(update),
                Err(error) => {
                    warn!(%kind, object = %key, ?error, "an object does not decode, and counts as absent")
                }
            }
        }
        store
    }
}
