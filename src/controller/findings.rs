//! What the reconciles found, which is all that the status writer may ask of the controller.

use jiff::Timestamp;

use super::Controller;
use crate::Key;
use crate::clock::{MAX_SKEW, Shift};
use crate::plan::digest;
use crate::pods::RouteReason;

#[derive(Clone, Copy)]
pub struct Findings<'a>(&'a Controller);

/// What the last reconcile made of a policy or a route.
pub struct Judgement<'a> {
    pub uid: &'a str,
    pub generation: i64,
    pub is_accepted: bool,
    pub reason: &'static str,
    pub message: &'a str,
    /// A route's Service, and how many of its producers are ready.
    pub service: Option<(&'a str, Option<usize>)>,
}

impl Controller {
    pub fn findings(&self) -> Findings<'_> {
        Findings(self)
    }
}

impl Findings<'_> {
    /// A route's key has no namespace, and a policy's has.
    pub fn judgement(&self, key: &Key) -> Option<Judgement<'_>> {
        let of_policy = self.0.policies.reconciled.get(key).map(|it| Judgement {
            uid: &it.uid,
            generation: it.generation,
            is_accepted: it.verdict.is_accepted(),
            reason: it.verdict.reason.into(),
            message: &it.verdict.message,
            service: None,
        });
        of_policy.or(self.0.pods.judged.get(key).map(|it| Judgement {
            uid: &it.uid,
            generation: it.generation,
            is_accepted: it.verdict.reason == RouteReason::Accepted,
            reason: it.verdict.reason.into(),
            message: &it.verdict.message,
            service: Some((&it.service, it.verdict.ready_producers)),
        }))
    }

    /// The digest of a policy's routes here, if it has any, and whether all are installed.
    pub fn acknowledge(&self, policy: &Key) -> Option<(String, bool)> {
        let routes =
            || self.0.policies.slots(policy).filter_map(|(key, it)| Some((key, it.route()?)));
        routes().next()?;
        Some((
            digest(routes().map(|(consumer, route)| route.planned(consumer))),
            routes().all(|(_, route)| self.0.state(&route.id).is_ok()),
        ))
    }

    /// If nodes' clocks could disagree on the verdict right now, when they no longer can.
    pub fn disputable_until(&self, key: &Key, now: Timestamp) -> Option<Timestamp> {
        let rivals =
            self.0.policies.reconciled.get(key).into_iter().flat_map(|held| &held.verdict.rivals);
        let involved = rivals.chain([key]).filter_map(|key| self.0.cell().policies().get(key));
        let expiry = self.0.inputs.pods.route(key).and_then(|route| route.valid_until);
        let boundaries = involved.flat_map(|policy| policy.boundaries()).chain(expiry);
        let near = boundaries.filter(|time| time.minus(MAX_SKEW) <= now);
        let ends = near
            .map(|time| time.plus(MAX_SKEW))
            .chain(self.0.policies.settles_at.get(key).copied());
        ends.filter(|end| *end > now).max()
    }
}
