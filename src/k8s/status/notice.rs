//! An Event about one object.

use http::Method;
use jiff::Timestamp;
use serde_json::json;

use super::Write;
use crate::api::Kind;
use crate::model::Key;

const MAX_NOTE: usize = 1024;

pub struct Notice<'a> {
    pub kind: Kind,
    pub key: &'a Key,
    pub uid: &'a str,
    pub is_warning: bool,
    pub action: &'a str,
    pub reason: &'a str,
    pub note: &'a str,
}

impl Notice<'_> {
    pub fn event(&self, node: &str, now: Timestamp) -> Write {
        let Self { kind, key, .. } = *self;
        let cut = |text: &str, length| text[..text.floor_char_boundary(length)].to_owned();
        // Where Kubernetes keeps the Events of cluster-scoped objects.
        let namespace = if kind.is_namespaced() { key.namespace() } else { "default" };
        let body = json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"generateName": "serviceroute-"},
            "eventTime": format!("{now:.6}"),
            "type": if self.is_warning { "Warning" } else { "Normal" },
            "action": self.action,
            "reason": self.reason,
            "note": cut(self.note, MAX_NOTE),
            "reportingController": "serviceroute",
            "reportingInstance": cut(node, 128),
            "regarding": {
                "apiVersion": kind.resource().api_version,
                "kind": kind.name(),
                "namespace": key.namespace(),
                "name": key.name(),
                "uid": self.uid,
            },
        });
        Write::new(
            Method::POST,
            format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events"),
            body,
        )
    }
}
