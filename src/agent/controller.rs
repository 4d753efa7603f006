//! The engine with both sources in it.

use jiff::Timestamp;
use prometheus_client::registry::Registry;

use crate::api::Kind;
use crate::dataplane::Dataplane;
use crate::engine::{self, Engine, Source, SourceId};
use crate::model::NodeId;
use crate::sources::Update;
use crate::sources::attachments::{self, AttachmentSource};
use crate::sources::pods::{self, PodSource};

pub type Controller = Engine<Sources>;

pub struct Sources {
    pub attachments: AttachmentSource,
    pub pods: PodSource,
}

impl engine::Sources for Sources {
    fn all(&self) -> impl Iterator<Item = &dyn Source> {
        [&self.attachments as &dyn Source, &self.pods].into_iter()
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut dyn Source> {
        [&mut self.attachments as &mut dyn Source, &mut self.pods].into_iter()
    }
}

/// The kind of a source's grantors.
pub fn grantor_kind(source: SourceId) -> Kind {
    if source == pods::ID { Kind::ROUTE } else { Kind::POLICY }
}

pub fn source_of(grantor: Kind) -> SourceId {
    if grantor == Kind::ROUTE { pods::ID } else { attachments::ID }
}

impl Controller {
    pub fn of(
        attachments: AttachmentSource,
        dataplane: Box<dyn Dataplane>,
        registry: &mut Registry,
    ) -> Self {
        let (node, pods) =
            (NodeId::of(attachments.node()), PodSource::new(attachments.node(), registry));
        Self::new(node, Sources { attachments, pods }, dataplane, registry)
    }

    /// Applies one event, or all of a list's at once so that no half-applied state is acted on.
    pub fn apply(&mut self, updates: impl IntoIterator<Item = Update>, now: Timestamp) {
        self.advance(now);
        for update in updates {
            // The tunnel needs the nodes, whichever source's routes cross it.
            if let Update::Pods(pods::store::Update::Node(key, node)) = &update {
                self.set_node(NodeId::of(key.name()), node.clone());
            }
            match update {
                Update::Attachments(update) => self.sources.attachments.apply(update, &mut self.cx),
                Update::Pods(update) => self.sources.pods.apply(update, &mut self.cx),
            }
        }
        self.settle();
    }
}
