//! List-watch as a stream of changes, for any kind.
//!
//! kube's `watcher` hides what the stores' promises rest on: the bookmarks that show a quiet watch to
//! be alive, a silent connection that it replaces, and the version that it resumes from, which must be
//! checked against a restored etcd. So this uses kube's client and requests, and its own loop.

mod failure;
mod group;
mod health;
mod list;
mod page;
mod protobuf;
mod versions;

use std::time::Duration;

use futures::stream::BoxStream;
use futures::{AsyncBufReadExt, Stream, StreamExt, stream};
use kube::Client;
use kube::api::WatchParams;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep};
use tracing::warn;

pub use failure::Failure;
pub use group::Group;
pub use health::WatchHealth;
pub use list::{Collection, Head};
pub use versions::{Listing, Versions};

use crate::api::Kind;
use crate::model::Key;
use crate::model::clock::backoff;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// How long the server may take to accept a watch.
const WATCH_START: Duration = Duration::from_secs(10);
pub const DEFAULT_WATCH_TIMEOUT: Duration = Duration::from_secs(50);

pub enum Event<T> {
    /// A list is complete. These are exactly the differences from what the stream gave before.
    Listed(Vec<Change<T>>),
    Changed(Change<T>),
    /// The server showed that the watch is alive.
    Contact,
    /// Nothing is lost: the stream tries again, and catches up.
    Failed(Failure),
}

pub struct Change<T> {
    pub key: Key,
    pub object: State<T>,
}

pub enum State<T> {
    Present(T),
    Deleted,
    /// It counts as absent, and has been logged.
    Undecodable,
}

impl<T> State<T> {
    pub fn present(self) -> Option<T> {
        match self {
            Self::Present(object) => Some(object),
            Self::Deleted | Self::Undecodable => None,
        }
    }
}

/// Follows a collection forever. `decode` trims each object, so that none is ever held whole.
///
/// The server is asked to end each watch after `watch_timeout`. One that stays silent for half as
/// long again is taken for dead.
pub fn watch<T, D>(
    client: Client,
    collection: Collection,
    watch_timeout: Duration,
    decode: D,
) -> impl Stream<Item = Event<T>>
where
    D: Fn(&Key, &str) -> Result<T, String>,
{
    let watcher = Watcher {
        client,
        collection,
        decode,
        watch_timeout,
        known: Versions::default(),
        version: None,
        open: None,
        failures: 0,
        must_pause: false,
        is_version_confirmed: false,
    };
    stream::unfold(watcher, async |mut watcher| Some((watcher.next().await, watcher)))
}

struct Watcher<D> {
    client: Client,
    collection: Collection,
    decode: D,
    watch_timeout: Duration,
    known: Versions,
    /// Where to resume. Without one, the next step is a list.
    version: Option<String>,
    open: Option<OpenWatch>,
    failures: u32,
    must_pause: bool,
    /// The last list or watch gave it, and ended well. Otherwise etcd may have been restored since.
    is_version_confirmed: bool,
}

struct OpenWatch {
    lines: BoxStream<'static, std::io::Result<String>>,
    since: Instant,
}

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(rename = "type")]
    action: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl<T, D: Fn(&Key, &str) -> Result<T, String>> Watcher<D> {
    async fn next(&mut self) -> Event<T> {
        if std::mem::take(&mut self.must_pause) {
            sleep(backoff(self.failures, FIRST_RETRY, LONGEST_RETRY)).await;
        }
        let was_open = self.open.is_some();
        let step = match (self.open.take(), self.version.clone()) {
            (Some(open), _) => self.read(open).await,
            (None, Some(version)) => self.start(&version).await,
            (None, None) => self.list().await,
        };
        step.unwrap_or_else(|failure| {
            // A server that was out of reach may come back from a backup, and soon pass our version again.
            let was_out_of_reach = !was_open && failure.is_outage();
            if failure.needs_new_list() || was_out_of_reach || self.version.as_deref() == Some("") {
                self.version = None;
            }
            self.is_version_confirmed = false;
            self.failures += 1;
            self.must_pause = true;
            Event::Failed(failure)
        })
    }

    async fn list(&mut self) -> Result<Event<T>, Failure> {
        let Listing { changes, resource_version } =
            self.known.relist(&self.client, &self.collection, &self.decode).await?;
        (self.version, self.is_version_confirmed) = (Some(resource_version), true);
        Ok(Event::Listed(changes))
    }

    async fn start(&mut self, version: &str) -> Result<Event<T>, Failure> {
        if !std::mem::take(&mut self.is_version_confirmed) {
            self.collection.confirm(&self.client, version).await?;
        }
        let seconds = self.watch_timeout.as_secs().clamp(1, 290) as u32;
        let params = WatchParams {
            field_selector: self.collection.fields.clone(),
            label_selector: self.collection.labels.clone(),
            ..WatchParams::default()
        };
        let request = self.collection.requests().watch(&params.timeout(seconds), version)?;
        let lines = if self.collection.kind() == Kind::SLICE.name() {
            let answer = protobuf::watch_slices(&self.client, request);
            Failure::within(WATCH_START, answer).await??.boxed()
        } else {
            let answer = self.client.request_stream(request);
            Failure::within(WATCH_START, answer).await??.lines().boxed()
        };
        self.open = Some(OpenWatch { lines, since: Instant::now() });
        Ok(Event::Contact)
    }

    async fn read(&mut self, mut open: OpenWatch) -> Result<Event<T>, Failure> {
        let patience = self.watch_timeout.mul_f64(1.5);
        let line = match Failure::within(patience, open.lines.next()).await? {
            Some(line) => line.map_err(Failure::transport)?,
            // Reconnecting at once to a server that hangs up at once would spin.
            None if open.since.elapsed() < FIRST_RETRY => {
                return Err(Failure::Transport("the watch ended at once".into()));
            }
            None => {
                self.failures = 0;
                return Ok(Event::Contact);
            }
        };
        let Line { action, object } = serde_json::from_str(&line).map_err(Failure::transport)?;
        if action == "ERROR" {
            return Err(Failure::from_watch_error(object.get()));
        }
        let head = Head::of(object.get())?;
        (self.version, self.open, self.failures) =
            (Some(head.resource_version().into()), Some(open), 0);
        // The server sends one just before it ends a watch on time.
        self.is_version_confirmed = action == "BOOKMARK";
        let key = head.key();
        Ok(match action {
            "BOOKMARK" => Event::Contact,
            "DELETED" => {
                self.known.remove(&key);
                Event::Changed(Change { key, object: State::Deleted })
            }
            _ => {
                self.known.insert(&key, &head);
                Event::Changed(change(&self.collection, &self.decode, key, object.get()))
            }
        })
    }
}

/// Decodes one object, and logs it by name if that fails.
pub fn change<T>(
    collection: &Collection,
    decode: impl Fn(&Key, &str) -> Result<T, String>,
    key: Key,
    json: &str,
) -> Change<T> {
    let object = decode(&key, json).map(State::Present).unwrap_or_else(|error| {
        warn!(kind = collection.kind(), object = %key, ?error, "an object does not decode, and counts as absent");
        State::Undecodable
    });
    Change { key, object }
}
