//! The kinds in manifests that no plan reads. One of them may be a typo for one that it does.

use std::collections::BTreeSet;

use anyhow::{Context, bail};
use kube::Client;
use serde_json::Value;
use tracing::warn;

use crate::api::Kind;
use crate::k8s::watch::Failure;

#[derive(Clone, Default)]
pub struct Skipped {
    /// Each API version, with a kind.
    kinds: BTreeSet<(String, String)>,
    /// Each group, with a kind that the manifests bring a CRD for.
    defined: BTreeSet<(String, String)>,
}

impl Skipped {
    pub fn note(&mut self, object: &Value) {
        let text = |pointer| {
            object.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned()
        };
        if object["kind"] == "CustomResourceDefinition" {
            self.defined.insert((text("/spec/group"), text("/spec/names/kind")));
        }
        self.kinds.insert((text("/apiVersion"), text("/kind")));
    }

    pub fn append(&mut self, other: &mut Self) {
        self.kinds.append(&mut other.kinds);
        self.defined.append(&mut other.defined);
    }

    /// Without a cluster to ask, it can only point at what looks like a kind of ours.
    pub fn warn(&self) {
        for (api_version, written) in &self.kinds {
            let is_near = |kind: &Kind| {
                let slips =
                    strsim::osa_distance(&written.to_lowercase(), &kind.name().to_lowercase());
                slips <= 1 + kind.name().len() / 8 && group(api_version) == kind.resource().group
            };
            if let Some(meant) = Kind::all().find(is_near) {
                let meant = format!("{meant} of {}", meant.resource().api_version);
                warn!(kind = ?written, ?api_version, "objects of an unknown kind are left out; is {meant} meant?");
            }
        }
    }

    /// Fails on a kind that `kubectl apply` would fail on.
    pub async fn check(&self, client: &Client) -> anyhow::Result<()> {
        for (api_version, kind) in &self.kinds {
            if self.defined.contains(&(group(api_version).into(), kind.clone())) {
                continue;
            }
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "./-".contains(c);
            let served = match group(api_version) {
                _ if api_version.is_empty() || !api_version.chars().all(is_plain) => {
                    Ok(Default::default())
                }
                "" => client.list_core_api_resources(api_version).await,
                _ => client.list_api_group_resources(api_version).await,
            };
            match served.map_err(Failure::from) {
                Ok(list) if list.resources.iter().any(|resource| resource.kind == *kind) => {}
                Ok(_) | Err(Failure::NotServed) => {
                    bail!(
                        "the cluster has no kind {kind:?} in {api_version:?}; is it misspelt, or its CRD missing?"
                    )
                }
                Err(failure) => {
                    return Err(failure)
                        .context(format!("cannot ask for the kinds of {api_version}"));
                }
            }
        }
        Ok(())
    }
}

fn group(api_version: &str) -> &str {
    api_version.rsplit_once('/').unwrap_or_default().0
}
