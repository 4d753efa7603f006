//! Turns the plan for one attachment into this node's routes for it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use jiff::Timestamp;

use super::{Consumer, HeldRoute, Slot};
use crate::engine::{self, Context};
use crate::model;
use crate::model::{
    Access, Grant, Host, Key, NodeId, Pick, Route, RouteId, SetId, Target, TenantId, Transport,
};
use crate::sources::attachments::AttachmentSource;
use crate::sources::attachments::plan::{self, Reach, Service, judge, sid};
use crate::sources::attachments::sets::Set;
use crate::sources::attachments::store::{Attachment, Policy, Ready};

type Wanted = engine::Wanted<Set>;

/// One consumer's routes, each of which several policies may grant.
#[derive(Default)]
struct Routes(BTreeMap<RouteId, (Wanted, Option<Timestamp>)>);

impl Routes {
    fn add(&mut self, wanted: Wanted, until: Option<Timestamp>) -> RouteId {
        let serves = |wanted: &Wanted| {
            wanted.route.access.as_ref().is_some_and(|access| access.pick != Pick::Nobody)
        };
        let id = wanted.id;
        match self.0.entry(id) {
            Entry::Vacant(place) => drop(place.insert((wanted, until))),
            Entry::Occupied(held) => match held.into_mut() {
                held if serves(&wanted) && !serves(&held.0) => {
                    let is_guarded = held.0.route.is_guarded;
                    *held = (wanted, until);
                    held.0.route.is_guarded |= is_guarded;
                }
                (held, latest) if serves(&wanted) == serves(held) => {
                    *latest = latest.zip(until).map(|(one, other)| one.max(other));
                    held.route.is_guarded |= wanted.route.is_guarded;
                }
                _ => {}
            },
        }
        id
    }

    fn finish(self) -> Vec<Wanted> {
        let with_deadline = |(mut wanted, until): (Wanted, _)| {
            wanted.route.access.iter_mut().for_each(|access| access.valid_until = until);
            wanted
        };
        self.0.into_values().map(with_deadline).collect()
    }
}

impl AttachmentSource {
    /// From all the policies that select it, as they are now.
    pub fn plan_consumer(&self, key: &Key, cx: &Context) -> Option<(Consumer, Vec<Wanted>)> {
        let consumer = self.store().attachments().ready(key)?;
        let (mut policies, mut routes) =
            (self.store().policies_selecting(consumer), Routes::default());
        policies.sort_by_key(|policy| &policy.key);
        let slot = |policy: &Policy| {
            Some((policy.key.clone(), self.plan_slot(policy, consumer, &mut routes, cx)?))
        };
        let slots: Box<[_]> = policies.into_iter().filter_map(slot).collect();
        let interface = (consumer.node == self.node).then(|| consumer.interface.clone());
        (!slots.is_empty()).then(|| {
            (
                Consumer { id: consumer.id(), interface, slots, version: cx.queue.version },
                routes.finish(),
            )
        })
    }

    pub fn accepted<'a>(&'a self, policy: &'a Policy) -> Option<Service<'a>> {
        let tracker = &self.tracker;
        judge(tracker.store(), policy, tracker.now())
            .ok()
            .filter(|_| !tracker.is_in_conflict(&policy.key))
    }

    fn plan_slot(
        &self,
        policy: &Policy,
        consumer: Ready<'_>,
        routes: &mut Routes,
        cx: &Context,
    ) -> Option<Slot> {
        let is_local = consumer.node == self.node;
        let Some(service) = self.accepted(policy) else {
            let target = Target::any_port(policy.frontend.filter(|_| is_local)?);
            let id = RouteId { consumer: consumer.id(), target, inbound: None };
            routes.add(Wanted { id, route: refusal(consumer), sets: Vec::new() }, None);
            return Some(Slot::Refused);
        };
        let mut add = |wanted| routes.add(wanted, policy.valid_until);
        let former = self.former_producers(&service, consumer, cx);
        let former = former
            .filter_map(|producer| inbound(&service, consumer, producer))
            .map(&mut add)
            .count();
        Some(match service.route_on(&self.node, consumer) {
            Some(Ok(planned)) => {
                let id = add(carrying(&service, consumer, &planned.path)?);
                Slot::Route(HeldRoute::new(id, planned).into())
            }
            Some(Err(reason)) => {
                let mut wanted = route(&service, consumer, Pick::Nobody)?;
                wanted.route.is_guarded = policy.frontend.is_some();
                add(wanted);
                Slot::Unserved(reason)
            }
            None => (former > 0).then_some(Slot::Former)?,
        })
    }

