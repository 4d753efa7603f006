//! What each route that selects a pod claims for it, and which claim wins.

use std::cmp::Reverse;
use std::net::IpAddr;

use itertools::Itertools;
use jiff::Timestamp;

use super::Backends;
use crate::api::{Locality, PortRef};
use crate::model::{Key, Target};
use crate::sources::pods::store::{Consumer, PortRule, Service, ServicePort, ServiceRoute, Store};

/// A route without `ports` leads to no more of its Service's than this.
pub(super) const MAX_PORTS: usize = 64;

pub struct Claim<'a> {
    pub route: &'a ServiceRoute,
    /// Without its Service, a route that lists no ports claims the whole address.
    pub target: Target,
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
        let mut claims: Vec<_> =
            routes.flat_map(|route| self.claims_of(route, consumer, now)).collect();
        claims.sort_by_key(|claim| {
            let ends = claim.route.valid_until.unwrap_or(Timestamp::MAX);
            (claim.target, !claim.is_live(), Reverse((claim.route.priority, ends)))
        });
        for on_address in claims.chunk_by_mut(|a, b| a.target.address == b.target.address) {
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
                all.map(|port| (Some((port.protocol, port.number)), Ok(port))).collect()
            }
            _ => route
                .ports
                .iter()
                .map(|rule| (Some((rule.protocol, rule.port)), rule.find(service)))
                .collect(),
        };
        let has_family = |address: &&IpAddr| {
            consumer.addresses.is_empty()
                || consumer.addresses.iter().any(|own| own.is_ipv4() == address.is_ipv4())
        };
        let claim = |(&address, (dialled, port)): (&IpAddr, &(_, Result<_, Refusal>))| Claim {
            route,
            target: match *dialled {
                Some((protocol, port)) => Target { address, protocol, port },
                None => Target::any_port(address),
            },
            service: key.clone(),
            outcome: port
                .clone()
                .map(|port| Backends::new(route, &key, port, address, ports.len())),
        };
        route.addresses.iter().filter(has_family).cartesian_product(&ports).map(claim).collect()
    }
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
    fn is_live(&self) -> bool {
        self.outcome != Err(Refusal::Expired)
    }

    fn destination(&self) -> (Key, Option<u16>, Locality) {
        let port = self.outcome.as_ref().ok().map(|backends| backends.number);
        (self.service.clone(), port, self.route.locality)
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
