//! The `on-demand` source: a miss queues one read, and two lanes each run one read at a time.

mod cache;
mod fetch;
mod pods;
mod reader;

use std::collections::HashSet;
use std::sync::Arc;

use kube::Client;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::{Answer, Glance, Query, Settings, Shared};
use crate::metrics::{Gauges, register};
use cache::Cache;
use fetch::Fetcher;
use reader::Reader;

/// Callers that wait do not queue behind those that do not, though both share the lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Lane {
    Background,
    Waiting,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Job {
    /// With the caller's lane, which decides how long the answer is kept.
    Read(Query, Lane),
    /// Finds out whether anything can be read.
    Probe,
}

pub struct OnDemand {
    cache: Cache,
    /// By `Lane`.
    lanes: [Queue; 2],
    capacity: usize,
    depth: Gauges<1>,
    readiness: Mutex<Result<(), String>>,
}

struct Queue {
    sender: UnboundedSender<Job>,
    /// Everything sent and not yet finished, which bounds the channel.
    open: Mutex<HashSet<Job>>,
}

impl OnDemand {
    pub fn start(
        shared: Arc<Shared>,
        client: Client,
        settings: &Settings,
        registry: &mut Registry,
        tasks: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let [(background, first), (waiting, second)] = [(); 2].map(|()| unbounded_channel());
        let source = Arc::new(Self {
            cache: Cache::new(settings),
            lanes: [background, waiting].map(|sender| Queue { sender, open: Mutex::default() }),
            capacity: settings.read_queue,
            depth: register(
                registry,
                "serviceroute_lookup_read_queue_depth",
                "Reads that are queued or under way",
            ),
            readiness: Mutex::new(Err("nothing has been read yet".into())),
        });
        let reader =
            Arc::new(Reader::new(shared.clone(), Fetcher::new(client, settings, registry)));
        for (lane, jobs) in [(Lane::Background, first), (Lane::Waiting, second)] {
            source.depth.get_or_create(&[("lane", lane.into())]).set(0);
            tasks.spawn(source.clone().work(lane, jobs, reader.clone(), shared.clone()));
        }
        source
    }

    pub fn glance(&self, query: &Query, lane: Lane) -> Glance {
        let (cached, is_due) = self.cache.get(query, Instant::now());
        // Nobody waits for a refresh, not even of a cached failure.
        let queue = if cached.is_some() { Lane::Background } else { lane };
        let is_queued = is_due && self.push(queue, Job::Read(query.clone(), lane));
        Glance {
            is_coming: is_queued && cached.is_none(),
            answer: cached.unwrap_or(Answer::Unknown),
        }
    }

    pub fn readiness(&self) -> Result<(), String> {
        let readiness = self.readiness.lock().clone();
        if readiness.is_err() {
            self.push(Lane::Background, Job::Probe);
        }
        readiness
    }

    /// Returns whether the job is in the lane now.
    fn push(&self, lane: Lane, job: Job) -> bool {
        let Queue { sender, open } = &self.lanes[lane as usize];
        let mut open = open.lock();
        if open.len() >= self.capacity {
            return open.contains(&job);
        }
        if open.insert(job.clone()) {
            self.depth.get_or_create(&[("lane", lane.into())]).inc();
            return sender.send(job).is_ok();
        }
        true
    }

    async fn work(
        self: Arc<Self>,
        lane: Lane,
        mut jobs: UnboundedReceiver<Job>,
        reader: Arc<Reader>,
        shared: Arc<Shared>,
    ) {
        while let Some(job) = jobs.recv().await {
            match &job {
                Job::Probe => {
                    let result = reader.probe().await;
                    *self.readiness.lock() = result;
                }
                // The other lane may have read it meanwhile.
                Job::Read(query, caller) if self.cache.get(query, Instant::now()).1 => {
                    let answer = reader.read(query).await;
                    if answer != Answer::Unknown {
                        *self.readiness.lock() = Ok(());
                    }
                    self.cache.record(query, answer, *caller, Instant::now());
                }
                Job::Read(..) => {}
            }
            self.lanes[lane as usize].open.lock().remove(&job);
            self.depth.get_or_create(&[("lane", lane.into())]).dec();
            shared.progress.notify_waiters();
            tokio::task::coop::consume_budget().await;
        }
    }
}
