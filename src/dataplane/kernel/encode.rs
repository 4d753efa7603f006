//! Turns a route into map entries.

use std::net::IpAddr;

use super::bindings::Bindings;
use super::layout::{
    self, ACCOUNT_CONSUMER_BITS, FABRIC_HOP, GUARD_DIALLED, GUARD_ENTRANCE, GUARD_SERVED, Guard,
    ROUTE_AFFINITY_SHIFT, ROUTE_CHECKS_SOURCE, ROUTE_FALLS_THROUGH, ROUTE_PICKS_EACH_DATAGRAM,
    ROUTE_TO_MEMBER, RouteKey,
};
use crate::dataplane::NotInstalled;
use crate::model::{Access, Pick, Protocol, Route, RouteId, Service, TenantId, WorkloadId, hash};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

#[derive(Default, Hash)]
pub struct Entries {
    pub route: Option<layout::Route>,
    pub guards: Vec<Guard>,
    /// Addresses that are a producer's own, where a guard left from earlier would do harm.
    pub unguarded: Vec<Guard>,
}

pub fn encode(
    id: &RouteId,
    route: &Route,
    deadline: u64,
    bindings: &Bindings,
) -> Result<Entries, NotInstalled> {
    let origin = match id.inbound {
        Some(grant) => FABRIC_HOP | grant.0,
        None => bindings.hop(id.consumer)?,
    };
    let mut entries = Entries::default();
    if route.is_guarded {
        let address = id.target.address.into();
        entries.guards.push(Guard { hop: origin, address, role: GUARD_DIALLED });
    }
    for host in &route.hosts {
        let Ok(hop) = bindings.hop(host.workload) else { continue };
        let list = if host.is_own { &mut entries.unguarded } else { &mut entries.guards };
        list.push(Guard { hop, address: host.address.into(), role: GUARD_SERVED });
    }
    entries.guards.extend(route.entrance.map(|producer| {
        let (protocol, port) = (number_of(id.target.protocol), id.target.port.to_be());
        let role = GUARD_ENTRANCE | u64::from(protocol) << 8 | u64::from(port) << 16;
        Guard { hop: producer.0, address: id.target.address.into(), role }
    }));
    entries.route = route.access.as_ref().map(|access| {
        let mut entry = encode_access(id, origin, access);
        entry.deadline = deadline;
        entry.bucket |= u64::from(account(route.tenant, id.consumer)) << 32;
        entry.flags |= flag(!route.is_guarded, ROUTE_FALLS_THROUGH)
            | flag(bindings.checks_source(id.consumer), ROUTE_CHECKS_SOURCE);
        entry
    });
    Ok(entries)
}

fn encode_access(id: &RouteId, origin: u64, access: &Access) -> layout::Route {
    let mut entry = layout::Route {
        key: route_key(id, origin, access.service),
        consumer: id.consumer.0,
        pool: access.pool.0,
        ..layout::Route::default()
    };
    let service: Vec<u8> = match access.service {
        Service::Address(address) => {
            entry.service = address.into();
            bytemuck::bytes_of(&entry.service).into()
        }
        Service::Member(service) => {
            entry.flags = ROUTE_TO_MEMBER;
            service.to_be_bytes().into()
        }
    };
    // Open flows hold this ID, and outlive an upgrade.
    entry.id = hash(&[bytemuck::bytes_of(&entry.key), access.consumer_uid.as_bytes(), &service]);
    if let Some(limit) = access.rate_limit {
        (entry.bucket, entry.rate) = (limit.bucket >> 32, limit.flows_per_second.get());
    }
    entry.flags |= (access.affinity.unwrap_or_default().as_secs() as u32) << ROUTE_AFFINITY_SHIFT;
    match access.pick {
        Pick::Nobody => {}
        Pick::Among { set, for_each_datagram } => {
            entry.picks = set.0;
            entry.flags |= flag(for_each_datagram, ROUTE_PICKS_EACH_DATAGRAM);
        }
        Pick::AcrossFabric(producer, grant, _) => {
            (entry.producer, entry.grant) = (producer.0, FABRIC_HOP | grant.0);
        }
        Pick::ThroughTunnel(producer, _) => entry.producer = producer.0,
        Pick::FromFabric(producer, sid) => {
            (entry.producer, entry.consumer_sid) = (producer.0, sid.into());
        }
    }
    entry
}

fn route_key(id: &RouteId, origin: u64, service: Service) -> RouteKey {
    let address: IpAddr = match service {
        // The consumer's node has already replaced the frontend by the time a request arrives here.
        Service::Address(address) if id.inbound.is_some() => address,
        _ => id.target.address,
    };
    let (protocol, port) = (number_of(id.target.protocol), id.target.port.to_be());
    RouteKey { origin, address: address.into(), port, protocol, ..RouteKey::default() }
}

fn number_of(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => TCP,
        Protocol::Udp => UDP,
    }
}

fn account(tenant: TenantId, consumer: WorkloadId) -> u32 {
    tenant.0 << ACCOUNT_CONSUMER_BITS | (consumer.0 % (1 << ACCOUNT_CONSUMER_BITS)) as u32
}

fn flag(is_set: bool, flag: u32) -> u32 {
    if is_set { flag } else { 0 }
}
