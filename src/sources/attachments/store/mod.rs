//! One cell's objects, trimmed to the fields that are read and indexed for every query made of
//! them. Pure: no I/O and no clock.

mod attachment;
mod attachments;
mod bgp;
mod endpoint;
mod policy;
mod pools;
mod report;
mod update;

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;

pub use attachment::{Attachment, Ready};
pub use attachments::Attachments;
pub use bgp::{Router, Vrf};
pub use endpoint::{Endpoint, Selection};
pub use policy::{AUTHORIZATION_WINDOW, Policies, Policy, Vpc};
pub use pools::Pool;
pub use report::{Report, ReportEntry, Reports};
pub use update::Update;

use crate::model::index::Edit;
use crate::model::{Key, Name, Transport};
use pools::Pools;

pub const DEFAULT_BGP_NAMESPACE: &str = "galactic-system";

/// Something whose meaning changes at a known time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Boundary {
    /// The policy's authorization starts or ends.
    Authorization(Key),
    /// An entry of the report expires.
    Expiry(Key),
}

/// Everything that the plan is a function of, except the time.
#[derive(Default)]
pub struct Store {
    bgp_namespace: Name,
    transport: Transport,
    /// Reports age only up to this time, for when no news of them can arrive.
    health_horizon: Option<Timestamp>,
    attachments: Attachments,
    policies: Policies,
    endpoints: HashMap<Key, Box<Endpoint>>,
    spread_endpoints: BTreeSet<Key>,
    pools: Pools,
    reports: Reports,
    vpcs: HashMap<Key, Vpc>,
    routers: HashMap<Name, Router>,
    vrfs: HashMap<Name, Vrf>,
    /// Policies with an invalid selector or no endpoint: their specs do not say what they concern.
    opaque_policies: BTreeSet<Key>,
    /// Past ones too, so that a clock which steps back crosses them again.
    boundaries: BTreeSet<(Timestamp, Option<Boundary>)>,
}

/// Changes. Each returns the object that it replaced.
impl Store {
    pub fn new(bgp_namespace: &str, transport: Transport) -> Self {
        Self { bgp_namespace: bgp_namespace.into(), transport, ..Self::default() }
    }

    pub fn set_health_horizon(&mut self, horizon: Timestamp) {
        self.health_horizon = Some(horizon);
    }

    pub fn apply(&mut self, update: Update) {
        match update {
            Update::Attachment(key, new) => drop(self.set_attachment(&key, new)),
            Update::Policy(key, new) => drop(self.set_policy(&key, new)),
            Update::Endpoint(key, new) => drop(self.set_endpoint(&key, new)),
            Update::Report(key, new) => drop(self.set_report(&key, new)),
            Update::Vpc(key, new) => drop(self.set_vpc(&key, new)),
            Update::Router(key, new) if self.is_bgp(&key) => {
                drop(replace(&mut self.routers, key.name().into(), new))
            }
            Update::Vrf(key, new) if self.is_bgp(&key) => {
                drop(replace(&mut self.vrfs, key.name().into(), new))
            }
            Update::Router(..) | Update::Vrf(..) => {}
        }
    }

    pub fn set_attachment(
        &mut self,
        key: &Key,
        new: Option<Box<Attachment>>,
    ) -> Option<Box<Attachment>> {
        let old = self.attachments.set(key, new);
        if let Some(old) = &old {
            self.pools.edit_producer(Edit::Remove, old);
        }
        if let Some(new) = self.attachments.get(key) {
            self.pools.edit_producer(Edit::Add, new);
        }
        old
    }

    pub fn set_policy(&mut self, key: &Key, new: Option<Box<Policy>>) -> Option<Box<Policy>> {
        let times: Vec<_> = new.iter().flat_map(|policy| policy.boundaries()).collect();
        let old = self.policies.set(key, new);
        self.move_boundaries(
            Boundary::Authorization(key.clone()),
            old.iter().flat_map(|policy| policy.boundaries()),
            times,
        );
        self.review_opacity(key);
        old
    }

    pub fn set_endpoint(&mut self, key: &Key, new: Option<Box<Endpoint>>) -> Option<Box<Endpoint>> {
        let selection =
            |endpoint: &Option<Box<Endpoint>>| endpoint.as_ref()?.selection.clone().ok();
        let new_selection = selection(&new);
        Edit::when(new.as_deref().is_some_and(Endpoint::is_spread))
            .apply(&mut self.spread_endpoints, key);
        let old = replace(&mut self.endpoints, key.clone(), new);
        self.pools.move_endpoint(key, selection(&old), new_selection, &self.attachments);
        for policy in self.policies.of_endpoint(key).cloned().collect::<Vec<_>>() {
            self.review_opacity(&policy);
        }
        old
    }

    pub fn set_report(&mut self, key: &Key, new: Option<Box<Report>>) -> Option<Box<Report>> {
        let times: Vec<_> = new.iter().flat_map(|report| report.expiries()).collect();
        let old = self.reports.set(key, new);
        self.move_boundaries(
            Boundary::Expiry(key.clone()),
            old.iter().flat_map(|report| report.expiries()),
            times,
        );
        old
    }

    pub fn set_vpc(&mut self, key: &Key, new: Option<Vpc>) -> Option<Vpc> {
        replace(&mut self.vpcs, key.clone(), new)
    }

