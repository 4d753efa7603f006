//! What each route that selects a pod claims for it, and which claim wins.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use itertools::Itertools;
use jiff::Timestamp;

use super::Backends;
use crate::api::{Locality, PortRef};
use crate::model::{Key, Protocol, Target};
use crate::sources::pods::store::{Consumer, PortRule, Service, ServicePort, ServiceRoute, Store};

/// A route without `ports` leads to no more of its Service's than this.
pub(super) const MAX_PORTS: usize = 64;

#[derive(Clone)]
pub struct Claim<'a> {
    pub route: &'a ServiceRoute,
    /// Without its Service, a route that lists no ports claims the whole address.
    pub target: Target,
    /// The target before it was cut at the ends of other ranges.
    pub rule: Target,
    pub service: Key,
    pub outcome: Result<Backends, Refusal>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    Expired,
    ServiceNotFound,
    PortNotFound(Option<PortRef>),
    /// With one of the routes that lead elsewhere.
    Tie(Key),
    Outranked(Key),
}

impl Store {
    /// By target. The first claim for a target is the one in force, if any is.
    pub fn claims(&self, consumer: &Consumer<'_>, now: Timestamp) -> Vec<Claim<'_>> {
        let routes = self.routes_selecting(consumer).into_iter();
        let mut claims =
            cut(routes.flat_map(|route| self.claims_of(route, consumer, now)).collect());
        claims.sort_by_key(|claim| {
            let ends = claim.route.valid_until.unwrap_or(Timestamp::MAX);
            (claim.target, !claim.is_live(), Reverse((claim.route.priority, ends)))
        });
        for on_address in claims.chunk_by_mut(|a, b| a.target.addresses() == b.target.addresses()) {
            // A tenant whose own Service is missing is refused, rather than passed to a shared one.
            let whole =
                on_address.first().filter(|claim| claim.target.port == 0 && claim.is_live());
            let whole = whole.map(|claim| claim.route);
            on_address
                .chunk_by_mut(|a, b| a.target == b.target)
                .for_each(|on_target| settle(on_target, whole));
        }
        claims
    }

    fn claims_of<'a>(
        &self,
        route: &'a ServiceRoute,
        consumer: &Consumer<'_>,
        now: Timestamp,
    ) -> Vec<Claim<'a>> {
        let key = route.service_for(consumer.namespace);
        let service = self.service(&key);
        let ports = match service {
            _ if route.has_expired(now) => vec![(None, Err(Refusal::Expired))],
            None if route.ports.is_empty() => vec![(None, Err(Refusal::ServiceNotFound))],
            Some(service) if route.ports.is_empty() && service.ports.is_empty() => {
                vec![(None, Err(Refusal::PortNotFound(None)))]
            }
            Some(service) if route.ports.is_empty() => {
                let all = service.ports.iter().take(MAX_PORTS);
                all.map(|port| (Some((port.protocol, port.number, port.number)), Ok(port)))
                    .collect()
            }
            _ => route
                .ports
                .iter()
                .map(|rule| (Some((rule.protocol, rule.port, rule.last_port)), rule.find(service)))
                .collect(),
        };
        let claim = |(whole, (dialled, port)): (Target, &(Option<_>, Result<_, Refusal>))| {
            let target = dialled.map_or(whole, |(protocol, port, last_port)| Target {
                protocol,
                port,
                last_port,
                ..whole
            });
            let outcome = port
                .clone()
                .map(|port| Backends::new(route, &key, port, whole.address, ports.len()));
            Claim { route, target, rule: target, service: key.clone(), outcome }
        };
        let applies =
            |target: &Target| consumer.has_family_of(target) && self.may_have(consumer, target);
        route.targets().filter(applies).cartesian_product(&ports).map(claim).collect()
    }

    /// A prefix would fail open for any other pod, and could capture its own proxy.
    pub(super) fn may_have(&self, consumer: &Consumer<'_>, target: &Target) -> bool {
        target.prefix.is_none() || self.is_confined(consumer.namespace) == Some(true)
    }
}