    /// The producers here that another node's consumer has been given, and so may have flows with.
    pub fn former_producers<'a>(
        &'a self,
        service: &'a Service<'a>,
        consumer: Ready<'a>,
        cx: &'a Context,
    ) -> impl Iterator<Item = &'a Attachment> {
        let may_have_any = consumer.node != self.node && service.endpoint.crosses_nodes();
        let here =
            may_have_any.then(|| service.pool.belonging_on(&self.node, self.store().attachments()));
        here.into_iter()
            .flatten()
            .filter(move |producer| cx.ledger.dataplane.admits(grant(service, consumer, producer)))
    }
}

fn carrying(service: &Service<'_>, consumer: Ready<'_>, path: &plan::Path) -> Option<Wanted> {
    let attachments = service.store.attachments();
    let mut producers =
        path.producers.iter().filter_map(|producer| attachments.get(&producer.peer.key));
    match path.reach {
        Reach::Local => {
            let set = Set::local_to(service.endpoint, service.endpoint.selection.as_ref().ok()?);
            let pick = Pick::Among {
                set: SetId::of(&set),
                for_each_datagram: service.endpoint.is_spread(),
            };
            let mut wanted = route(service, consumer, pick)?;
            wanted.route.hosts = producers.map(|producer| host(service, producer)).collect();
            wanted.sets.push(set);
            Some(wanted)
        }
        Reach::Outbound(sids) => {
            let producer = producers.next()?;
            let pick = match sids {
                Some(sids) => {
                    Pick::AcrossFabric(producer.id(), grant(service, consumer, producer), sids.peer)
                }
                None => Pick::ThroughTunnel(producer.id(), NodeId::of(&producer.node)),
            };
            route(service, consumer, pick)
        }
        Reach::Inbound(_) => inbound(service, consumer, producers.next()?),
    }
}

/// The producer's half of a path. Through the tunnel it only guards, and the policy has the entrance.
fn inbound(service: &Service<'_>, consumer: Ready<'_>, producer: &Attachment) -> Option<Wanted> {
    let mut wanted = match service.store.transport() {
        Transport::Srv6 => route(
            service,
            consumer,
            Pick::FromFabric(producer.id(), sid(service.store, &consumer).ok()?),
        )?,
        Transport::Vxlan => {
            Wanted { id: id(service, consumer), route: refusal(consumer), sets: Vec::new() }
        }
    };
    wanted.id.inbound = Some(grant(service, consumer, producer));
    (wanted.route.is_guarded, wanted.route.hosts) = (false, vec![host(service, producer)]);
    Some(wanted)
}

fn route(service: &Service<'_>, consumer: Ready<'_>, pick: Pick) -> Option<Wanted> {
    let endpoint = service.endpoint;
    let pool = Set::Pool {
        selection: endpoint.selection.clone().ok()?,
        crosses_nodes: endpoint.crosses_nodes(),
    };
    let access = Access {
        consumer_uid: consumer.uid.clone(),
        service: model::Service::Address(endpoint.address),
        pick,
        pool: SetId::of(&pool),
        valid_until: None,
        rate_limit: None,
        affinity: None,
        rule: None,
        caller: None,
    };
    let route = Route { access: Some(access), ..refusal(consumer) };
    Some(Wanted { id: id(service, consumer), route, sets: vec![pool] })
}

fn refusal(consumer: Ready<'_>) -> Route {
    Route::refusal(TenantId::of(consumer.key.namespace()))
}

fn id(service: &Service<'_>, consumer: Ready<'_>) -> RouteId {
    RouteId { consumer: consumer.id(), target: service.target(), inbound: None }
}

fn grant(service: &Service<'_>, consumer: Ready<'_>, producer: &Attachment) -> Grant {
    Grant::of(&consumer.uid, &producer.uid, service.target(), service.endpoint.address)
}

fn host(service: &Service<'_>, producer: &Attachment) -> Host {
    let address = service.endpoint.address;
    Host { workload: producer.id(), address, is_own: producer.owns(address) }
}
