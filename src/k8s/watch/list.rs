//! Paged lists with deadlines.

use std::borrow::Cow;

use kube::api::{ApiResource, DynamicObject, GetParams, ListParams};
use kube::core::Request;
use kube::{Client, Resource};
use serde::Deserialize;

use super::Failure;
use super::page::{self, PATIENCE};
use crate::api::Kind;
use crate::model::Key;
use crate::model::key::fingerprint;

/// The server compresses only a page of over 128 KB.
const PAGE_SIZE: u32 = 400;
/// Their objects are several times the usual size, and a connection keeps a buffer to suit its largest page.
const LARGE_KINDS: [&str; 2] = ["EndpointSlice", "Node"];

/// The objects of one kind, across the cluster unless narrowed.
#[derive(Clone, PartialEq)]
pub struct Collection {
    resource: ApiResource,
    namespace: Option<String>,
    pub(super) fields: Option<String>,
    pub(super) labels: Option<String>,
    sample: Option<u32>,
    is_optional: bool,
}

/// What identifies an object and its version, read without decoding the rest.
#[derive(Deserialize)]
pub struct Head<'a> {
    #[serde(borrow)]
    metadata: Identity<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Identity<'a> {
    #[serde(borrow)]
    namespace: Cow<'a, str>,
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    uid: Cow<'a, str>,
    #[serde(borrow)]
    resource_version: Cow<'a, str>,
}

impl<'a> Head<'a> {
    pub fn of(json: &'a str) -> Result<Self, Failure> {
        serde_json::from_str(json).map_err(Failure::transport)
    }

    pub fn key(&self) -> Key {
        Key::new(&self.metadata.namespace, &self.metadata.name)
    }

    pub fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }

    pub(super) fn fingerprint(&self) -> u64 {
        fingerprint((&self.metadata.uid, &self.metadata.resource_version))
    }
}

impl Collection {
    pub fn new(resource: ApiResource) -> Self {
        Self {
            resource,
            namespace: None,
            fields: None,
            labels: None,
            sample: None,
            is_optional: false,
        }
    }

    pub fn of(kind: Kind) -> Self {
        Self::new(kind.resource())
    }

    pub fn in_namespace(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    pub fn with_fields(self, selector: String) -> Self {
        Self { fields: Some(selector), ..self }
    }

    pub fn with_labels(self, selector: String) -> Self {
        Self { labels: Some(selector), ..self }
    }

    /// Ends lists after one page of this many objects.
    pub fn sample(self, size: u32) -> Self {
        Self { sample: Some(size), ..self }
    }

    /// An optional kind that is not served lists as empty.
    pub fn optional(self, is_optional: bool) -> Self {
        Self { is_optional, ..self }
    }

    pub fn kind(&self) -> &str {
        &self.resource.kind
    }

    pub fn path(&self) -> String {
        DynamicObject::url_path(&self.resource, self.namespace.as_deref())
    }

    pub(super) fn requests(&self) -> Request {
        Request::new(self.path())
    }

    /// One object's JSON, if it exists.
    pub async fn get(&self, client: &Client, name: &str) -> Result<Option<String>, Failure> {
        match fetch(client, self.requests().get(name, &GetParams::default())?).await {
            Err(Failure::NotServed) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Fails if the server has never reached this version. It would accept a watch from it all the
    /// same, and stay silent.
    pub(super) async fn confirm(&self, client: &Client, version: &str) -> Result<(), Failure> {
        // Any one object will do, unless the account may see only some of a namespace's.
        let field_selector = self.fields.clone().filter(|_| self.namespace.is_some());
        let params = ListParams { field_selector, ..ListParams::default().limit(1) };
        let page = fetch(client, self.requests().list(&params)?).await?;
        match [Head::of(&page)?.resource_version(), version].map(str::parse::<u64>) {
            [Ok(latest), Ok(ours)] if latest < ours => {
                Err(Failure::Expired("the server's versions went back; was etcd restored?".into()))
            }
            _ => Ok(()),
        }
    }

    /// Shows each object's JSON to `visit`, and returns the version to watch from.
    pub async fn list(
        &self,
        client: &Client,
        mut visit: impl FnMut(Head<'_>, &str),
    ) -> Result<String, Failure> {
        let page_size = if LARGE_KINDS.contains(&self.kind()) { PAGE_SIZE / 5 } else { PAGE_SIZE };
        let mut params = ListParams {
            field_selector: self.fields.clone(),
            label_selector: self.labels.clone(),
            ..ListParams::default().limit(self.sample.unwrap_or(page_size))
        };
        loop {
            let answer = client.request_stream(self.requests().list(&params)?);
            let body = match Failure::within(PATIENCE, answer).await?.map_err(Failure::from) {
                Err(Failure::NotServed) if self.is_optional => return Ok(String::new()),
                result => Box::pin(result?),
            };
            let position =
                page::read(body, |json| Head::of(json).map(|head| visit(head, json))).await?;
            if position.next_page.is_empty() || self.sample.is_some() {
                return Ok(position.resource_version);
            }
            params.continue_token = Some(position.next_page);
        }
    }
}

async fn fetch(client: &Client, request: http::Request<Vec<u8>>) -> Result<String, Failure> {
    Ok(Failure::within(PATIENCE, client.request_text(request)).await??)
}
