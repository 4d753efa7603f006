//! Fills a snapshot from whichever of the two sources' APIs a cluster serves.

use anyhow::Context;
use kube::Client;
use serde_json::Value;
use tracing::warn;

use super::Snapshot;
use crate::api::{Kind, PodKind, Workloads};
use crate::k8s::watch::{Collection, Failure};
use crate::sources::pods::store::CONFINED;

impl Snapshot {
    /// Listing every pod is costly, so a source without a policy, a route or a confined namespace is left
    /// out unless it is `required`.
    pub(crate) async fn add_cluster(
        &mut self,
        client: &Client,
        required: &[Workloads],
    ) -> anyhow::Result<()> {
        let mut unread = Vec::new();
        for source in [Workloads::Attachments, Workloads::Pods] {
            let (kinds, is_required) = (source.kinds(self.transport), required.contains(&source));
            let grants = match self.list(client, kinds[0]).await {
                Err(failure @ (Failure::NotServed | Failure::Forbidden(_))) if !is_required => {
                    unread.push((kinds[0], failure));
                    continue;
                }
                listed => listed.with_context(|| format!("cannot list {}", kinds[0]))?,
            };
            let is_in_use = is_required
                || grants > 0
                || source == Workloads::Pods && confines_any(client).await;
            for &kind in kinds[1..].iter().filter(|_| is_in_use) {
                self.list(client, kind).await.with_context(|| format!("cannot list {kind}"))?;
            }
        }
        if let [(one, first), (other, second)] = &unread[..] {
            anyhow::bail!("cannot list {one}: {first}; nor {other}: {second}");
        }
        for (kind, _) in unread.iter().filter(|(_, failure)| *failure != Failure::NotServed) {
            // The server forbids even a kind that it does not have.
            if client.list_api_group_resources(&kind.resource().api_version).await.is_ok() {
                warn!(%kind, "this account may not list a kind, so it is left out");
            }
        }
        Ok(())
    }

    /// Returns how many objects there are.
    async fn list(&mut self, client: &Client, kind: Kind) -> Result<usize, Failure> {
        let before = self.objects.len();
        let add = |head: crate::k8s::watch::Head<'_>, json: &str| {
            drop(self.objects.insert((kind, head.key()), slim(kind, json).into()))
        };
        Collection::of(kind).list(client, add).await?;
        Ok(self.objects.len() - before)
    }
}

/// An account that may not ask has no business with them.
async fn confines_any(client: &Client) -> bool {
    let confined =
        Collection::new(PodKind::Namespace.resource()).with_labels(format!("{CONFINED}=true"));
    let mut has_any = false;
    confined.list(client, |_, _| has_any = true).await.is_ok() && has_any
}

/// Pods and Nodes are many and large, and plans read little of them.
fn slim(kind: Kind, json: &str) -> String {
    let is_bulky = matches!(kind, Kind::POD | Kind::NODE);
    let Some(Ok(mut object)) = is_bulky.then(|| serde_json::from_str::<Value>(json)) else {
        return json.into();
    };
    let read: [(&str, &[&str]); 3] = [
        ("metadata", &["uid", "labels", "annotations"]),
        ("spec", &["nodeName", "hostNetwork"]),
        ("status", &["phase", "podIPs", "addresses"]),
    ];
    for (part, fields) in read {
        if let Some(Value::Object(part)) = object.get_mut(part) {
            part.retain(|field, _| fields.contains(&field.as_str()));
        }
    }
    object.to_string()
}
