//! How packets get to each node, and which are taken from it. Two nodes hear of a change at different
//! times, so each accepts the new way at once and sends by it later. The kernel holds those times, and
//! keeps to them with the agent dead.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use super::vxlan::DEVICE_MTU;
use super::wireguard::{WireGuard, prefix};
use crate::dataplane::NotInstalled;
use crate::dataplane::kernel::boot_time;
use crate::dataplane::kernel::layout::{Address, MAX_NODES, Peer, Way};
use crate::dataplane::kernel::table::{Table, failure};
use crate::model::{Encryption, NodeKey, TunnelEnd};

const SWITCH_AFTER: Duration = Duration::from_secs(15);
/// Two ends that begin a handshake at once spoil each other's for five seconds, so one goes later.
const STAGGER: Duration = Duration::from_secs(1);
/// How long clear text is taken from a node that has just got a key.
const CLEAR_FOR: Duration = Duration::from_secs(45);
/// What every IPv6 path carries. IPv6 routers do not fragment.
const IPV6_MTU: u32 = 1280;

pub struct Ways {
    peers: Table<Address, Peer>,
    peer_keys: Table<u64, Address>,
    encryption: Encryption,
    pub wireguard: Option<WireGuard>,
    /// This node's keys as the others have been told them.
    pub published: Box<[NodeKey]>,
    /// Those of this node's addresses that a link has, each with that link's index and MTU.
    pub underlays: HashMap<IpAddr, (u32, u32)>,
}

impl Ways {
    pub fn open(
        maps: &Path,
        encryption: Encryption,
        wireguard: Option<WireGuard>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            peers: Table::from_pin(maps, "peers")?.growing(maps, MAX_NODES),
            peer_keys: Table::from_pin(maps, "peer_keys")?.growing(maps, 2 * MAX_NODES),
            encryption,
            published: wireguard.iter().flat_map(WireGuard::keys).collect(),
            wireguard,
            underlays: HashMap::new(),
        })
    }

    /// `was_known` tells a node that the last release spoke to from one that is new.
    pub fn write(&mut self, end: &TunnelEnd, was_known: bool) -> Result<(), NotInstalled> {
        let address = Address::from(end.address);
        for (wireguard, key) in
            self.wireguard.iter().flat_map(|own| end.keys.iter().map(move |key| (own, key)))
        {
            wireguard
                .add_peer(key, end.address)
                .map_err(|error| failure("add a WireGuard peer", error))?;
            self.peer_keys.set(&prefix(&key.public), &address)?;
        }
        let ways = self.ways_to(end);
        let Some(&way) = ways.first() else { return self.peers.delete(&address) };
        let now = boot_time();
        let in_the_clear = Peer { clear_until: u64::MAX, ..Peer::default() };
        let old = self.peers.get(&address).or(was_known.then_some(in_the_clear));
        let own_address = end.own_address.filter(|own| self.underlays.contains_key(own));
        let new = Peer {
            address,
            own_address: own_address.map(Address::from).unwrap_or_default(),
            ..succeed(old, way, &ways, now)
        };
        if old == Some(new) { Ok(()) } else { self.peers.set(&address, &new) }
    }

    /// Of the key with this prefix.
    pub fn holder_of(&self, key: u64) -> Option<Address> {
        self.peer_keys.get(&key)
    }

    /// This node is there so that no pod can send to its tunnel's port either.
    pub fn write_own(&mut self, address: IpAddr) -> Result<(), NotInstalled> {
        let address = address.into();
        self.peers.set(&address, &Peer { address, ..Peer::default() })
    }

    /// All that could be used, best first.
    fn ways_to(&self, end: &TunnelEnd) -> Vec<Way> {
        let underlay =
            end.own_address.filter(IpAddr::is_ipv4).and_then(|own| self.underlays.get(&own));
        let (clear_mtu, encrypted_mtu) = mtus(underlay.map(|&(_, mtu)| mtu));
        let own_keys = self
            .published
            .iter()
            .filter_map(|own| Some((own, self.wireguard.as_ref()?.id_of(own)?)));
        let encrypted = own_keys.flat_map(|(own, device)| {
            end.keys.iter().map(move |key| Way {
                own_key: prefix(&own.public),
                key: prefix(&key.public),
                device,
                mtu: encrypted_mtu,
            })
        });
        let clear = Way { mtu: clear_mtu, ..Way::default() };
        encrypted.chain((self.encryption != Encryption::Required).then_some(clear)).collect()
    }

    /// Forgets all but these nodes. Of those that are no longer listed, any key stays.
    pub fn prune<'a>(
        &mut self,
        listed: impl Iterator<Item = &'a TunnelEnd>,
        unlisted: &HashSet<Address>,
    ) -> std::io::Result<()> {
        let (mut addresses, mut keys) = (unlisted.clone(), HashSet::new());
        for end in listed {
            addresses.insert(end.address.into());
            keys.extend(end.keys.iter().map(|key| prefix(&key.public)));
        }
        let mut others = self.peer_keys.keys();
        others.retain(|key| {
            !keys.contains(key) && self.peer_keys.get(key).is_some_and(|at| unlisted.contains(&at))
        });
        keys.extend(others);
        self.peers.retain(|address| addresses.contains(address));
        self.peer_keys.retain(|key| keys.contains(key));
        self.wireguard
            .iter()
            .try_for_each(|wireguard| wireguard.retain_peers(|key| keys.contains(&key)))
    }
}

