//! The kinds as the API server serves them. The CRDs are generated from these types, so
//! their field comments are what `kubectl explain` prints.

mod builtin;
mod crds;
mod endpoint;
mod kind;
mod node;
mod platform;
mod policy;
mod report;
mod service_route;
mod values;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

pub use builtin::*;
pub use endpoint::*;
pub use kind::*;
pub use node::*;
pub use platform::*;
pub use policy::*;
pub use report::*;
pub use service_route::*;
pub use values::*;

use crate::model::{Key, Name};

pub const GROUP: &str = "galactic.datumapis.com";
pub const VERSION: &str = "v1alpha1";
pub const API_VERSION: &str = "galactic.datumapis.com/v1alpha1";

/// An object of any kind, for reading. Unlike kube's, it skips annotations and managed fields,
/// which are most of an object's bytes.
#[derive(Deserialize)]
pub struct Object<Spec = Option<IgnoredAny>, Status = IgnoredAny> {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Option<Status>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub uid: Name,
    pub resource_version: Name,
    pub generation: i64,
    pub labels: BTreeMap<Name, Name>,
    pub creation_timestamp: Option<Time>,
    pub owner_references: Vec<Owner>,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Deserialize)]
pub struct Owner {
    pub kind: Name,
    pub name: Name,
    pub controller: Option<bool>,
}

impl Metadata {
    /// Objects in hand-written files have no UID, and go by `namespace/name` instead.
    pub fn uid_or(&self, key: &Key) -> Name {
        if self.uid.is_empty() { key.to_string().into() } else { self.uid.clone() }
    }

    pub fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }
}

/// Decodes an object. The error names the field at fault rather than a position, since nobody sees
/// this JSON as it was sent.
pub fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, String> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(
        |error| {
            let cause = error.inner().to_string();
            let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
            format!("{}: {cause}", error.path())
        },
    )
}
