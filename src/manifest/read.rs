//! From files and bytes to one JSON value for each object.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

/// Several times a `kubectl get -o yaml` of 20,000 attachments and 2,000 policies.
const MAX_BYTES: usize = 256 << 20;
const MAX_DEPTH: usize = 64;

pub fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files: Vec<_> =
        path.read_dir()?.map(|entry| entry.map(|entry| entry.path())).collect::<Result<_, _>>()?;
    files.retain(|file| {
        file.is_file()
            && file.extension().is_some_and(|it| it == "yaml" || it == "yml" || it == "json")
    });
    files.sort();
    if files.is_empty() {
        Err(io::Error::other("the folder holds no .yaml, .yml or .json file"))
    } else {
        Ok(files)
    }
}

/// The objects in the input, with lists opened and empty documents left out.
pub fn documents(input: impl Read) -> Result<Vec<Value>, String> {
    let mut text = String::new();
    let decoded = DecodeReaderBytesBuilder::new().strip_bom(true).build(input);
    let read = decoded.take(MAX_BYTES as u64 + 1).read_to_string(&mut text);
    if read.map_err(|error| format!("cannot read it as text: {error}"))? > MAX_BYTES {
        return Err(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20));
    }
    // As in kubectl, JSON is tried first: several values in a row are not valid YAML.
    let json = serde_json::Deserializer::from_str(&text).into_iter().collect();
    let documents: Vec<Value> = Result::or_else(json, |_| yaml(&text))?;
    Ok(documents.into_iter().flat_map(open_list).filter(|document| !document.is_null()).collect())
}

fn yaml(text: &str) -> Result<Vec<Value>, String> {
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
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
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| error.to_string())
}

/// The items of a typed list, as the API server sends it, take their kind from the list.
fn open_list(mut document: Value) -> Vec<Value> {
    let Some(item_kind) =
        document["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(String::from)
    else {
        return vec![document];
    };
    let mut items = match document.get_mut("items") {
        Some(Value::Array(items)) => std::mem::take(items),
        Some(Value::Null) => Vec::new(),
        _ => return vec![document],
    };
    for item in items.iter_mut().filter_map(Value::as_object_mut).filter(|_| !item_kind.is_empty())
    {
        item.entry("kind").or_insert(item_kind.as_str().into());
        item.entry("apiVersion").or_insert(document["apiVersion"].clone());
    }
    items.into_iter().flat_map(open_list).collect()
}
