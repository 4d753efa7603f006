//! Whether a policy is accepted, and if not, why.

use std::cell::OnceCell;

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Health;
use crate::model::clock::Shift;
use crate::model::{Key, Target};
use crate::sources::attachments::store::{
    AUTHORIZATION_WINDOW, Endpoint, Policy, Pool, Ready, Store,
};

/// A condition's message may hold 32,768 characters, and a key up to 317.
const MAX_RIVALS_NAMED: usize = 100;
const MAX_MESSAGE: usize = 32_768;

/// The reason of a policy's `Accepted` condition. The first that applies is given.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumIter,
    strum::IntoStaticStr,
)]
#[non_exhaustive]
pub enum Reason {
    /// The endpoint does not exist.
    EndpointNotFound,
    /// The endpoint is being deleted.
    EndpointDeleting,
    /// The pinned VPC is missing, being deleted, replaced or without an identity.
    #[serde(rename = "InvalidConsumerVPC")]
    #[strum(serialize = "InvalidConsumerVPC")]
    InvalidConsumerVpc,
    /// `authorization.validUntil` has passed or is too far ahead.
    InvalidAuthorization,
    /// A selector is invalid, or the policy and its endpoint disagree.
    Invalid,
    /// Another policy claims the same address, protocol and port for one of its consumers.
    ConflictingPolicies,
    /// The policy has routes wherever it has consumers and producers.
    Accepted,
}

/// The same on every node: it holds nothing node-local and never the current time.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub reason: Reason,
    pub message: String,
    pub rivals: Vec<Key>,
}

/// A policy that passes every check but the one for conflicts, joined with its endpoint.
pub struct Service<'a> {
    pub store: &'a Store,
    pub policy: &'a Policy,
    pub endpoint: &'a Endpoint,
    pub pool: &'a Pool,
    pub now: Timestamp,
    /// Every producer's health, worked out when the first consumer needs another node.
    pub(super) everywhere: OnceCell<Vec<(Ready<'a>, Health)>>,
}

impl Service<'_> {
    pub fn target(&self) -> Target {
        Target::new(
            self.policy.frontend.unwrap_or(self.endpoint.address),
            self.endpoint.protocol,
            self.endpoint.port.get(),
        )
    }
}

impl Verdict {
    /// The verdict, with the service if the policy is accepted.
    pub fn decide<'a>(
        store: &'a Store,
        policy: &'a Policy,
        rivals: Vec<Key>,
        now: Timestamp,
    ) -> (Self, Option<Service<'a>>) {
        match judge(store, policy, now) {
            Err(rejection) => (rejection, None),
            Ok(service) if rivals.is_empty() => {
                let message = format!(
                    "consumers reach ServiceEndpoint {} at {}",
                    policy.endpoint,
                    service.target()
                );
                (Self::new(Reason::Accepted, message), Some(service))
            }
            Ok(service) => {
                let mut names = rivals.iter().take(MAX_RIVALS_NAMED).join(", ");
                if rivals.len() > MAX_RIVALS_NAMED {
                    names += &format!(" and {} more", rivals.len() - MAX_RIVALS_NAMED);
                }
                let message = format!(
                    "{} is also claimed for one of its consumers by {names}",
                    service.target()
                );
                (Self { rivals, ..Self::new(Reason::ConflictingPolicies, message) }, None)
            }
        }
    }

    fn new(reason: Reason, mut message: String) -> Self {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        Self { reason, message, rivals: Vec::new() }
    }

    pub fn is_accepted(&self) -> bool {
        self.reason == Reason::Accepted
    }
}

/// Runs every check but the one for conflicts, which needs the results of the others.
pub fn judge<'a>(
    store: &'a Store,
    policy: &'a Policy,
    now: Timestamp,
) -> Result<Service<'a>, Verdict> {
    let reject = |reason| move |message| Verdict::new(reason, message);
    let about_endpoint =
        |reason, what| Verdict::new(reason, format!("ServiceEndpoint {} {what}", policy.endpoint));
    let endpoint = match store.endpoint(&policy.endpoint) {
        None => return Err(about_endpoint(Reason::EndpointNotFound, "does not exist")),
        Some(endpoint) if endpoint.deleting => {
            return Err(about_endpoint(Reason::EndpointDeleting, "is being deleted"));
        }
        Some(endpoint) => endpoint,
    };
    check_vpc(store, policy).map_err(reject(Reason::InvalidConsumerVpc))?;
    check_authorization(policy, now).map_err(reject(Reason::InvalidAuthorization))?;
    check_fit(policy, endpoint).map_err(reject(Reason::Invalid))?;
    let pool = store
        .pool(endpoint)
        .ok_or_else(|| about_endpoint(Reason::Invalid, "names no producers"))?;
    Ok(Service { store, policy, endpoint, pool, now, everywhere: OnceCell::new() })
}

fn check_vpc(store: &Store, policy: &Policy) -> Result<(), String> {
    let Some(pin) = &policy.vpc else { return Ok(()) };
    let fault = match store.vpc(&pin.key) {
        None => "does not exist".into(),
        Some(vpc) if vpc.deleting => "is being deleted".into(),
        Some(vpc) if vpc.uid != pin.uid => {
            format!("has UID {:?}, but consumerVPCRef pins {:?}", vpc.uid, pin.uid)
        }
        Some(vpc) if vpc.identity.is_empty() => "has no status.vpc".into(),
        Some(_) => return Ok(()),
    };
    Err(format!("VPC {} {fault}", pin.key))
}

fn check_authorization(policy: &Policy, now: Timestamp) -> Result<(), String> {
    match policy.valid_until {
        Some(end) if end <= now => Err(format!("authorization.validUntil {end} has passed")),
        Some(end) if end > now.plus(AUTHORIZATION_WINDOW) => {
            Err(format!("authorization.validUntil {end} is more than two minutes ahead"))
        }
        _ => Ok(()),
    }
}

fn check_fit(policy: &Policy, endpoint: &Endpoint) -> Result<(), String> {
    let Endpoint { key, address, protocol, .. } = endpoint;
    let port = endpoint.port.get();
    if let (Some(ours), Some(theirs)) = (&policy.region, &endpoint.region)
        && ours != theirs
    {
        return Err(format!("region is {ours:?}, but ServiceEndpoint {key} is in {theirs:?}"));
    }
    if let Err(error) = &policy.selector {
        return Err(format!("attachmentSelector is invalid: {error}"));
    }
    if let Err(error) = &endpoint.selection {
        return Err(format!("the attachmentSelector of ServiceEndpoint {key} is invalid: {error}"));
    }
    if let Some(frontend) =
        policy.frontend.filter(|frontend| frontend.is_ipv4() != address.is_ipv4())
    {
        return Err(format!(
            "frontend {frontend} and address {address} of ServiceEndpoint {key} differ in IP family"
        ));
    }
    match policy.protocol_ports.iter().find(|&&entry| entry != (*protocol, port)) {
        Some((asked, asked_port)) => Err(format!(
            "protocolPorts has {asked}/{asked_port}, but ServiceEndpoint {key} offers {protocol}/{port}"
        )),
        None => Ok(()),
    }
}