    fn is_bgp(&self, key: &Key) -> bool {
        key.namespace() == self.bgp_namespace
    }

    fn review_opacity(&mut self, key: &Key) {
        let is_opaque = |policy: &Policy| {
            policy.selector.is_err() || !self.endpoints.contains_key(&policy.endpoint)
        };
        Edit::when(self.policies.get(key).is_some_and(is_opaque))
            .apply(&mut self.opaque_policies, key);
    }

    fn move_boundaries(
        &mut self,
        boundary: Boundary,
        old: impl Iterator<Item = Timestamp>,
        new: Vec<Timestamp>,
    ) {
        for time in old {
            self.boundaries.remove(&(time, Some(boundary.clone())));
        }
        self.boundaries.extend(new.into_iter().map(|time| (time, Some(boundary.clone()))));
    }
}

/// Queries.
impl Store {
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// The time that reports are judged at.
    pub fn health_time(&self, now: Timestamp) -> Timestamp {
        self.health_horizon.map_or(now, |horizon| horizon.min(now))
    }

    pub fn attachments(&self) -> &Attachments {
        &self.attachments
    }

    pub fn policies(&self) -> &Policies {
        &self.policies
    }

    pub fn reports(&self) -> &Reports {
        &self.reports
    }

    pub fn endpoint(&self, key: &Key) -> Option<&Endpoint> {
        self.endpoints.get(key).map(Box::as_ref)
    }

    pub fn is_spread(&self, endpoint: &Key) -> bool {
        self.spread_endpoints.contains(endpoint)
    }

    pub fn spread_endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.spread_endpoints.iter().filter_map(|key| self.endpoint(key))
    }

    pub fn vpc(&self, key: &Key) -> Option<&Vpc> {
        self.vpcs.get(key)
    }

    pub fn router(&self, name: &str) -> Option<&Router> {
        self.routers.get(name)
    }

    pub fn vrf(&self, name: &str) -> Option<&Vrf> {
        self.vrfs.get(name)
    }

    pub fn bgp_key(&self, name: &str) -> Key {
        Key::new(&self.bgp_namespace, name)
    }

    pub fn opaque_policies(&self) -> impl Iterator<Item = &Key> {
        self.opaque_policies.iter()
    }

    /// The endpoint's producers, unless it names them in an invalid way.
    pub fn pool(&self, endpoint: &Endpoint) -> Option<&Pool> {
        self.pools.get(endpoint.selection.as_ref().ok()?)
    }

    pub fn pool_of(&self, selection: &Selection) -> Option<&Pool> {
        self.pools.get(selection)
    }

    /// The ways of naming producers that would take in the attachment.
    pub fn selections_matching(&self, attachment: &Attachment) -> impl Iterator<Item = Selection> {
        self.pools.matching(attachment)
    }

    /// The pools that select or name the attachment, ready or not.
    pub fn pools_matching(&self, attachment: &Attachment) -> Vec<&Pool> {
        self.pools.matching(attachment).filter_map(|selection| self.pools.get(&selection)).collect()
    }

    /// The policies whose selector matches and whose `consumerVPCRef`, if set, names the VPC.
    pub fn policies_matching(&self, attachment: &Attachment) -> impl Iterator<Item = &Policy> {
        self.policies.candidates(attachment).filter(|policy| policy.matches(attachment))
    }

    /// The policies for which the attachment is a consumer.
    pub fn policies_selecting(&self, consumer: Ready<'_>) -> Vec<&Policy> {
        self.policies
            .candidates(&consumer)
            .filter(|policy| self.selects(policy, consumer))
            .collect()
    }

    pub fn selects(&self, policy: &Policy, consumer: Ready<'_>) -> bool {
        let has_identity = |vpc: &Vpc| vpc.identity == consumer.vpc_identity;
        policy.matches(&consumer)
            && policy.vpc.as_ref().is_none_or(|pin| self.vpc(&pin.key).is_some_and(has_identity))
    }

    pub fn consumers<'a>(&'a self, policy: &'a Policy) -> impl Iterator<Item = Ready<'a>> {
        let ready = self.candidates(policy, None).filter_map(|key| self.attachments.ready(key));
        ready.filter(move |&consumer| self.selects(policy, consumer))
    }

    /// The policy's consumers on one node, or with `None` on all, and some other attachments.
    pub fn candidates<'a>(
        &'a self,
        policy: &'a Policy,
        node: Option<&'a str>,
    ) -> impl Iterator<Item = &'a Key> {
        let vpc = policy.vpc.as_ref().map(|pin| &pin.key);
        policy
            .selector
            .iter()
            .flat_map(move |selector| self.attachments.candidates(selector, vpc, node))
    }

    /// The boundaries later than `time`, soonest first.
    pub fn boundaries_after(
        &self,
        time: Timestamp,
    ) -> impl Iterator<Item = (Timestamp, &Boundary)> {
        // `None` sorts below every boundary, which makes it the start of a range.
        let later = self.boundaries.range((time, None)..).filter(move |(at, _)| *at > time);
        later.filter_map(|(at, boundary)| Some((*at, boundary.as_ref()?)))
    }
}

fn replace<K: std::hash::Hash + Eq, V>(
    map: &mut HashMap<K, V>,
    key: K,
    new: Option<V>,
) -> Option<V> {
    match new {
        Some(new) => map.insert(key, new),
        None => map.remove(&key),
    }
}