/// The largest packet that fits in the clear and encrypted, over an IPv4 link with this MTU or else anywhere.
fn mtus(ipv4_link: Option<u32>) -> (u32, u32) {
    const UDP: u32 = 8;
    const VXLAN_AND_ETHERNET: u32 = 8 + 14;
    const WIREGUARD: u32 = 32;
    const LABEL: u32 = 40;
    let room = ipv4_link
        .map_or(IPV6_MTU - 40, |mtu| mtu.min(DEVICE_MTU).saturating_sub(20))
        .saturating_sub(UDP);
    // WireGuard pads what it carries to 16 bytes.
    (
        room.saturating_sub(VXLAN_AND_ETHERNET),
        (room.saturating_sub(WIREGUARD) / 16 * 16).saturating_sub(LABEL),
    )
}

/// Turns to `way`, by way of the one in use if that is still among `ways`.
fn succeed(old: Option<Peer>, way: Way, ways: &[Way], now: u64) -> Peer {
    let after = |wait: Duration| now + wait.as_nanos() as u64;
    let same = |one: Way, other: Way| Way { mtu: 0, ..one } == Way { mtu: 0, ..other };
    let in_use = old.map(|old| if now < old.switch_at { old.former_way } else { old.way });
    let former = in_use
        .and_then(|used| ways.iter().copied().find(|&other| same(other, used) && other != way));
    let switch_at = match (old, former) {
        (_, None) => 0,
        (Some(old), _) if same(old.way, way) => old.switch_at,
        _ if way.own_key < way.key => after(SWITCH_AFTER),
        _ => after(SWITCH_AFTER + STAGGER),
    };
    let clear_until = match old {
        _ if way.device == 0 => u64::MAX,
        Some(old) if ways.iter().any(|other| other.device == 0) => {
            old.clear_until.min(after(CLEAR_FOR))
        }
        _ => 0,
    };
    Peer { way, former_way: former.unwrap_or_default(), switch_at, clear_until, ..Peer::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;
    const CLEAR: Way = Way { own_key: 0, key: 0, device: 0, mtu: 1450 };

    fn by(key: u64) -> Way {
        Way { own_key: 1, key, device: 1, mtu: 1400 }
    }

    fn turn(old: Option<Peer>, ways: &[Way], second: u64) -> Peer {
        succeed(old, ways[0], ways, second * SECOND)
    }

    #[test]
    fn clear_text_is_taken_from_a_node_with_a_key_only_just_after_it_had_none() {
        assert_eq!(turn(None, &[by(2), CLEAR], 100), Peer { way: by(2), ..Peer::default() });
        let clear = turn(None, &[CLEAR], 1);
        let keyed = turn(Some(clear), &[by(2), CLEAR], 100);
        assert_eq!(
            (keyed.former_way, keyed.switch_at, keyed.clear_until),
            (CLEAR, 115 * SECOND, 145 * SECOND)
        );
        assert_eq!(turn(Some(keyed), &[by(2), CLEAR], 110), keyed);
        assert_eq!(turn(Some(keyed), &[by(3), by(2), CLEAR], 200).clear_until, 145 * SECOND);
        // Where encryption is required, clear text is no way at all.
        assert_eq!(turn(Some(clear), &[by(2)], 100), Peer { way: by(2), ..Peer::default() });
    }

    #[test]
    fn the_former_key_is_used_for_a_while_unless_it_has_gone() {
        let old = Some(turn(None, &[by(2)], 1));
        let rotating = turn(old, &[by(3), by(2)], 100);
        assert_eq!((rotating.former_way, rotating.switch_at), (by(2), 115 * SECOND));
        assert_eq!(turn(old, &[by(3)], 100).switch_at, 0);
    }

    #[test]
    fn sizes_leave_room_for_every_header() {
        assert_eq!(
            [Some(1500), Some(9001), None].map(mtus),
            [(1450, 1400), (8951, 8888), (1210, 1160)]
        );
    }
}
