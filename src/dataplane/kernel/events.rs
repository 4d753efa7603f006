//! The flows that open and close and the packets that drop, for as long as someone listens.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aya::maps::{Array, DevMapHash, Map, MapData, RingBuf};
use jiff::{SignedDuration, Timestamp};
use strum::IntoEnumIterator;

use super::encode::{TCP, UDP};
use super::flows::Details;
use super::layout::{Event, Interface, Outcome, Ring};
use super::maps::Loaded;
use super::settings::SettingsMap;
use super::table::Table;
use crate::dataplane::{NotInstalled, PacketEvent};
use crate::model::clock::Shift;
use crate::model::event::Totals;
use crate::model::{Protocol, WorkloadId};

pub struct Events {
    buffer: RingBuf<MapData>,
    ring: Array<MapData, Ring>,
    devices: DevMapHash<MapData>,
    maps: PathBuf,
    details: Details,
    settings: SettingsMap,
    /// The kernel's count when it was last looked at.
    lost: u32,
}

impl Events {
    pub(super) fn open(loaded: &mut Loaded, maps: &Path, details: Details) -> anyhow::Result<Self> {
        let pinned = |name| MapData::from_pin(maps.join(name));
        let mut events = Self {
            buffer: loaded.take("events")?,
            ring: Map::Array(pinned("ring")?).try_into()?,
            devices: Map::DevMapHash(pinned("devices")?).try_into()?,
            maps: maps.into(),
            details,
            settings: SettingsMap::open(maps)?,
            lost: 0,
        };
        events.take_lost();
        Ok(events)
    }

    /// What came before is forgotten, unless it came while the last agent's flow log had nobody to write it.
    pub fn set_observed(&mut self, is_observed: bool) -> Result<(), NotInstalled> {
        if is_observed {
            self.details.make_room()?;
        }
        if self.settings.get().is_observed == 0 {
            while self.buffer.next().is_some() {}
            self.take_lost();
        }
        self.settings.change(|settings| settings.is_observed = is_observed.into())
    }

    /// How many did not fit in the buffer since the last call.
    pub fn take_lost(&mut self) -> u32 {
        let total = self.ring.get(&0, 0).map_or(self.lost, |ring| ring.lost_events);
        total.wrapping_sub(std::mem::replace(&mut self.lost, total))
    }

    pub fn take(&mut self, most: usize) -> Vec<PacketEvent> {
        // The map may have grown since the last call.
        let interfaces = Table::from_pin(&self.maps, "interfaces").ok();
        std::iter::from_fn(|| self.next(interfaces.as_ref())).take(most).collect()
    }

    fn next(&mut self, interfaces: Option<&Table<u32, Interface>>) -> Option<PacketEvent> {
        let event: Event = bytemuck::try_pod_read_unaligned(&self.buffer.next()?).ok()?;
        let outcome = Outcome::iter().nth(event.outcome as usize)?;
        let age = SignedDuration::from_nanos(super::boot_time().saturating_sub(event.time) as i64);
        let tuple = event.tuple;
        let id = |id| (id != 0).then_some(WorkloadId(id));
        let protocol = match tuple.protocol {
            TCP => Some(Protocol::Tcp),
            UDP => Some(Protocol::Udp),
            _ => None,
        };
        let sender = || id(interfaces?.get(&self.index_of(tuple.hop)?)?.workload);
        let (consumer, producer) = match (outcome, protocol) {
            // A producer's reply to nothing that was asked.
            (Outcome::NoFlow, Some(_)) => (None, sender()),
            _ => (id(event.consumer).or_else(sender), id(event.producer)),
        };
        Some(PacketEvent {
            time: Timestamp::now().minus(age),
            dropped_as: (!matches!(outcome, Outcome::Request | Outcome::Reply))
                .then(|| outcome.into()),
            port_seen: Some(u16::from_be(event.seen_port)).filter(|&port| port != 0),
            totals: (outcome == Outcome::Reply).then(|| Totals {
                bytes_sent: event.bytes[0],
                bytes_received: event.bytes[1],
                seconds: Duration::from_nanos(event.duration).as_secs_f64(),
            }),
            consumer,
            producer,
            protocol,
            source: SocketAddr::new(tuple.client.into(), u16::from_be(tuple.client_port)),
            destination: SocketAddr::new(tuple.service.into(), u16::from_be(tuple.service_port)),
        })
    }

    fn index_of(&self, hop: u64) -> Option<u32> {
        Some(self.devices.get(hop.try_into().ok()?, 0).ok()?.if_index)
    }
}
