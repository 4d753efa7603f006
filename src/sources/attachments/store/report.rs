//! Producer reports and their store.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};

use super::{Attachment, Endpoint};
use crate::api::{Object, Port, ProbeState, ReportSpec};
use crate::model::clock::Shift;
use crate::model::index::{Edit, Index};
use crate::model::{Key, Name};

/// How long an entry counts after it was renewed.
pub const REPORT_LIFETIME: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Report {
    pub key: Key,
    pub resource_version: Name,
    pub endpoint: Key,
    pub endpoint_uid: Name,
    pub created: Option<Timestamp>,
    pub entries: Vec<ReportEntry>,
}

#[derive(Clone, Debug)]
pub struct ReportEntry {
    pub producer: Key,
    pub uid: Name,
    pub node: Name,
    pub state: ProbeState,
    pub reason: Name,
    pub port: Port,
    pub since: Timestamp,
    pub renewed: Option<Timestamp>,
}

impl Report {
    pub fn trim(key: &Key, Object { metadata, spec, .. }: Object<ReportSpec>) -> Self {
        let entries = spec.producers.into_iter().flatten().map(|entry| ReportEntry {
            producer: Key::new(&entry.namespace, &entry.name),
            uid: entry.attachment_uid.into(),
            node: entry.node.into(),
            state: entry.state,
            reason: entry.reason.into(),
            port: entry.port,
            since: entry.last_transition_time.0,
            renewed: entry.renew_time.map(|time| time.0),
        });
        Self {
            key: key.clone(),
            resource_version: metadata.resource_version,
            endpoint: key.sibling(&spec.endpoint_name),
            endpoint_uid: spec.endpoint_uid.into(),
            created: metadata.creation_timestamp.map(|time| time.0),
            entries: entries.collect(),
        }
    }

    pub fn expiries(&self) -> impl Iterator<Item = Timestamp> {
        self.entries.iter().filter_map(ReportEntry::expiry)
    }
}

impl ReportEntry {
    pub fn expiry(&self) -> Option<Timestamp> {
        self.renewed.map(|renewed| renewed.plus(REPORT_LIFETIME))
    }
}

#[derive(Default)]
pub struct Reports {
    all: HashMap<Key, Box<Report>>,
    /// By endpoint and producer.
    by_subject: Index<(Key, Key), Key>,
}

impl Reports {
    pub(super) fn set(&mut self, key: &Key, new: Option<Box<Report>>) -> Option<Box<Report>> {
        let old = self.all.remove(key);
        if let Some(old) = &old {
            self.index(Edit::Remove, old);
        }
        if let Some(new) = new {
            self.index(Edit::Add, &new);
            self.all.insert(new.key.clone(), new);
        }
        old
    }

    fn index(&mut self, edit: Edit, report: &Report) {
        for entry in &report.entries {
            self.by_subject.edit(
                edit,
                &(report.endpoint.clone(), entry.producer.clone()),
                &report.key,
            );
        }
    }

    pub fn get(&self, key: &Key) -> Option<&Report> {
        self.all.get(key).map(Box::as_ref)
    }

    /// The entry that counts for a producer: the one renewed last, then the one in the first report.
    pub fn entry(&self, endpoint: &Endpoint, producer: &Attachment) -> Option<&ReportEntry> {
        let reports = self.by_subject.get(&(endpoint.key.clone(), producer.key.clone()));
        reports
            .filter_map(|key| self.all.get(key))
            .filter(|report| report.endpoint_uid == endpoint.uid)
            .flat_map(|report| &report.entries)
            .filter(|entry| {
                entry.producer == producer.key
                    && entry.uid == producer.uid
                    && entry.node == producer.node
            })
            .min_by_key(|entry| std::cmp::Reverse(entry.renewed))
    }
}
