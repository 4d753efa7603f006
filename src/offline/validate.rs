//! Refuses what the API server would refuse, by the CRDs' own schemas and rules.

use std::collections::HashMap;

use kube::api::ObjectMeta;
use kube::core::cel::{CompiledSchema, Validator, apply_defaults, compile_schema};
use serde::Deserialize;
use serde_json::{Value, json};

use super::schema;
use crate::api::{Kind, PodKind};
use crate::k8s::selector::{is_label_key, is_label_value};
use crate::model::Key;
use crate::model::key::{is_namespace, is_subdomain};
use crate::sources::Update;

thread_local! {
    static SCHEMAS: HashMap<Kind, (Value, CompiledSchema)> =
        Kind::all()
        .filter_map(|kind| Some((kind, (kind.schema()?, compile_schema(&kind.schema()?)))))
        .collect();
    static VALIDATOR: Validator = Validator::new();
}

type Accepted = ((Kind, Key), String);

/// The object as the server would store it, or `None` if its kind is not one of ours.
pub fn accept(document: &mut Value, default_namespace: &str) -> Result<Option<Accepted>, String> {
    let name = document["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    let Some(written) = document["kind"].as_str() else {
        let subject =
            if name.is_empty() { "a document".into() } else { format!("object {name:?}") };
        return Err(format!("{subject} has no kind; is this a Kubernetes manifest?"));
    };
    if written.is_empty() || !written.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        return Err(format!("object {name:?}: kind: {written:?} cannot be the name of any kind"));
    }
    if written == "List" {
        return Err("a List has no array named items".into());
    }
    let Some(kind) = Kind::all().find(|kind| written.eq_ignore_ascii_case(kind.name())) else {
        return Ok(None);
    };
    let namespace =
        document["metadata"]["namespace"].as_str().filter(|namespace| !namespace.is_empty());
    let key = Key::new(
        if kind.is_namespaced() { namespace.unwrap_or(default_namespace) } else { "" },
        &name,
    );
    // Kubernetes' own kinds are not ours to judge, and other groups have kinds of the same names.
    if matches!(kind, Kind::Pods(_)) && !kind.is_owned() {
        if document["apiVersion"] != kind.resource().api_version || document["kind"] != kind.name()
        {
            return Ok(None);
        }
        schema::prune_nulls(document);
        let json = check_built_in(kind, &key, document)
            .map_err(|cause| format!("{kind} {key}: {cause}"))?;
        return Ok(json.map(|json| ((kind, key), json)));
    }
    check(kind, &key, document)
        .map(|json| Some(((kind, key.clone()), json)))
        .map_err(|cause| format!("{kind} {key}: {cause}"))
}

/// `None` for one that has yet to be named, as with `generateName`.
fn check_built_in(kind: Kind, key: &Key, document: &Value) -> Result<Option<String>, String> {
    if key.name().is_empty() {
        return check_common_metadata(&document["metadata"]).map(|()| None);
    }
    check_metadata(kind, key, document)?;
    let json = document.to_string();
    Update::decode(kind, key, &json).map(|_| Some(json))
}

fn check(kind: Kind, key: &Key, document: &mut Value) -> Result<String, String> {
    if document["kind"] != kind.name() {
        return Err(format!("kind: is {}, but must be written {kind}", document["kind"]));
    }
    let api_version = kind.resource().api_version;
    if document["apiVersion"] != api_version {
        return Err(format!(
            "apiVersion: is {}, but must be {api_version}",
            document["apiVersion"]
        ));
    }
    schema::prune_nulls(document);
    check_metadata(kind, key, document)?;

    // The server checks these itself, and takes no status along with an owned kind's spec.
    let mut body = document.clone();
    if let Some(body) = body.as_object_mut() {
        body.retain(|field, _| {
            !(["apiVersion", "kind", "metadata"].contains(&field.as_str())
                || field == "status" && kind.is_owned())
        });
    }
    SCHEMAS.with(|schemas| {
        let (schema, rules) = &schemas[&kind];
        schema::check(schema, &body, "")?;
        if !kind.is_owned() {
            return Ok(());
        }
        let broken = VALIDATOR.with(|validator| {
            validator.validate_compiled(rules, &apply_defaults(schema, &body), None)
        });
        let first = broken.err().and_then(|errors| errors.into_vec().into_iter().next());
        first.map_or(Ok(()), |error| Err(format!("{}: {}", error.field_path, error.message)))
    })?;

    let json = document.to_string();
    Update::decode(kind, key, &json)?;
    Ok(json)
}

fn check_metadata(kind: Kind, key: &Key, document: &Value) -> Result<(), String> {
    let metadata = &document["metadata"];
    let is_label = matches!(kind, Kind::Pods(PodKind::Namespace | PodKind::Service));
    for (field, is_valid) in [
        ("name", if is_label { is_namespace(key.name()) } else { is_subdomain(key.name()) }),
        ("namespace", !kind.is_namespaced() || is_namespace(key.namespace())),
    ] {
        match &metadata[field] {
            Value::Null if field == "name" => return Err("metadata.name: is required".into()),
            Value::Null | Value::String(_) if is_valid => {}
            value => {
                return Err(format!(
                    "metadata.{field}: {value} is not text in lower-case letters, digits and '-'"
                ));
            }
        }
    }
    check_common_metadata(metadata)
}

/// What the server asks of every kind's, when kubectl applies it.
fn check_common_metadata(metadata: &Value) -> Result<(), String> {
    const MAX_ANNOTATIONS: usize = 256 << 10;

    #[derive(Deserialize)]
    struct Described {
        metadata: Option<ObjectMeta>,
    }

    let mut unknown = None;
    let mut note =
        |path: serde_ignored::Path<'_>| unknown = Some(path.to_string().replace("?.", ""));
    let object = json!({"metadata": metadata});
    let described =
        serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&object, &mut note));
    let Described { metadata } = described.map_err(|error| error.to_string())?;
    if let Some(path) = unknown {
        return Err(format!("{}: unknown field", path.escape_debug()));
    }

    let ObjectMeta { labels, annotations, finalizers, owner_references, .. } =
        metadata.unwrap_or_default();
    let (annotations, owners) =
        (annotations.unwrap_or_default(), owner_references.unwrap_or_default());
    if let Some((key, value)) =
        labels.iter().flatten().find(|(key, value)| !is_label_key(key) || !is_label_value(value))
    {
        Err(format!("metadata.labels: {key:?}: {value:?} is not a valid label"))
    } else if let Some(key) = annotations.keys().find(|key| !is_label_key(&key.to_lowercase())) {
        Err(format!("metadata.annotations: {key:?} is not a valid key"))
    } else if annotations.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
        > MAX_ANNOTATIONS
    {
        Err("metadata.annotations: they may hold 256 KiB in all".into())
    } else if let Some(name) = finalizers.iter().flatten().find(|name| !is_label_key(name)) {
        Err(format!("metadata.finalizers: {name:?} is not a valid name"))
    } else if owners.iter().any(|owner| {
        [&owner.api_version, &owner.kind, &owner.name, &owner.uid].contains(&&String::new())
    }) {
        Err("metadata.ownerReferences: each needs apiVersion, kind, name and uid".into())
    } else {
        Ok(())
    }
}
