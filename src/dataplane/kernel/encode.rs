//! Turns a planned path into map entries.

use sha2::{Digest, Sha256};

use super::interfaces::Interfaces;
use super::layout::{GUARD_DIALLED, GUARD_SERVED, Guard, Member, REMOTE_HOP, Route, RouteKey};
use crate::api::Protocol;
use crate::dataplane::NotInstalled;
use crate::plan::{Path, Peer, Producer, Reach};

pub const TCP: u8 = 6;
const UDP: u8 = 17;

#[derive(PartialEq)]
pub struct Entries {
    pub route: Route,
    pub guards: Vec<Guard>,
    /// Addresses that are a producer's own, where a guard left from earlier would do harm.
    pub unguarded: Vec<Guard>,
}

pub fn encode(
    path: &Path,
    deadline: u64,
    interfaces: &mut Interfaces,
) -> Result<Entries, NotInstalled> {
    if path.reach != Reach::Local {
        interfaces.require_fabric()?;
    }
    let mut hop_of = |peer: &Peer| match &peer.interface {
        Some(name) => interfaces.id_of(name).map(u64::from),
        None => Ok(grant(path)),
    };
    let key = route_key(path, hop_of(&path.consumer)?);
    let service = path.service.into();
    let mut entries = Entries {
        route: Route {
            key,
            id: hash(&[
                bytemuck::bytes_of(&key),
                path.consumer.uid.as_bytes(),
                bytemuck::bytes_of(&service),
            ]),
            account: hash(&[path.consumer.uid.as_bytes()]),
            deadline,
            service,
            own_sid: path.sids().map(|sids| sids.own.into()).unwrap_or_default(),
            peer_sid: path.sids().map(|sids| sids.peer.into()).unwrap_or_default(),
            ..Route::default()
        },
        guards: Vec::new(),
        unguarded: Vec::new(),
    };
    if path.consumer.interface.is_some() {
        entries.guards.push(Guard { hop: key.origin, address: key.address, role: GUARD_DIALLED });
    }

    let mut absence = None;
    let (draining, active): (Vec<&Producer>, Vec<&Producer>) =
        path.producers.iter().partition(|producer| producer.draining);
    for producer in active.into_iter().chain(draining) {
        let hop = match hop_of(&producer.peer) {
            Ok(_) if path.loops_through(producer) => {
                absence = Some(NotInstalled::OwnProducer);
                continue;
            }
            Ok(hop) => hop,
            Err(error) if error.is_failure() => return Err(error),
            Err(error) => {
                absence = Some(error);
                continue;
            }
        };
        let route = &mut entries.route;
        route.members[route.member_count as usize] =
            Member { hop, next_hop: producer.next_hop.into() };
        route.member_count += 1;
        route.active_count += u32::from(!producer.draining);
        if producer.peer.interface.is_some() {
            let list =
                if producer.owns_service { &mut entries.unguarded } else { &mut entries.guards };
            list.push(Guard { hop, address: service, role: GUARD_SERVED });
        }
    }

    let route = &mut entries.route;
    if route.active_count == 0 {
        route.active_count = route.member_count;
    }
    absence.filter(|_| route.member_count == 0).map_or(Ok(entries), Err)
}

fn route_key(path: &Path, origin: u64) -> RouteKey {
    // The consumer's node has already replaced the frontend by the time a request arrives here.
    let address =
        if matches!(path.reach, Reach::Inbound(_)) { path.service } else { path.target.address };
    let protocol = match path.target.protocol {
        Protocol::Tcp => TCP,
        Protocol::Udp => UDP,
    };
    RouteKey {
        origin,
        address: address.into(),
        port: path.target.port.to_be(),
        protocol,
        ..RouteKey::default()
    }
}

/// The hop that stands for the other end of a remote path. Both nodes work it out alike, which makes
/// it part of the wire format. Its lowest bit is set because a grant of zero means a plain SID.
fn grant(path: &Path) -> u64 {
    let tuple = format!("{} {}", path.target, path.service);
    let producers = path.producers.iter().map(|producer| producer.peer.uid.as_bytes());
    let parts: Vec<_> = [path.consumer.uid.as_bytes()]
        .into_iter()
        .chain(producers)
        .chain([tuple.as_bytes()])
        .collect();
    REMOTE_HOP | hash(&parts) >> 16 | 1
}

fn hash(parts: &[&[u8]]) -> u64 {
    let digest = Sha256::digest(parts.join(&0));
    u64::from_be_bytes(std::array::from_fn(|index| digest[index]))
}

/// Nodes of consecutive releases must work out the same grant.
#[cfg(test)]
#[test]
fn the_grant_never_changes() {
    use crate::plan::Target;
    let peer =
        |uid: &str| Peer { key: crate::Key::new("any", "any"), uid: uid.into(), interface: None };
    let service = "fd70::1".parse().unwrap();
    let path = Path {
        node: "any".into(),
        consumer: peer("consumer"),
        target: Target { address: "fd53::53".parse().unwrap(), protocol: Protocol::Udp, port: 53 },
        service,
        producers: vec![Producer {
            peer: peer("producer"),
            draining: false,
            next_hop: service,
            owns_service: true,
        }],
        reach: Reach::Local,
    };
    assert_eq!(grant(&path), REMOTE_HOP | 0x1c4d_308b_484b);
}
