//! The keys that the cluster's secret comes to. Nodes hear of a new one at different times, so each
//! accepts it at once, sends with it later, and accepts the old one for longer still. The kernel holds
//! those times, and keeps to them with the agent dead.

use std::path::Path;
use std::time::Duration;

use crate::dataplane::NotInstalled;
use crate::dataplane::kernel::boot_time;
use crate::dataplane::kernel::layout::{TUNNEL_KEYS, TUNNEL_KIND_BITS, TunnelKey};
use crate::dataplane::kernel::settings::SettingsMap;
use crate::model::hash;

const SEND_AFTER: Duration = Duration::from_secs(15);
const ACCEPT_FOR: Duration = Duration::from_mins(2);
const NETWORK_ID_BITS: u32 = 24;

pub struct Keys(SettingsMap);

impl Keys {
    pub fn open(maps: &Path) -> anyhow::Result<Self> {
        SettingsMap::open(maps).map(Self)
    }

    pub fn is_set(&self) -> bool {
        sending(&self.0.get().keys, boot_time()).is_some()
    }

    /// Changes with the secret, and tells no more of it than a packet does.
    pub(super) fn generation(&self) -> Option<String> {
        let latest = self.0.get().keys.into_iter().find(|key| key.accept_until == u64::MAX)?;
        Some(format!("secret {:06x}", latest.tag))
    }

    /// `previous` is what other nodes may still be using. It matters only to a node without a key.
    pub fn set(&mut self, secret: &[u8], previous: Option<&[u8]>) -> Result<(), NotInstalled> {
        let now = boot_time();
        self.0.change(|settings| {
            if let Some(previous) = previous.filter(|_| sending(&settings.keys, now).is_none()) {
                rotate(&mut settings.keys, previous, now);
            }
            rotate(&mut settings.keys, secret, now);
        })
    }
}

/// As the programs choose it.
fn sending(keys: &[TunnelKey], now: u64) -> Option<TunnelKey> {
    let in_use = keys.iter().filter(|key| (key.send_from..key.accept_until).contains(&now));
    in_use.max_by_key(|key| key.send_from).copied()
}

fn rotate(keys: &mut [TunnelKey; TUNNEL_KEYS], secret: &[u8], now: u64) {
    let mask = hash(&[b"mask", secret]);
    if keys.iter().any(|key| key.mask == mask && key.accept_until == u64::MAX) {
        return;
    }
    let after = |wait: Duration| now + wait.as_nanos() as u64;
    let in_use = sending(keys, now);
    let new = TunnelKey {
        mask,
        send_from: if in_use.is_some() { after(SEND_AFTER) } else { now },
        accept_until: u64::MAX,
        tag: (hash(&[b"tag", secret]) >> (64 - NETWORK_ID_BITS + TUNNEL_KIND_BITS)) as u32,
        padding: 0,
    };
    for key in keys.iter_mut() {
        key.accept_until = key.accept_until.min(after(ACCEPT_FOR));
    }
    let is_in_use = |key: &TunnelKey| in_use.is_some_and(|used| used.send_from == key.send_from);
    if let Some(place) = keys.iter_mut().min_by_key(|key| (is_in_use(key), key.accept_until)) {
        *place = new;
    }
}

#[cfg(test)]
#[test]
fn a_new_key_is_accepted_before_it_is_sent_and_the_old_one_long_after() {
    let second = |count: u64| count * 1_000_000_000;
    let mut keys = [TunnelKey::default(); TUNNEL_KEYS];
    rotate(&mut keys, b"old", second(1));
    rotate(&mut keys, b"new", second(100));
    rotate(&mut keys, b"new", second(110));
    let [old, new, ..] = keys;
    assert_eq!([114, 115].map(|at| sending(&keys, second(at))), [Some(old), Some(new)]);
    assert_eq!((old.accept_until, new.accept_until), (second(220), u64::MAX));
}
