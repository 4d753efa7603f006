//! What every read has in common: the client, the trimming, the counting, and when to try again.

use std::time::Duration;

use kube::Client;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;
use tokio::time::Instant;
use tracing::warn;

use crate::k8s::watch::Failure;
use crate::lookup::Settings;
use crate::lookup::catalog::{Resource, Trimmer};
use crate::metrics::{Counters, register};

pub struct Fetcher {
    pub client: Client,
    pub trimmer: Trimmer,
    pub settings: Settings,
    reads: Counters<2>,
}

/// When a list was last tried, and how that went.
#[derive(Default)]
pub struct Age(Option<(Instant, Result<(), Failure>)>);

impl Fetcher {
    pub fn new(client: Client, settings: &Settings, registry: &mut Registry) -> Self {
        let reads: Counters<2> =
            register(registry, "serviceroute_lookup_reads", "Reads from the API server");
        for (resource, result) in itertools::iproduct!(Resource::iter(), ["success", "error"]) {
            reads.get_or_create(&[("kind", resource.into()), ("result", result)]).inc_by(0);
        }
        Self { client, trimmer: Trimmer(settings.clone()), settings: settings.clone(), reads }
    }

    /// Counts a read, and logs it if it failed.
    pub fn note<T>(&self, resource: Resource, result: Result<T, Failure>) -> Result<T, Failure> {
        let label = if result.is_ok() { "success" } else { "error" };
        self.reads.get_or_create(&[("kind", resource.into()), ("result", label)]).inc();
        result.inspect_err(
            |failure| warn!(kind = %resource, cause = ?failure.to_string(), "cannot read a kind"),
        )
    }
}

impl Age {
    pub fn new(result: Result<(), Failure>) -> Self {
        Self(Some((Instant::now(), result)))
    }

    /// One that failed waits a whole refresh period, however much it is missed.
    pub fn is_due(&self, max_age: Duration, settings: &Settings, now: Instant) -> bool {
        self.0.as_ref().is_none_or(|(tried, result)| {
            now >= *tried + if result.is_ok() { max_age } else { settings.refresh_after }
        })
    }

    pub fn result(&self) -> Result<(), Failure> {
        self.0.as_ref().map_or(Ok(()), |(_, result)| result.clone())
    }
}

#[cfg(test)]
#[test]
fn a_list_that_lacks_something_is_read_again_sooner_unless_it_failed() {
    let (settings, start) = (Settings::default(), Instant::now());
    let due_at = |result, max_age| {
        let age = Age(Some((start, result)));
        (0..).find(|&minute| age.is_due(max_age, &settings, start + Duration::from_mins(minute)))
    };
    assert_eq!(due_at(Ok(()), settings.refresh_after), Some(3));
    assert_eq!(due_at(Ok(()), settings.retry_not_found_after), Some(1));
    assert_eq!(
        due_at(Err(Failure::Silent(Duration::ZERO)), settings.retry_not_found_after),
        Some(3)
    );
}
