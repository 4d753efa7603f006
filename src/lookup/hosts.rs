//! Resolves ServiceEntries' hosts in the background, for as long as an entry names them.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use tokio::sync::Semaphore;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;
use tracing::warn;

use super::{Shared, StartError};
use crate::model::Name;
use crate::model::clock::backoff;

const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_mins(5);
const QUERIES_IN_FLIGHT: usize = 16;

pub fn resolver(server: Option<SocketAddr>) -> Result<TokioResolver, StartError> {
    let builder = match server {
        None => TokioResolver::builder_tokio(),
        Some(address) => {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            let config = ResolverConfig::from_name_servers(vec![server]);
            Ok(TokioResolver::builder_with_config(config, TokioRuntimeProvider::default()))
        }
    };
    let resolver = builder.and_then(|mut builder| {
        builder.options_mut().ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
        builder.build()
    });
    resolver.map_err(|error| StartError(error.to_string()))
}

/// Keeps one task running for each host.
pub async fn follow(shared: Arc<Shared>, resolver: TokioResolver) {
    let mut changes = shared.catalog.read().entries.subscribe();
    let permits = Arc::new(Semaphore::new(QUERIES_IN_FLIGHT));
    let (mut tasks, mut running) = (JoinSet::new(), HashMap::<Name, AbortHandle>::new());
    loop {
        let mut earlier = std::mem::take(&mut running);
        {
            let entries = &mut shared.catalog.write().entries;
            // One that was released and named again has lost its addresses, and starts over.
            let released = entries.take_released();
            for host in entries.hosts() {
                let kept = if released.contains(host) { None } else { earlier.remove(host) };
                let start = || {
                    tasks.spawn(keep_resolved(
                        shared.clone(),
                        resolver.clone(),
                        permits.clone(),
                        host.clone(),
                    ))
                };
                running.insert(host.clone(), kept.unwrap_or_else(start));
            }
        }
        earlier.values().for_each(AbortHandle::abort);
        while tasks.try_join_next().is_some() {}
        let _ = changes.changed().await;
    }
}

async fn keep_resolved(
    shared: Arc<Shared>,
    resolver: TokioResolver,
    permits: Arc<Semaphore>,
    host: Name,
) {
    let mut failures = 0u32;
    loop {
        let permit = permits.acquire().await;
        let result = resolver.lookup_ip(host.as_str()).await;
        drop(permit);
        failures = if result.is_ok() { 0 } else { failures.saturating_add(1) };
        let retry = backoff(failures, SHORTEST_WAIT, LONGEST_WAIT);
        let (addresses, wait) = match result {
            Ok(found) => {
                let addresses = found.iter().map(|address| address.to_canonical()).collect();
                (Some(addresses), found.valid_until().saturating_duration_since(Instant::now()))
            }
            Err(error) if error.is_no_records_found() => (Some(Vec::new()), retry),
            Err(error) => {
                warn!(?host, %error, failures, "cannot resolve a ServiceEntry's host; retrying");
                (None, retry)
            }
        };
        shared.catalog.write().entries.note_resolution(&host, addresses);
        shared.progress.notify_waiters();
        sleep(wait.max(SHORTEST_WAIT)).await;
    }
}