impl Consumer<'_> {
    pub(super) fn has_family_of(&self, target: &Target) -> bool {
        self.addresses.is_empty()
            || self.addresses.iter().any(|own| own.is_ipv4() == target.address.is_ipv4())
    }
}

/// The claim that decides a packet to one address and port: that of the longest prefix with the
/// port, or else of a single address, which owns all its ports.
pub fn deciding<'a, 'b>(claims: &'a [Claim<'b>], dialled: &Target) -> Option<&'a Claim<'b>> {
    let decides = |claim: &&Claim<'_>| match claim.target.prefix {
        None => claim.target.address == dialled.address,
        Some(_) => claim.is_live() && claim.target.covers(dialled),
    };
    let precedence = |claim: &&Claim<'_>| {
        (
            Reverse(claim.target.addresses().prefix_len()),
            !claim.target.covers(dialled),
            claim.target.port == 0,
        )
    };
    claims.iter().filter(decides).min_by_key(precedence)
}

/// Cuts ranges wherever another under the same prefix begins or ends, so that any two are equal or apart.
fn cut(claims: Vec<Claim<'_>>) -> Vec<Claim<'_>> {
    if claims.iter().all(|claim| claim.target.port == claim.target.last_port) {
        return claims;
    }
    let family = |target: Target| (target.address, target.prefix, target.protocol);
    let ends = claims.iter().flat_map(|Claim { target, .. }| {
        [target.port.saturating_sub(1), target.last_port].map(|end| (family(*target), end))
    });
    let ends: BTreeSet<_> = ends.collect();
    let mut pieces = Vec::new();
    for claim in claims {
        let (whole, mut port) = (claim.target, claim.target.port);
        for &(_, last_port) in
            ends.range((family(whole), whole.port)..=(family(whole), whole.last_port))
        {
            pieces.push(Claim { target: Target { port, last_port, ..whole }, ..claim.clone() });
            port = last_port.saturating_add(1);
        }
    }
    pieces
}

impl PortRule {
    pub(super) fn find<'a>(
        &self,
        service: Option<&'a Service>,
    ) -> Result<&'a ServicePort, Refusal> {
        let is_it = |port: &&ServicePort| match &self.service_port {
            _ if port.protocol != self.protocol => false,
            PortRef::Number(number) => port.number == number.get(),
            PortRef::Name(name) => port.name == *name,
        };
        let found = service.ok_or(Refusal::ServiceNotFound)?.ports.iter().find(is_it);
        found.ok_or_else(|| Refusal::PortNotFound(Some(self.service_port.clone())))
    }
}

impl Claim<'_> {
    pub fn names_caller(&self) -> bool {
        self.route.names_caller && self.target.protocol == Protocol::Tcp
    }

    pub fn is_live(&self) -> bool {
        self.outcome != Err(Refusal::Expired)
    }

    fn destination(&self) -> (Key, Option<u16>, Locality, bool) {
        let port = self.outcome.as_ref().ok().map(|backends| backends.number);
        (self.service.clone(), port, self.route.locality, self.names_caller())
    }
}

/// The claims for one target come best first.
fn settle(claims: &mut [Claim<'_>], whole_address: Option<&ServiceRoute>) {
    let live = claims.iter().take_while(|claim| claim.is_live()).count();
    let Some(first) = claims[..live].first() else { return };
    let best =
        whole_address.filter(|route| route.priority > first.route.priority).unwrap_or(first.route);
    let leaders =
        claims[..live].iter().take_while(|claim| claim.route.priority == best.priority).count();
    let (leaders, rest) = claims[..live].split_at_mut(leaders);
    rest.iter_mut().for_each(|claim| claim.outcome = Err(Refusal::Outranked(best.key.clone())));

    let Some(first) = leaders.first().filter(|first| first.target.port != 0) else { return };
    let destination = first.destination();
    if let Some(rival) =
        leaders.iter().find(|claim| claim.destination() != destination).map(|claim| claim.route)
    {
        for claim in leaders {
            let other = if claim.destination() == destination { rival } else { best };
            claim.outcome = Err(Refusal::Tie(other.key.clone()));
        }
    }
}
