//! Numbers that stand for things in the kernel's maps and between nodes.

use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use sha2::{Digest, Sha256};

use super::{Key, Target};

/// An attachment or a pod. The tunnel carries it, so every release works it out alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkloadId(pub u64);

impl WorkloadId {
    /// The namespace is part of it, so that a slice cannot name another namespace's pod. The top
    /// three bits are left for the marks of a hop.
    pub fn of(namespace: &str, uid: &str) -> Self {
        Self(hash(&[namespace.as_bytes(), uid.as_bytes()]) >> 3)
    }

    /// Stands in for a consumer as the holder of an object's entrances. No UID has a space.
    pub fn of_entrances(kind: &str, key: &Key) -> Self {
        Self::of(key.namespace(), &format!("{kind} {}", key.name()))
    }
}

/// A namespace, however many workloads it has. Full tables are shared out among tenants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId(pub u32);

impl TenantId {
    pub fn of(namespace: &str) -> Self {
        Self(hash(&[namespace.as_bytes()]) as u32)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub u64);

impl NodeId {
    pub fn of(name: &str) -> Self {
        Self(hash(&[name.as_bytes()]) >> 3)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId(pub u64);

impl SetId {
    pub fn of(set: &impl Hash) -> Self {
        Self(digest(set))
    }
}

/// Stands for one path across the fabric. Both nodes work it out alike, which makes it part of the
/// wire format. Its lowest bit is set because a grant of zero means a plain SID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Grant(pub u64);

impl Grant {
    pub fn of(consumer_uid: &str, producer_uid: &str, target: Target, service: IpAddr) -> Self {
        let tuple = format!("{target} {service}");
        Self(hash(&[consumer_uid, producer_uid, &tuple].map(str::as_bytes)) >> 16 | 1)
    }
}

/// The same in every release.
pub fn hash(parts: &[&[u8]]) -> u64 {
    first_word(Sha256::new_with_prefix(parts.join(&0)))
}

/// Hard to make collide, but only sure to be the same within one build.
fn digest(value: impl Hash) -> u64 {
    struct Strong(Sha256);

    impl Hasher for Strong {
        fn write(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }

        fn finish(&self) -> u64 {
            first_word(self.0.clone())
        }
    }

    let mut hasher = Strong(Sha256::new());
    value.hash(&mut hasher);
    hasher.finish()
}

fn first_word(hasher: Sha256) -> u64 {
    let digest = hasher.finalize();
    u64::from_be_bytes(std::array::from_fn(|index| digest[index]))
}

#[cfg(test)]
#[test]
fn what_nodes_of_different_releases_exchange_never_changes() {
    let address = "fd53::53".parse().unwrap();
    let target = Target::new(address, crate::model::Protocol::Udp, 53);
    let grant = Grant::of("consumer", "producer", target, "fd70::1".parse().unwrap());
    assert_eq!(grant, Grant(0x1c4d_308b_484b));
    assert_eq!(WorkloadId::of("dns", "producer"), WorkloadId(0x1991_705a_e3ef_0cdb));
}
