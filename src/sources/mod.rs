//! The two sources of routes. Neither knows the other.

pub mod attachments;
pub mod pods;

use crate::api::Kind;
use crate::model::Key;

/// The object under a key is now this, or is absent.
#[derive(Clone, Debug)]
pub enum Update {
    Attachments(attachments::store::Update),
    Pods(pods::store::Update),
}

impl Update {
    /// The error names the field at fault.
    pub fn decode(kind: Kind, key: &Key, json: &str) -> Result<Self, String> {
        Ok(match kind {
            Kind::Platform(kind) => {
                Self::Attachments(attachments::store::Update::decode(kind, key, json)?)
            }
            Kind::Pods(kind) => Self::Pods(pods::store::Update::decode(kind, key, json)?),
        })
    }

    /// About how many bytes of its namespace's allowance it takes, given its JSON's length.
    pub fn weight(&self, length: usize) -> usize {
        /// A platform's own namespace holds any number of ordinary objects.
        const ORDINARY: usize = 16 * 1024;
        match self {
            Self::Pods(update) => update.weight(),
            // What is kept of these is selectors and labels, which take about as much room as their description.
            Self::Attachments(update) if length > ORDINARY => {
                format!("{update:?}").len().saturating_sub(ORDINARY)
            }
            Self::Attachments(_) => 0,
        }
    }

    pub fn removal(kind: Kind, key: Key) -> Self {
        match kind {
            Kind::Platform(kind) => {
                Self::Attachments(attachments::store::Update::removal(kind, key))
            }
            Kind::Pods(kind) => Self::Pods(pods::store::Update::removal(kind, key)),
        }
    }
}

/// Everything that a plan is made from.
pub struct Stores {
    pub attachments: attachments::store::Store,
    pub pods: pods::store::Store,
}

impl Stores {
    pub fn new(attachments: attachments::store::Store) -> Self {
        Self { attachments, pods: pods::store::Store::default() }
    }

    pub fn apply(&mut self, update: Update) {
        match update {
            Update::Attachments(update) => self.attachments.apply(update),
            Update::Pods(update) => drop(self.pods.apply(update)),
        }
    }
}
