//! Runs the controller on recorded objects, for benchmarks of cells too large for an API server.

use jiff::Timestamp;
use prometheus_client::registry::Registry;

use crate::agent::controller::Controller;
use crate::api::Kind;
use crate::dataplane::DryRun;
use crate::model::{Key, Transport};
use crate::sources::Update;
use crate::sources::attachments::AttachmentSource;
use crate::sources::attachments::requeue::Mode;
use crate::sources::attachments::store::{DEFAULT_BGP_NAMESPACE, Store};

/// It is not part of the library's interface.
pub struct Replay(Controller);

impl Replay {
    /// The controller of this node, with nothing behind it.
    pub fn new(node: &str) -> Self {
        let (store, registry) =
            (Store::new(DEFAULT_BGP_NAMESPACE, Transport::Srv6), &mut Registry::default());
        let attachments = AttachmentSource::new(node, store, Mode::Exact, false, registry);
        Self(Controller::of(attachments, Box::new(DryRun), registry))
    }

    /// Ends the loading, and makes the first pass.
    pub fn start(&mut self) {
        self.0.start(Timestamp::now());
    }

    /// Decodes the object, applies it and drains the queue. Returns how many reconciles that took.
    pub fn apply(&mut self, kind: &str, key: &Key, json: Option<&str>) -> anyhow::Result<usize> {
        let kind = Kind::all()
            .find(|known| known.name() == kind)
            .ok_or_else(|| anyhow::anyhow!("no kind {kind}"))?;
        let update = match json {
            Some(json) => Update::decode(kind, key, json).map_err(anyhow::Error::msg)?,
            None => Update::removal(kind, key.clone()),
        };
        self.0.apply([update], Timestamp::now());
        let mut reconciles = 0;
        while let Some(subject) = self.0.hand_out() {
            self.0.reconcile(&subject)?;
            reconciles += 1;
        }
        self.0.reconcile_inline();
        self.0.cx.changes = Default::default();
        Ok(reconciles)
    }
}
