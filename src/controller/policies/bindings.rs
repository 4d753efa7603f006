//! Binds this node's attachments to the interfaces that they name.

use std::time::Instant;

use super::super::{Controller, Lane};
use crate::Key;
use crate::api::Name;
use crate::cell::Attachment;
use crate::dataplane::Via;
use crate::index::Edit;
use crate::plan::sid;
use crate::route::{Binding, Place, WorkloadId};

/// The interface that an attachment names on this node, and whether the attachment is ready.
type Placement = Option<(Name, bool)>;

impl Controller {
    /// Has requests from attachments dropped unless they come from one of their own addresses.
    pub fn checking_sources(mut self, checks_sources: bool) -> Self {
        self.policies.checks_sources = checks_sources;
        self
    }

    pub(in super::super) fn bind_attachments(&mut self) {
        for attachment in self.inputs.tracker.cell().attachments().on(&self.inputs.node) {
            if !attachment.interface.is_empty() {
                self.policies.by_interface.edit(Edit::Add, &attachment.interface, &attachment.key);
                self.policies.to_rebind.insert(attachment.key.clone());
            }
        }
        self.rebind_attachments();
    }

    pub(super) fn placement(&self, key: &Key) -> Placement {
        self.local_attachment(key).map(|it| (it.interface.clone(), it.ready().is_some()))
    }

    pub(super) fn move_attachment(
        &mut self,
        key: &Key,
        before: Placement,
        after: Placement,
        at: Instant,
    ) {
        for (edit, placement) in [(Edit::Remove, before), (Edit::Add, after)] {
            let Some((interface, is_ready)) = placement else { continue };
            self.policies.by_interface.edit(edit, &interface, key);
            self.policies.to_rebind.extend(self.policies.by_interface.get(&interface).cloned());
            // Its coming or going starts or ends another attachment's sharing of the interface.
            if is_ready && self.rivals_on(&interface, key).count() == 1 {
                self.requeue_policies_through(&[Via::Interface(interface)], at);
            }
        }
    }

    pub(super) fn rebind_attachments(&mut self) {
        let mut displaced = Vec::new();
        for key in std::mem::take(&mut self.policies.to_rebind) {
            let (old, new) = (self.policies.bound.remove(&key), self.binding(&key));
            if let Some((id, binding)) = new.clone() {
                // Its routes meet any failure again, and retry.
                let _ = self.ledger.dataplane.bind(id, Some(binding.clone()));
                self.policies.bound.insert(key.clone(), (id, binding));
                self.policies.names.insert(id, key.clone());
            }
            let Some((id, old)) = old else { continue };
            let new = new.filter(|new| new.0 == id);
            if new.is_none() {
                let _ = self.ledger.dataplane.bind(id, None);
                self.policies.names.remove(&id);
            }
            if new.is_none_or(|(_, new)| new.place != old.place)
                && self.policies.consumers.contains_key(&key)
            {
                displaced.push(key);
            }
        }
        // Whoever has the interface next must not find these routes on it.
        for key in &displaced {
            self.sync_consumer(key, Lane::Urgent);
        }
    }

    /// One that is not ready is bound too, since as a producer it keeps its connections.
    fn binding(&self, key: &Key) -> Option<(WorkloadId, Binding)> {
        let attachment = self.local_attachment(key)?;
        let interface = attachment.interface.clone();
        let is_contested = self.rivals_on(&interface, key).next().is_some();
        let binding = Binding {
            place: if is_contested {
                Place::Contested(interface)
            } else {
                Place::Interface(interface)
            },
            addresses: attachment.addresses.clone(),
            sid: sid(self.cell(), attachment).ok(),
            checks_source: self.policies.checks_sources,
            alias: None,
        };
        Some((attachment.id(), binding))
    }

    fn local_attachment(&self, key: &Key) -> Option<&Attachment> {
        let attachment = self.cell().attachments().get(key);
        attachment.filter(|it| it.node == self.inputs.node && !it.interface.is_empty())
    }

    /// The other ready attachments that name an interface.
    fn rivals_on<'a>(&'a self, interface: &'a Name, own: &'a Key) -> impl Iterator<Item = &'a Key> {
        let namers = self.policies.by_interface.get(interface);
        namers.filter(move |&key| key != own && self.cell().attachments().ready(key).is_some())
    }
}
