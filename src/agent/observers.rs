//! Passes the kernel's events to whoever listens. No listener can slow the agent, or make it grow.

use std::sync::Arc;

use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::mpsc;

use super::controller::Controller;
use crate::dataplane::PacketEvent;
use crate::engine::Sources;
use crate::model::Target;
use crate::model::event::{Event, Filter, Line, Verdict};
use crate::sources::pods;

const MAX_LISTENERS: usize = 16;
/// How many lines wait for each.
const BACKLOG: usize = 1024;

#[derive(Default)]
pub struct Observers {
    listeners: Vec<Listener>,
    /// Whether the kernel has been told to report.
    pub is_live: bool,
}

struct Listener {
    filter: Filter,
    lines: mpsc::Sender<Arc<Line>>,
    /// Since it was last told.
    lost: u64,
    lost_in_all: Counter,
}

impl Listener {
    fn lose(&mut self, count: u64) {
        self.lost += count;
        self.lost_in_all.inc_by(count);
    }
}

impl Observers {
    pub fn is_empty(&self) -> bool {
        self.listeners.is_empty()
    }

    pub fn listen(
        &mut self,
        filter: Filter,
        lost_in_all: Counter,
    ) -> Result<mpsc::Receiver<Arc<Line>>, String> {
        self.listeners.retain(|listener| !listener.lines.is_closed());
        if self.listeners.len() >= MAX_LISTENERS {
            return Err(format!("this agent already has its limit of {MAX_LISTENERS} listeners"));
        }
        let (lines, receiver) = mpsc::channel(BACKLOG);
        self.listeners.push(Listener { filter, lines, lost: 0, lost_in_all });
        Ok(receiver)
    }

    /// `lost` is how many more did not fit in the kernel's buffer.
    pub fn publish(
        &mut self,
        seen: Vec<PacketEvent>,
        lost: u32,
        controller: &Controller,
        time: Timestamp,
    ) {
        self.listeners.retain(|listener| !listener.lines.is_closed());
        for listener in &mut self.listeners {
            listener.lose(lost.into());
            if listener.lost > 0
                && listener.lines.try_send(Line::Lost { time, lost: listener.lost }.into()).is_ok()
            {
                listener.lost = 0;
            }
        }
        for packet in seen {
            let (event, is_of_pods) = name(&packet, controller);
            let admitting: Vec<_> = self
                .listeners
                .iter_mut()
                .filter(|listener| listener.filter.admits(&event, is_of_pods))
                .collect();
            let line = Arc::new(Line::Event(event.into()));
            for listener in admitting {
                if listener.lines.try_send(line.clone()).is_err() {
                    listener.lose(1);
                }
            }
        }
    }
}

/// The event, and whether its workloads are pods.
fn name(packet: &PacketEvent, controller: &Controller) -> (Event, bool) {
    let &PacketEvent {
        time,
        dropped_as,
        consumer,
        producer,
        protocol,
        source,
        destination,
        port_seen,
        totals,
    } = packet;
    let target = match protocol {
        Some(protocol) => Target::new(destination.ip(), protocol, destination.port()),
        None => Target::any_port(destination.ip()),
    };
    let sources = || controller.sources.all();
    let attribute =
        |id| sources().find_map(|source| source.attribute(id, target, producer, controller.cx.now));
    let (route, remote) = consumer.and_then(attribute).unzip();
    let [consumer, local] = [consumer, producer]
        .map(|id| sources().find_map(|source| Some((source.workload_name(id?)?, source.id()))));
    let event = Event {
        time,
        verdict: match (dropped_as, totals) {
            (Some(_), _) => Verdict::Dropped,
            (_, Some(_)) => Verdict::Closed,
            _ => Verdict::Opened,
        },
        port_seen,
        totals,
        reason: dropped_as.map(String::from),
        route: route.map(|key| key.to_string()),
        consumer: consumer.map(|(key, _)| key.to_string()),
        producer: local.map(|(key, _)| key).or(remote.flatten().as_ref()).map(ToString::to_string),
        protocol,
        source,
        destination,
    };
    (event, consumer.or(local).is_some_and(|(_, source)| source == pods::ID))
}
