//! What can be set, and its defaults.

use std::net::SocketAddr;
use std::time::Duration;

use super::NameRule;

pub const POD_NAME_RULE: &str = "${pod.metadata.labels.(service.istio.io/canonical-name),\
    service.metadata.name,pod.metadata.name}.${pod.metadata.namespace}";
pub const SERVICE_ENTRY_NAME_RULE: &str =
    "${serviceEntry.metadata.name}.${serviceEntry.metadata.namespace}";

/// Where lookups get their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Source {
    /// Lists and watches everything, and keeps what lookups read.
    Watch,
    /// Reads in the background what is asked for, and caches it.
    OnDemand,
}

/// Start from `Settings::default()`. A duration counts as a year at most.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Where the data comes from.
    pub source: Source,
    /// Gives a pod its display name.
    pub pod_name_rule: NameRule,
    /// Gives a ServiceEntry its display name.
    pub service_entry_name_rule: NameRule,
    /// Namespaces whose ServiceEntries never match.
    pub ignored_service_entry_namespaces: Vec<String>,
    /// Resolves ServiceEntries' hosts, instead of the system's servers.
    pub dns_server: Option<SocketAddr>,
    /// How long a batch waits, in all.
    pub batch_timeout: Duration,
    /// How long the `Watch` source still finds a deleted pod.
    pub deleted_grace: Duration,
    /// On demand: the age at which a use has an answer or a list read again.
    pub refresh_after: Duration,
    /// On demand: the same for `NotFound`, and for a list that lacks what was asked for.
    pub retry_not_found_after: Duration,
    /// On demand: how long an answer is kept after it was last written.
    pub cache_time: Duration,
    /// On demand: the same for answers that a batch waited for, if it differs.
    pub waiting_cache_time: Option<Duration>,
    /// On demand: how many answers are kept.
    pub cache_size: u64,
    /// On demand: how many reads may wait in each lane.
    pub read_queue: usize,
}

impl Default for Settings {
    fn default() -> Self {
        let rule = |text: &str| text.parse().expect("the default rules are valid");
        Self {
            source: Source::Watch,
            pod_name_rule: rule(POD_NAME_RULE),
            service_entry_name_rule: rule(SERVICE_ENTRY_NAME_RULE),
            ignored_service_entry_namespaces: Vec::new(),
            dns_server: None,
            batch_timeout: Duration::from_secs(2),
            deleted_grace: Duration::from_mins(2),
            refresh_after: Duration::from_mins(3),
            retry_not_found_after: Duration::from_mins(1),
            cache_time: Duration::from_mins(21),
            waiting_cache_time: None,
            cache_size: 100_000,
            read_queue: 10_000,
        }
    }
}

impl Settings {
    pub(super) fn bounded(mut self) -> Self {
        let Self {
            batch_timeout,
            deleted_grace,
            refresh_after,
            retry_not_found_after,
            cache_time,
            waiting_cache_time,
            ..
        } = &mut self;
        let durations =
            [batch_timeout, deleted_grace, refresh_after, retry_not_found_after, cache_time];
        for duration in durations.into_iter().chain(waiting_cache_time) {
            *duration = crate::model::clock::YEAR.min(*duration);
        }
        self
    }
}
