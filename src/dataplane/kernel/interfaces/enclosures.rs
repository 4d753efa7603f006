//! Confines pods, and marks those with a reserved port. Confinement outlasts the pod's binding and
//! the agent: only news that its namespace is not confined lifts it.

use std::time::Duration;

use itertools::Itertools;

use super::{Interfaces, report};
use crate::dataplane::kernel::boot_time;
use crate::dataplane::kernel::encode::account;
use crate::dataplane::kernel::layout::{
    self, INTERFACE_CONFINED, INTERFACE_RESERVES, INTERFACE_VOUCHED,
};
use crate::dataplane::kernel::veths::Veths;
use crate::dataplane::{Link, NotInstalled};
use crate::model::{Enclosure, WorkloadId};

/// Longer than conntrack remembers a UDP flow.
const WARY_FOR: Duration = Duration::from_secs(200);

impl Interfaces {
    /// `link` is the pod's own veth, and hooked. Whatever fails, a pod that should be confined sends nothing on it.
    pub fn enclose(
        &mut self,
        link: &Link,
        pod: WorkloadId,
        enclosure: Enclosure,
        veths: &Veths,
    ) -> Result<(), NotInstalled> {
        let (Some(peer), Some(id)) = (link.peer, self.hooks.id_of(link.index)) else {
            return Ok(());
        };
        let [was_confined, was_vouched] = [INTERFACE_CONFINED, INTERFACE_VOUCHED]
            .map(|flag| self.hooks.has_standing(link.index, flag));
        let is_confined = enclosure.is_confined.unwrap_or(was_confined);
        if is_confined && !was_confined {
            // Its gate must not open before its other links are closed.
            self.hooks.set_standing(link.index, INTERFACE_VOUCHED, false)?;
            self.hooks.set_standing(link.index, INTERFACE_CONFINED, true)?;
        } else if was_confined && !is_confined {
            self.confined.remove(&peer.namespace);
            for index in self.leading_into(peer.namespace).map(|link| link.index).collect_vec() {
                self.hooks.set_standing(index, INTERFACE_CONFINED, false)?;
            }
        }
        if is_confined || enclosure.has_reservations {
            let old = self.hooks.enclosures.get(&id);
            // Whatever the first pass finds may have run for long.
            let has_been_free =
                is_confined && !was_confined && (was_vouched || !self.has_taken_over);
            let new = layout::Enclosure {
                account: account(enclosure.tenant, pod),
                // A confined pod cannot take another's MAC by changing its own.
                mac: match old.filter(|_| was_confined) {
                    Some(old) => old.mac,
                    None => veths.mac_of(peer)?,
                },
                wary_until: if has_been_free {
                    boot_time() + WARY_FOR.as_nanos() as u64
                } else {
                    old.unwrap_or_default().wary_until
                },
                ..layout::Enclosure::default()
            };
            self.hooks.enclosures.set(&id, &new)?;
        }
        self.hooks.set_standing(link.index, INTERFACE_RESERVES, enclosure.has_reservations)?;
        if !is_confined {
            return Ok(());
        }
        self.confined.insert(peer.namespace, link.index);
        let others = self
            .leading_into(peer.namespace)
            .filter(|other| other.index != link.index)
            .cloned()
            .collect_vec();
        others.iter().try_for_each(|other| self.close(other))?;
        // A running pod can make any number of links of its own, so they are looked through only once.
        if !(was_confined && was_vouched) {
            veths
                .ways_out(peer.namespace)?
                .iter()
                .filter(|other| other.index != link.index)
                .try_for_each(|other| {
                    self.update(other.clone());
                    self.close(other)
                })?;
        }
        Ok(())
    }

    pub(super) fn close_if_confined(&mut self, link: &Link) {
        let own = link.peer.and_then(|peer| self.confined.get(&peer.namespace));
        if own.is_some_and(|&own| own != link.index) {
            report(self.close(link));
        }
    }

    /// Nothing passes on a confined pod's other veths, since they have neither routes nor addresses.
    fn close(&mut self, link: &Link) -> Result<(), NotInstalled> {
        self.hook(&link.name)?;
        self.hooks.set_standing(link.index, INTERFACE_CONFINED, true)?;
        self.finish_hooking(link)
    }

    fn leading_into(&self, namespace: i32) -> impl Iterator<Item = &Link> {
        self.links().filter(move |link| link.peer.is_some_and(|peer| peer.namespace == namespace))
    }
}
