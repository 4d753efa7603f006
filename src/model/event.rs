//! The lines of `GET /events`, which `observe` prints.

use std::net::SocketAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Key, Protocol};

#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Line {
    Event(Box<Event>),
    /// So many events were lost, to a flood or because the listener fell behind.
    Lost {
        time: Timestamp,
        lost: u64,
    },
}

/// A flow that opened or closed, or a packet that was dropped, with the addresses that its sender used.
#[derive(Debug, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consumer: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub producer: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The source port as the producer sees it.
    #[serde(rename = "portSeen", skip_serializing_if = "Option::is_none")]
    pub port_seen: Option<u16>,
    #[serde(flatten)]
    pub totals: Option<Totals>,
}

/// What a flow carried, as payload.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Opened,
    Closed,
    Dropped,
}

/// The query string. A workload matches at either end.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    pub pod: Option<Key>,
    pub attachment: Option<Key>,
    pub route: Option<String>,
    pub drops: bool,
}

impl Filter {
    /// A pod and an attachment may have one name, so the event's kind of workload counts too.
    pub fn admits(&self, event: &Event, is_of_pods: bool) -> bool {
        let has = |workload: &Option<Key>, is_pod| {
            workload.as_ref().map(Key::to_string).is_none_or(|name| {
                is_pod == is_of_pods
                    && [&event.consumer, &event.producer]
                        .into_iter()
                        .flatten()
                        .any(|party| *party == name)
            })
        };
        has(&self.pod, true)
            && has(&self.attachment, false)
            && (self.route.is_none() || self.route == event.route)
            && (!self.drops || event.verdict == Verdict::Dropped)
    }

    /// Valid names need no escaping.
    pub fn to_query(&self) -> String {
        let [pod, attachment] =
            [&self.pod, &self.attachment].map(|key| key.as_ref().map(Key::to_string));
        let fields = [("pod", pod), ("attachment", attachment), ("route", self.route.clone())];
        let given =
            fields.into_iter().filter_map(|(name, value)| Some(format!("&{name}={}", value?)));
        format!("drops={}{}", self.drops, given.collect::<String>())
    }
}
