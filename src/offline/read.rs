//! From files and bytes to one JSON value for each object. Only one object at a time is ever a tree,
//! which takes ten times the room of its text.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use itertools::Itertools;
use serde::de::{Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy};

use super::tree::Tree;
use crate::api::Kind;

/// Room for 200,000 attachments, with their 20,000 policies and their BGP objects.
const MAX_BYTES: usize = 512 << 20;
/// Twice what an API server takes, since the text may be indented.
const MAX_OBJECT_BYTES: usize = 6 << 20;
const MAX_DEPTH: usize = 64;

type Visit<'a> = &'a mut dyn FnMut(Value) -> Result<(), String>;

pub fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !std::fs::metadata(path)?.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files: Vec<_> =
        path.read_dir()?.map(|entry| entry.map(|entry| entry.path())).collect::<Result<_, _>>()?;
    // One that cannot be looked at stays, so that opening it says why.
    files.retain(|file| {
        file.extension().is_some_and(|extension| {
            extension == "yaml" || extension == "yml" || extension == "json"
        }) && file.file_stem().is_some_and(|stem| stem != "kustomization")
            && !file.is_dir()
    });
    files.sort();
    if files.is_empty() {
        Err(io::Error::other("the folder holds no .yaml, .yml or .json manifest"))
    } else {
        Ok(files)
    }
}

/// Visits the objects in the input, with lists opened and empty documents left out.
pub fn objects(input: impl Read, visit: Visit<'_>) -> Result<(), String> {
    let mut text = String::new();
    let decoded = DecodeReaderBytesBuilder::new().strip_bom(true).build(input);
    let read = decoded.take(MAX_BYTES as u64 + 1).read_to_string(&mut text);
    if read.map_err(|error| format!("cannot read it as text: {error}"))? > MAX_BYTES {
        return Err(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20));
    }
    // As in kubectl, JSON is tried first: several values in a row are not valid YAML.
    let values = || serde_json::Deserializer::from_str(&text);
    match values()
        .into_iter::<IgnoredAny>()
        .enumerate()
        .find_map(|(place, value)| Some((place, value.err()?)))
    {
        None => {
            let mut documents = values().into_iter::<&RawValue>().flatten();
            return documents.try_for_each(|json| open(json.get(), None, 0, visit));
        }
        Some((2.., error)) if text.trim_start().starts_with('{') => {
            return Err(format!("the text stops being JSON: {error}"));
        }
        Some(_) => {}
    }
    let documents = yaml(text)?;
    documents.into_iter().try_for_each(|Json(json)| open(&json, None, 0, visit))
}

/// A YAML document, rewritten as JSON with its keys in order.
struct Json(String);

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        let mut json = Vec::new();
        serde_transcode::transcode(yaml, &mut serde_json::Serializer::new(&mut json))
            .map_err(D::Error::custom)?;
        json.shrink_to_fit();
        String::from_utf8(json).map(Self).map_err(D::Error::custom)
    }
}

fn yaml(text: String) -> Result<Vec<Json>, String> {
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        legacy_octal_numbers: true,
        with_snippet: false,
        // The size limit bounds these. What aliases can multiply keeps the library's own limits.
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_events: MAX_BYTES / 4,
            max_nodes: MAX_BYTES / 8,
            max_documents: MAX_BYTES / 64,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    // Each level that passes an error on adds its own position after the true one.
    serde_saphyr::from_str_multiple_with_options(&text, options)
        .map_err(|error| error.to_string().split(" at line ").take(2).join(" at line "))
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Head<'a> {
    api_version: String,
    kind: String,
    #[serde(borrow, deserialize_with = "present")]
    items: Option<&'a RawValue>,
}

/// Tells `null` from absent.
fn present<'de, D: Deserializer<'de>>(field: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(field).map(Some)
}

/// The items of a typed list, as the API server sends it, take their kind from the list.
fn open(json: &str, list: Option<&Head<'_>>, depth: usize, visit: Visit<'_>) -> Result<(), String> {
    let head: Head<'_> = json
        .starts_with('{')
        .then(|| serde_json::from_str(json).ok())
        .flatten()
        .unwrap_or_default();
    let items = head.items.map(RawValue::get).filter(|items| items.starts_with(['[', 'n']));
    if let Some(items) = items.filter(|_| head.kind.ends_with("List")) {
        if depth == MAX_DEPTH {
            return Err(format!("lists are nested past the limit of {MAX_DEPTH}"));
        }
        let items: Option<Vec<&RawValue>> =
            serde_json::from_str(items).map_err(|error| error.to_string())?;
        return items
            .into_iter()
            .flatten()
            .try_for_each(|item| open(item.get(), Some(&head), depth + 1, visit));
    }

    let mut object = if json.len() <= MAX_OBJECT_BYTES {
        serde_json::from_str::<Tree>(json).map_err(|error| error.to_string())?.0
    } else if head.kind.is_empty() || Kind::all().any(|kind| kind.name() == head.kind) {
        return Err(format!(
            "an object is larger than the limit of {} MiB",
            MAX_OBJECT_BYTES >> 20
        ));
    } else {
        json!({"apiVersion": head.api_version, "kind": head.kind})
    };
    let typed = list.and_then(|list| Some((list.kind.strip_suffix("List")?, &list.api_version)));
    if let (Some((kind, api_version)), Some(fields)) =
        (typed.filter(|typed| !typed.0.is_empty()), object.as_object_mut())
    {
        fields.entry("kind").or_insert(kind.into());
        fields.entry("apiVersion").or_insert(api_version.as_str().into());
    }
    if object.is_null() { Ok(()) } else { visit(object) }
}
