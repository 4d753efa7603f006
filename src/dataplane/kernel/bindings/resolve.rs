//! Finds one workload's device, and enters it in the maps.

use std::net::IpAddr;

use super::{Bindings, Bound, is_plugged_in};
use crate::dataplane::kernel::guards::Guards;
use crate::dataplane::kernel::layout::{GUARD_SOURCE, Guard, Workload};
use crate::dataplane::kernel::veths::Inside;
use crate::dataplane::{Link, LinkEvent, NotInstalled};
use crate::model::index::Edit;
use crate::model::{Name, Place, WorkloadId};

impl Bindings {
    pub(super) fn resolve(
        &mut self,
        id: WorkloadId,
        guards: &mut Guards,
    ) -> Result<(), NotInstalled> {
        let Some(mut bound) = self.bound.remove(&id) else { return Ok(()) };
        let old_sources = std::mem::take(&mut bound.sources);
        let old_interface = bound.entry.as_ref().ok().map(|entry| entry.interface);
        let (old_name, old_veth) = (bound.interface.clone(), bound.veth);
        let entry = self.enter(id, &mut bound, guards);
        bound.is_stale = entry.as_ref().is_err_and(NotInstalled::is_failure)
            && bound.entry.as_ref().is_ok_and(|old| is_plugged_in(&self.interfaces, old))
            && bound.binding.place.is_pod()
            && bound.interface == old_name
            && old_name.is_some_and(|name| self.interfaces.device(&name).is_some());
        if bound.is_stale {
            guards.release(&std::mem::replace(&mut bound.sources, old_sources));
            self.pods.insert(old_veth, id);
            bound.veth = old_veth;
            self.bound.insert(id, bound);
            return entry.map(drop);
        }
        bound.entry = entry;
        let interface = bound.entry.as_ref().ok().map(|entry| entry.interface);
        self.has_withdrawn |= old_interface.is_some() && old_interface != interface;
        self.keep_deleted(|_, entry| Some(entry.interface) != interface);
        guards.release(&old_sources);
        if bound.entry.is_err() {
            // The audit deletes what this cannot.
            bound.ids(id).for_each(|id| drop(self.table.delete(&id)));
        }
        let result = bound.entry.clone().map(drop);
        self.bound.insert(id, bound);
        result
    }

    fn enter(
        &mut self,
        id: WorkloadId,
        bound: &mut Bound,
        guards: &mut Guards,
    ) -> Result<Workload, NotInstalled> {
        let name = match &bound.binding.place {
            Place::Interface(name) | Place::Contested(name) => Ok(name.clone()),
            Place::Sandbox(_) | Place::Unreported(_) | Place::Ending => {
                self.find_veth(id, bound, guards)
            }
        };
        // A failure to ask says nothing against the veth that it has.
        if !name.as_ref().is_err_and(NotInstalled::is_failure) {
            self.keep_hooked(id, bound, name.clone().ok());
        }
        let (name, binding, is_pod) = (name?, &bound.binding, bound.binding.place.is_pod());
        if matches!(binding.place, Place::Contested(_)) {
            return Err(NotInstalled::SharedInterface(name));
        }
        let (link, interface) = self.interfaces.serve(&name, id, bound.is_producer)?;
        if let Some(enclosure) = binding.enclosure {
            self.interfaces.enclose(&link, id, enclosure, &self.veths)?;
        }
        // None of its replies may pass unseen, so this is the one case that waits.
        if bound.is_member {
            self.interfaces.finish_hooking(&link)?;
        }
        let inside = match link.peer.filter(|_| bound.is_producer) {
            Some(peer) => self.veths.inside(peer)?,
            None => Inside::default(),
        };
        // A runtime that gives no addresses still speaks before the pod could change any.
        let addresses = match binding.place {
            Place::Sandbox(_) if binding.addresses.is_empty() => {
                &*bound.first_addresses.get_or_insert_with(|| inside.addresses[..].into())
            }
            _ => &binding.addresses,
        };
        if binding.checks_source {
            let hop = interface.into();
            let source =
                |&address: &IpAddr| Guard { hop, address: address.into(), role: GUARD_SOURCE };
            let sources: Vec<_> = addresses.iter().map(source).collect();
            guards.hold(&sources)?;
            bound.sources = sources;
        }
        let next_hops =
            [IpAddr::is_ipv6, IpAddr::is_ipv4].map(|is| addresses.iter().copied().find(is));
        let entry = Workload {
            id: id.0,
            interface,
            namespace: link.peer.map_or(0, |peer| peer.namespace as u32),
            sid: binding.sid.map(Into::into).unwrap_or_default(),
            next_hops: next_hops.map(|hop| hop.map(Into::into).unwrap_or_default()),
            mac: inside.mac,
            // Whatever stack a pod has speaks with its link's MAC.
            is_direct: next_hops.map(|hop| {
                (is_pod || hop.is_some_and(|hop| inside.addresses.contains(&hop))).into()
            }),
        };
        if !is_pod || bound.ids(id).any(|id| self.awaited.contains(&id)) {
            bound.concern(interface, &mut self.interfaces)?;
        }
        bound.ids(id).try_for_each(|id| self.table.set(&id, &Workload { id, ..entry }))?;
        Ok(entry)
    }

