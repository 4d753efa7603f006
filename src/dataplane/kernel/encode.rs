//! Turns a route into map entries.

use std::net::IpAddr;

use super::bindings::Bindings;
use super::layout::{
    self, ACCOUNT_CONSUMER_BITS, FABRIC_HOP, GUARD_DIALLED, GUARD_ENTRANCE, GUARD_RESERVED,
    GUARD_SERVED, Guard, MAX_CALLER, ROUTE_AFFINITY_SHIFT, ROUTE_CHECKS_SOURCE,
    ROUTE_FALLS_THROUGH, ROUTE_IS_PIECE, ROUTE_NAMES_CALLER, ROUTE_PICKS_EACH_DATAGRAM,
    ROUTE_TO_MEMBER, RouteKey,
};
use crate::dataplane::NotInstalled;
use crate::model::{
    Access, Caller, Pick, Protocol, Route, RouteId, Service, Target, TenantId, WorkloadId, hash,
};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

#[derive(Default, Hash)]
pub struct Entries {
    pub route: Option<layout::Route>,
    /// Where the spans of a prefix or a range lead, whether or not a route is there.
    pub span: Option<RouteKey>,
    pub caller: Option<Box<layout::Caller>>,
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
    let span = id.target.is_wide().then(|| key_of(origin, id.target));
    let mut entries = Entries { span, ..Entries::default() };
    // Confinement guards a prefix.
    if route.is_guarded && id.target.prefix.is_none() {
        let address = id.target.address.into();
        entries.guards.push(Guard { hop: origin, address, role: GUARD_DIALLED });
    }
    for host in &route.hosts {
        let Ok(hop) = bindings.hop(host.workload) else { continue };
        let list = if host.is_own { &mut entries.unguarded } else { &mut entries.guards };
        list.push(Guard { hop, address: host.address.into(), role: GUARD_SERVED });
    }
    let at_port = |hop, address, role: u64| {
        let (protocol, port) = (number_of(id.target.protocol), id.target.port.to_be());
        Guard { hop, address, role: role | u64::from(protocol) << 8 | u64::from(port) << 16 }
    };
    entries.guards.extend(
        route
            .entrance
            .map(|producer| at_port(producer.0, id.target.address.into(), GUARD_ENTRANCE)),
    );
    entries
        .guards
        .extend(route.is_reservation.then(|| at_port(origin, Default::default(), GUARD_RESERVED)));
    entries.caller =
        route.access.as_ref().and_then(|access| access.caller.as_deref()).map(encode_caller);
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
    let id_at = |key: &RouteKey| {
        let parts = [bytemuck::bytes_of(key), access.consumer_uid.as_bytes(), &service, b"named"];
        hash(&parts[..if access.caller.is_some() { 4 } else { 3 }])
    };
    entry.id = id_at(&entry.key);
    if let Some(rule) = access.rule {
        entry.service = bytemuck::cast([id_at(&key_of(origin, rule)), 0]);
    }
    entry.flags |= flag(access.rule.is_some(), ROUTE_IS_PIECE)
        | flag(access.caller.is_some(), ROUTE_NAMES_CALLER);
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
    key_of(origin, Target { address, ..id.target })
}

fn key_of(origin: u64, target: Target) -> RouteKey {
    let (address, protocol, port) =
        (target.address.into(), number_of(target.protocol), target.port.to_be());
    let key = RouteKey { origin, address, port, protocol, ..RouteKey::default() };
    if !target.is_wide() {
        return key;
    }
    let host_bits = target.addresses().max_prefix_len() - target.addresses().prefix_len();
    RouteKey { bits: 129 - host_bits, last_port: target.last_port.to_be(), ..key }
}

/// The service account comes last, since it may be learnt in the middle of a handshake.
fn encode_caller(Caller { pod, uid, route, service_account }: &Caller) -> Box<layout::Caller> {
    const FIRST_TYPE: u8 = 0xe0;
    let known = [pod.namespace(), pod.name(), uid, route.name()];
    let values = known.into_iter().chain(service_account.as_deref());
    // Only a runtime could give a longer name than Kubernetes allows.
    let values = values
        .zip([63, 253, 59, 253, 253])
        .map(|(value, most)| &value.as_bytes()[..value.len().min(most)]);
    let tlvs = (FIRST_TYPE..).zip(values).flat_map(|(kind, value)| {
        [&[kind][..], &(value.len() as u16).to_be_bytes(), value].concat()
    });
    let (tlvs, mut bytes): (Vec<u8>, _) = (tlvs.collect(), [0; MAX_CALLER]);
    bytes[..tlvs.len()].copy_from_slice(&tlvs);
    Box::new(layout::Caller {
        stamp: hash(&known.map(str::as_bytes)) as u32,
        length: tlvs.len() as u32,
        bytes,
    })
}

fn number_of(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => TCP,
        Protocol::Udp => UDP,
    }
}

pub fn account(tenant: TenantId, consumer: WorkloadId) -> u32 {
    tenant.0 << ACCOUNT_CONSUMER_BITS | (consumer.0 % (1 << ACCOUNT_CONSUMER_BITS)) as u32
}

fn flag(is_set: bool, flag: u32) -> u32 {
    if is_set { flag } else { 0 }
}
