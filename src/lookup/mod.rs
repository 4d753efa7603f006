//! From an address or a pod to its workload and service. A lookup is a local read, and never waits
//! on the API server.
//!
//! ```no_run
#![doc = include_str!("../../examples/lookup.rs")]
//! ```

mod answer;
mod catalog;
mod hosts;
pub(crate) mod http;
mod on_demand;
mod rule;
pub(crate) mod settings;
mod watched;

use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use moka::sync::Cache;
use parking_lot::RwLock;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;
use tokio::sync::{Mutex, Notify};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

pub use answer::{Answer, Identity, Kind, Query, Workload};
pub use rule::{NameRule, ParseRuleError};
pub use settings::{Settings, Source};

use crate::metrics::{Counters, encode, register};
use answer::State;
use catalog::Catalog;
use on_demand::{Lane, OnDemand};

/// How long a key's wait is remembered after the last batch that asked for it.
const WAIT_MEMORY: Duration = Duration::from_mins(10);

/// Answers lookups, from any thread. Clones share their stores, and the last to be dropped stops
/// the reading.
#[derive(Clone)]
pub struct Lookups(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    /// Without it, the source is `watch`.
    on_demand: Option<Arc<OnDemand>>,
    /// When a batch first waited for each key that is still unknown.
    waits: Cache<Query, Instant>,
    batch_timeout: Duration,
    answers: Counters<1>,
    timeouts: Counter,
    registry: Registry,
    tasks: Mutex<JoinSet<()>>,
}

/// What the background tasks fill and lookups read.
struct Shared {
    catalog: RwLock<Catalog>,
    /// Rings when an unknown key may have become known.
    progress: Notify,
}

/// An answer, and whether a read that may improve it is under way.
struct Glance {
    answer: Answer,
    is_coming: bool,
}

/// The system has no usable DNS configuration.
#[derive(Debug, thiserror::Error)]
#[error("cannot set up DNS for ServiceEntry hosts: {0}; name a server with --dns-server")]
pub struct StartError(String);

impl Lookups {
    /// Starts reading in the background, and returns at once.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn start(client: Client, settings: Settings) -> Result<Self, StartError> {
        let settings = settings.bounded();
        let (mut registry, mut tasks) = (Registry::default(), JoinSet::new());
        let catalog = RwLock::new(Catalog::new(&settings));
        let shared = Arc::new(Shared { catalog, progress: Notify::new() });
        tasks.spawn(hosts::follow(shared.clone(), hosts::resolver(settings.dns_server)?));
        let on_demand = match settings.source {
            Source::Watch => {
                tasks.spawn(watched::follow(shared.clone(), client, &settings, &mut registry));
                None
            }
            Source::OnDemand => {
                Some(OnDemand::start(shared.clone(), client, &settings, &mut registry, &mut tasks))
            }
        };
        let answers: Counters<1> =
            register(&mut registry, "serviceroute_lookups", "Answers given, by state");
        for state in State::iter() {
            answers.get_or_create(&[("state", state.into())]).inc_by(0);
        }
        Ok(Self(Arc::new(Inner {
            shared,
            on_demand,
            waits: Cache::builder()
                .max_capacity(settings.cache_size)
                .time_to_idle(WAIT_MEMORY)
                .eviction_policy(moka::policy::EvictionPolicy::lru())
                .build(),
            batch_timeout: settings.batch_timeout,
            answers,
            timeouts: register(
                &mut registry,
                "serviceroute_lookup_batch_timeouts",
                "Waits that ran out",
            ),
            registry,
            tasks: Mutex::new(tasks),
        })))
    }

    /// Answers at once, from what has been read so far.
    pub fn get(&self, query: &Query) -> Answer {
        self.count(self.glance(query, Lane::Background).answer)
    }

    /// Answers in order, after waiting for the unknown keys for one `batch_timeout` in all. A key's
    /// wait counts from the first batch that waited for it.
    pub async fn resolve(&self, queries: &[Query]) -> Vec<Answer> {
        let Inner { shared, waits, batch_timeout, .. } = &*self.0;
        // Every read is queued before any is awaited.
        let glances: Vec<_> =
            queries.iter().map(|query| self.glance(query, Lane::Waiting)).collect();
        let started = Instant::now();
        let deadline_of = |(query, glance): (&Query, &Glance)| {
            let since =
                if glance.is_coming { waits.get_with_by_ref(query, || started) } else { started };
            since + *batch_timeout
        };
        let deadlines: Vec<_> = queries.iter().zip(&glances).map(deadline_of).collect();
        let mut answers = Vec::with_capacity(queries.len());
        for ((query, mut glance), deadline) in queries.iter().zip(glances).zip(deadlines) {
            while glance.is_coming {
                let progress = shared.progress.notified();
                glance = self.glance(query, Lane::Waiting);
                if !glance.is_coming || Instant::now() >= deadline {
                    break;
                }
                if timeout_at(deadline, progress).await.is_err() {
                    self.0.timeouts.inc();
                }
            }
            if !glance.is_coming {
                waits.invalidate(query);
            }
            answers.push(self.count(glance.answer));
        }
        answers
    }

    /// Whether lookups succeed yet. It stays so through a later outage.
    pub fn is_ready(&self) -> bool {
        self.readiness().is_ok()
    }

    /// In Prometheus' text format.
    pub fn metrics(&self) -> String {
        encode(&self.0.registry)
    }

    /// Resolves if a background task ends, which none does by design. Without it the answers would
    /// go stale unnoticed.
    pub(crate) async fn broken(&self) -> String {
        format!("{:?}", self.0.tasks.lock().await.join_next().await)
    }

    fn readiness(&self) -> Result<(), String> {
        match &self.0.on_demand {
            Some(source) => source.readiness(),
            None => self.0.shared.catalog.read().readiness(),
        }
    }

    fn glance(&self, query: &Query, lane: Lane) -> Glance {
        match &self.0.on_demand {
            Some(source) => source.glance(query, lane),
            None => watched::glance(&self.0.shared, query),
        }
    }

    fn count(&self, answer: Answer) -> Answer {
        self.0.answers.get_or_create(&[("state", State::from(&answer).into())]).inc();
        answer
    }
}
