//! The fields of an EndpointSlice that [`crate::api::EndpointSlice`] reads, by their numbers in
//! protobuf and their names in JSON.

use std::collections::BTreeMap;
use std::str::Utf8Chunk;

use prost::Message;
use serde::{Serialize, Serializer};

#[derive(Message, Serialize)]
pub struct Slice {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
    #[prost(message, repeated, tag = "2")]
    endpoints: Vec<Entry>,
    #[prost(message, repeated, tag = "3")]
    ports: Vec<Port>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    namespace: String,
    #[prost(string, tag = "5")]
    uid: String,
    #[prost(string, tag = "6")]
    resource_version: String,
    #[prost(btree_map = "string, string", tag = "11")]
    labels: BTreeMap<String, String>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    #[prost(string, repeated, tag = "1")]
    addresses: Vec<String>,
    #[prost(message, required, tag = "2")]
    conditions: Conditions,
    #[prost(message, required, tag = "4")]
    target_ref: Target,
    #[prost(string, tag = "6")]
    node_name: String,
    #[prost(message, optional, tag = "8")]
    hints: Option<Hints>,
}

#[derive(Message, Serialize)]
struct Conditions {
    #[prost(bool, optional, tag = "1")]
    ready: Option<bool>,
    #[prost(bool, optional, tag = "2")]
    serving: Option<bool>,
    #[prost(bool, optional, tag = "3")]
    terminating: Option<bool>,
}

/// The server validates none of these, so a tenant can store bytes that are no UTF-8.
#[derive(Message, Serialize)]
struct Target {
    #[prost(bytes, tag = "1")]
    #[serde(serialize_with = "as_text")]
    kind: Vec<u8>,
    #[prost(bytes, tag = "2")]
    #[serde(serialize_with = "as_text")]
    namespace: Vec<u8>,
    #[prost(bytes, tag = "3")]
    #[serde(serialize_with = "as_text")]
    name: Vec<u8>,
    #[prost(bytes, tag = "4")]
    #[serde(serialize_with = "as_text")]
    uid: Vec<u8>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Hints {
    #[prost(message, repeated, tag = "1")]
    for_zones: Vec<Named>,
    #[prost(message, repeated, tag = "2")]
    for_nodes: Vec<Named>,
}

#[derive(Message, Serialize)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

#[derive(Message, Serialize)]
struct Port {
    #[prost(string, optional, tag = "1")]
    name: Option<String>,
    #[prost(string, optional, tag = "2")]
    protocol: Option<String>,
    #[prost(int32, optional, tag = "3")]
    port: Option<i32>,
}

/// As in the server's JSON, each stray byte gets a replacement character of its own.
fn as_text<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    let mend =
        |chunk: Utf8Chunk<'_>| chunk.valid().to_owned() + &"\u{fffd}".repeat(chunk.invalid().len());
    serializer.serialize_str(&bytes.utf8_chunks().map(mend).collect::<String>())
}
