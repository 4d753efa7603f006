//! Binds this node's attachments to the interfaces that they name.

use crate::dataplane::Via;
use crate::engine::{Context, Lane};
use crate::model::index::Edit;
use crate::model::{Binding, Key, Name, Place, WorkloadId};
use crate::sources::attachments::AttachmentSource;
use crate::sources::attachments::plan::sid;
use crate::sources::attachments::store::Attachment;

/// The interface that an attachment names on this node, and whether the attachment is ready.
type Placement = Option<(Name, bool)>;

impl AttachmentSource {
    pub fn bind_attachments(&mut self, cx: &mut Context) {
        for attachment in self.tracker.store().attachments().on(&self.node) {
            if !attachment.interface.is_empty() {
                self.held.by_interface.edit(Edit::Add, &attachment.interface, &attachment.key);
                self.to_rebind.insert(attachment.key.clone());
            }
        }
        self.rebind_attachments(cx);
    }

    pub fn placement(&self, key: &Key) -> Placement {
        self.local_attachment(key)
            .map(|attachment| (attachment.interface.clone(), attachment.ready().is_some()))
    }

    pub fn move_attachment(
        &mut self,
        key: &Key,
        before: Placement,
        after: Placement,
        cx: &mut Context,
    ) {
        for (edit, placement) in [(Edit::Remove, before), (Edit::Add, after)] {
            let Some((interface, is_ready)) = placement else { continue };
            self.held.by_interface.edit(edit, &interface, key);
            self.to_rebind.extend(self.held.by_interface.get(&interface).cloned());
            // Its coming or going starts or ends another attachment's sharing of the interface.
            if is_ready && self.rivals_on(&interface, key).count() == 1 {
                self.requeue_policies_through(&[Via::Interface(interface)], cx);
            }
        }
    }

    pub fn rebind_attachments(&mut self, cx: &mut Context) {
        let mut displaced = Vec::new();
        for key in std::mem::take(&mut self.to_rebind) {
            let (old, new) = (self.held.bound.remove(&key), self.binding(&key));
            if let Some((id, binding)) = new.clone() {
                // Its routes meet any failure again, and retry.
                let _ = cx
                    .ledger
                    .dataplane
                    .bind(id, Some(binding.clone()))
                    .and(cx.ledger.vouch(id, true));
                self.held.bound.insert(key.clone(), (id, binding));
                self.held.names.insert(id, key.clone());
            }
            let Some((id, old)) = old else { continue };
            let new = new.filter(|new| new.0 == id);
            if new.is_none() {
                let _ = cx.ledger.dataplane.bind(id, None);
                self.held.names.remove(&id);
            }
            if new.is_none_or(|(_, new)| new.place != old.place)
                && self.held.consumers.contains_key(&key)
            {
                displaced.push(key);
            }
        }
        // Whoever has the interface next must not find these routes on it.
        for key in &displaced {
            self.sync_consumer(key, Lane::Urgent, cx);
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
            sid: sid(self.store(), attachment).ok(),
            checks_source: self.checks_sources,
            alias: None,
            enclosure: None,
        };
        Some((attachment.id(), binding))
    }

    fn local_attachment(&self, key: &Key) -> Option<&Attachment> {
        let attachment = self.store().attachments().get(key);
        attachment
            .filter(|attachment| attachment.node == self.node && !attachment.interface.is_empty())
    }

    /// The other ready attachments that name an interface.
    fn rivals_on<'a>(&'a self, interface: &'a Name, own: &'a Key) -> impl Iterator<Item = &'a Key> {
        let namers = self.held.by_interface.get(interface);
        namers.filter(move |&key| key != own && self.store().attachments().ready(key).is_some())
    }
}
