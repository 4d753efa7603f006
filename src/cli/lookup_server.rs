//! `serviceroute lookup-server`

use std::net::SocketAddr;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use tracing::info;

use super::lookup::Matching;
use super::options::{Cluster, duration, socket_address};
use super::{Exit, LogFormat};
use crate::lookup::{Lookups, Settings, Source, http};
use crate::server::{listen, serve, termination};

const ON_DEMAND: &str = "With --source on-demand";

#[derive(clap::Args)]
pub struct Args {
    /// Where to serve lookups, /metrics, /healthz and /readyz
    #[arg(long, env = "SERVICEROUTE_LISTEN", default_value = "127.0.0.1:9182", value_name = "ADDR", value_parser = socket_address)]
    listen: SocketAddr,
    /// Whether to watch everything, or to read and cache what is asked for
    #[arg(long, env = "SERVICEROUTE_SOURCE", default_value_t = Settings::default().source, value_parser = PossibleValuesParser::new(["watch", "on-demand"]).try_map(|name| name.parse::<Source>()))]
    source: Source,
    /// How long a batch with "wait" waits, in all
    #[arg(long, env = "SERVICEROUTE_BATCH_TIMEOUT", default_value = written(Settings::default().batch_timeout), value_name = "DURATION", value_parser = duration)]
    batch_timeout: Duration,
    /// How long a watched pod is still found after its deletion
    #[arg(long, env = "SERVICEROUTE_DELETED_GRACE", default_value = written(Settings::default().deleted_grace), value_name = "DURATION", value_parser = duration)]
    deleted_grace: Duration,
    #[command(flatten)]
    matching: Matching,
    /// How to write logs; RUST_LOG sets the levels
    #[arg(long, env = "SERVICEROUTE_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    pub log_format: LogFormat,
    /// The age at which a use has an answer or a list read again
    #[arg(long, env = "SERVICEROUTE_REFRESH_AFTER", default_value = written(Settings::default().refresh_after), value_name = "DURATION", value_parser = period, help_heading = ON_DEMAND)]
    refresh_after: Duration,
    /// The same for NotFound, and for a list that lacks what was asked for
    #[arg(long, env = "SERVICEROUTE_RETRY_NOT_FOUND_AFTER", default_value = written(Settings::default().retry_not_found_after), value_name = "DURATION", value_parser = period, help_heading = ON_DEMAND)]
    retry_not_found_after: Duration,
    /// How long an answer is kept after it was last written
    #[arg(long, env = "SERVICEROUTE_CACHE_TIME", default_value = written(Settings::default().cache_time), value_name = "DURATION", value_parser = period, help_heading = ON_DEMAND)]
    cache_time: Duration,
    /// The same for answers that a batch waited for [default: --cache-time]
    #[arg(long, env = "SERVICEROUTE_WAITING_CACHE_TIME", value_name = "DURATION", value_parser = period, help_heading = ON_DEMAND)]
    waiting_cache_time: Option<Duration>,
    /// How many answers are kept
    #[arg(long, env = "SERVICEROUTE_CACHE_SIZE", default_value_t = Settings::default().cache_size, value_name = "COUNT", value_parser = count::<u64>, help_heading = ON_DEMAND)]
    cache_size: u64,
    /// How many reads may wait in each of the two lanes
    #[arg(long, env = "SERVICEROUTE_READ_QUEUE", default_value_t = Settings::default().read_queue, value_name = "COUNT", value_parser = count::<usize>, help_heading = ON_DEMAND)]
    read_queue: usize,
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let settings = Settings {
        source: args.source,
        batch_timeout: args.batch_timeout,
        deleted_grace: args.deleted_grace,
        refresh_after: args.refresh_after,
        retry_not_found_after: args.retry_not_found_after,
        cache_time: args.cache_time,
        waiting_cache_time: args.waiting_cache_time,
        cache_size: args.cache_size,
        read_queue: args.read_queue,
        ..args.matching.into()
    };
    let lookups = Lookups::start(cluster.connect().await?, settings)?;
    let listener = listen(args.listen, "--listen")?;
    info!(source = %args.source, listen = %listener.local_addr()?, "starting");
    tokio::select! {
        result = termination() => result?,
        never = serve(listener, http::router(lookups.clone())) => match never {},
        cause = lookups.broken() => anyhow::bail!("a background task ended: {cause}"),
    }
    Ok(Exit::Yes)
}

/// With zero, every use would be a read.
fn period(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?)
        .filter(|period| !period.is_zero())
        .ok_or("expected a duration above zero, such as 3m")
}

fn count<N: TryFrom<u32>>(text: &str) -> Result<N, &'static str> {
    let count = text.parse().ok().filter(|&count: &u32| count > 0);
    count
        .and_then(|count| count.try_into().ok())
        .ok_or("expected a whole number above zero, such as 10000")
}

/// clap keeps a default as static text.
fn written(duration: Duration) -> &'static str {
    humantime::format_duration(duration).to_string().leak()
}