    pub(super) fn keep_hooked(&mut self, id: WorkloadId, bound: &mut Bound, name: Option<Name>) {
        let old = std::mem::replace(&mut bound.interface, name.clone());
        if let Some(left) = old.as_ref().filter(|_| old != name) {
            // It fails only if the interface has gone.
            let _ = self.interfaces.vouch(left, id, false);
        }
        for (edit, name) in [(Edit::Remove, old), (Edit::Add, name)] {
            let Some(name) = name else { continue };
            self.by_interface.edit(edit, &name, &id);
            self.interfaces.set_named(&name, self.by_interface.get(&name).next().is_some());
        }
    }

    fn find_veth(
        &mut self,
        id: WorkloadId,
        bound: &mut Bound,
        guards: &mut Guards,
    ) -> Result<Name, NotInstalled> {
        let was_bound =
            self.pods.get(&bound.veth) == Some(&id) && self.pods.remove(&bound.veth).is_some();
        let reported = match &bound.binding.place {
            Place::Sandbox(path) => self.veths.of_sandbox(path, &bound.binding.addresses),
            _ => Ok(None),
        };
        // A pod keeps its veth whatever addresses it or its neighbours take later. But one that was
        // found by a status which is now out of date may be another pod's.
        let (mut entry, addresses) = (self.table.get(&id.0), &bound.binding.addresses);
        if entry
            .take_if(|entry| {
                addresses.first().is_some_and(|&address| !entry.next_hops.contains(&address.into()))
            })
            .is_some()
        {
            bound.veth = 0;
        }
        let earlier = entry.and_then(|entry| self.interfaces.with_id(entry.interface));
        let earlier = earlier.filter(|link| was_bound || !self.pods.contains_key(&link.index));
        let has_lost_it =
            !was_bound || self.interfaces.links().all(|link| link.index != bound.veth);
        let link: Link = match (reported, earlier) {
            (Ok(Some(link)), _) => link,
            (_, Some(link)) => link.clone(),
            (Err(why), None) => return Err(why),
            (Ok(None), None) if bound.binding.place == Place::Ending => {
                return Err(NotInstalled::NoSandbox);
            }
            // Its address may have gone to another pod's sandbox.
            (Ok(None), None) if has_lost_it && bound.spent == Some(bound.status()) => {
                return Err(NotInstalled::StaleStatus);
            }
            (Ok(None), None) => {
                // A recreated sandbox's veth is newer than one that was lost.
                let oldest = bound.veth + u32::from(!was_bound);
                let is_free =
                    |link: &&Link| link.index >= oldest && !self.pods.contains_key(&link.index);
                let link = self.veths.leading_to(
                    &bound.binding.addresses,
                    self.interfaces.links().filter(is_free),
                )?;
                if let Place::Unreported(Some(reported)) = bound.binding.place {
                    self.veths.check_older(&link, reported)?;
                }
                link
            }
        };
        bound.veth = link.index;
        bound.spent = bound.binding.place.is_unreported().then(|| bound.status());
        let name = link.name.clone();
        // Its event may still be on the way.
        self.interfaces.apply(LinkEvent::Changed(link));
        if let Some(other) = self.pods.insert(bound.veth, id)
            && self.bound.get(&other).is_some_and(|bound| bound.binding.place.is_unreported())
        {
            let _ = self.resolve(other, guards);
            self.displaced.push(other);
        }
        Ok(name)
    }
}
