//! The flows that open and close and the packets that drop, for as long as someone listens.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use aya::maps::{Array, DevMapHash, Map, MapData, RingBuf};
use jiff::{SignedDuration, Timestamp};
use strum::IntoEnumIterator;

use super::encode::{TCP, UDP};
use super::layout::{Event, Interface, Outcome, Ring};
use super::maps::{Loaded, Table};
use super::settings::SettingsMap;
use crate::dataplane::{NotInstalled, PacketEvent};
use crate::model::clock::Shift;
use crate::model::event::Totals;
use crate::model::{Protocol, WorkloadId};

pub struct Events {
    buffer: RingBuf<MapData>,
    ring: Array<MapData, Ring>,
    devices: DevMapHash<MapData>,
    interfaces: Table<u32, Interface>,
    settings: SettingsMap,
    /// The kernel's count when it was last looked at.
    lost: u32,
}

impl Events {
    pub(super) fn open(loaded: &mut Loaded, maps: &Path) -> anyhow::Result<Self> {
        let pinned = |name| MapData::from_pin(maps.join(name));
        let mut events = Self {
            buffer: loaded.take("events")?,
            ring: Map::Array(pinned("ring")?).try_into()?,
            devices: Map::DevMapHash(pinned("devices")?).try_into()?,
            interfaces: Table::from_pin(maps, "interfaces")?,
            settings: SettingsMap::open(maps)?,
            lost: 0,
        };
        events.take_lost();
        Ok(events)
    }

    /// What came before is forgotten, unless it came while the last agent's flow log had nobody to write it.
    pub fn set_observed(&mut self, is_observed: bool) -> Result<(), NotInstalled> {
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

    pub fn take(&mut self) -> Option<PacketEvent> {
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
        let sender = || id(self.workload_at(tuple.hop)?);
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

    fn workload_at(&self, hop: u64) -> Option<u64> {
        let device = self.devices.get(hop.try_into().ok()?, 0).ok()?;
        Some(self.interfaces.get(&device.if_index)?.workload)
    }
}
