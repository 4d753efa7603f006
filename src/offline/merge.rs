//! What `kubectl apply` would leave in the cluster.

use serde_json::{Value, json};

const LAST_APPLIED: &str =
    "/metadata/annotations/kubectl.kubernetes.io~1last-applied-configuration";

/// Only labels and spec, or a slice's entries, come from the manifest. The UID, generation and
/// status stay the live ones.
pub fn apply(live: Option<&str>, manifest: &str) -> String {
    let parse = |json: Option<&str>| {
        json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or(json!({}))
    };
    let applied_part = |object: Value| {
        let [spec, ports, endpoints] = ["spec", "ports", "endpoints"].map(|field| &object[field]);
        json!({"metadata": {"labels": object["metadata"]["labels"]}, "spec": spec, "ports": ports, "endpoints": endpoints})
    };
    let mut live = parse(live);
    let last = applied_part(parse(live.pointer(LAST_APPLIED).and_then(Value::as_str)));
    merge(&mut live, &last, &applied_part(parse(Some(manifest))));
    live.to_string()
}

/// A field goes if it was applied last time and is not now. Fields that others set stay.
fn merge(live: &mut Value, last: &Value, new: &Value) {
    let (Some(fields), Value::Object(_) | Value::Null) = (live.as_object_mut(), new) else {
        return *live = new.clone();
    };
    for (field, value) in
        new.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
    {
        merge(fields.entry(field).or_insert(json!({})), &last[field], value);
    }
    fields.retain(|field, _| last[field].is_null() || !new[field].is_null());
}
