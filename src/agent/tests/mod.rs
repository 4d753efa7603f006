//! The controller of node-a, driven by hand against a fake dataplane.

mod costs;
mod fake;
mod pod_properties;
mod pods;
mod properties;
mod shares;

use std::collections::{BTreeMap, BTreeSet};

use jiff::{Timestamp, ToSpan};
use lab::model::{Change, INTERFACES, World};
use lab::objects::{Object, policy};
use prometheus_client::registry::Registry;

use super::controller::Controller;
use crate::dataplane::{Link, LinkEvent};
use crate::engine::{Part, Source, Subject};
use crate::model::step::Budget;
use crate::model::{Key, Name, WorkloadId};
use crate::sources::attachments::requeue::Mode;
use crate::sources::attachments::{AttachmentSource, policy_subject};
use crate::sources::pods::Sandbox;
use crate::testing::{NOW, Tenant, resolver, store, update};
use fake::{Fake, Operation};

const NODE: &str = "node-a";
/// It makes all work long work.
const CRAWL: Budget = Budget { length: std::time::Duration::ZERO, least_units: 1 };

struct Rig {
    controller: Controller,
    kernel: Fake,
    registry: Registry,
    /// Everything that the controller has been told.
    world: World,
    now: Timestamp,
    /// What the applier would hold: subjects handed out, and those to retry.
    scheduled: Vec<Subject>,
    /// Every workload that there has been.
    names: BTreeMap<WorkloadId, String>,
}

impl Rig {
    fn start(world: World, mode: Mode) -> Self {
        Self::start_on(Fake::default(), world, mode)
    }

    fn start_on(kernel: Fake, world: World, mode: Mode) -> Self {
        let named = world.all("VPCAttachment").map(Object::host_interface);
        kernel.0.lock().interfaces = named.chain(INTERFACES).map(Name::from).collect();
        let dataplane = Box::new(kernel.clone());
        let mut registry = Registry::default();
        let attachments = AttachmentSource::new(NODE, store([]), mode, false, &mut registry);
        let mut controller = Controller::of(attachments, dataplane, &mut registry);
        controller.apply(world.objects().map(|object| update(&Change::Put(object.clone()))), NOW);
        assert!(kernel.0.lock().operations.is_empty(), "nothing may happen before the sync");
        controller.start(NOW);
        controller.cx.budget = Budget::UNBOUNDED;
        let names = world.objects().map(name).collect();
        Self { controller, kernel, registry, world, now: NOW, scheduled: Vec::new(), names }
    }

    fn with(objects: Vec<Object>) -> Self {
        let mut world = World::default();
        objects.into_iter().for_each(|object| world.apply(&Change::Put(object)));
        Self::start(world, Mode::Exact)
    }

    fn apply(&mut self, changes: &[Change]) {
        changes.iter().for_each(|change| self.world.apply(change));
        self.names.extend(changes.iter().map(Change::object).map(name));
        self.controller.apply(changes.iter().map(update), self.now);
    }

    fn toggle(&mut self, interface: &str) {
        let link = Link { name: interface.into(), ..Link::default() };
        self.controller.apply_link_event(LinkEvent::Changed(link));
    }

    /// Runs one reconcile, if any is due.
    fn step(&mut self) -> bool {
        self.scheduled.extend(std::iter::from_fn(|| self.controller.hand_out()));
        if self.scheduled.is_empty() {
            return false;
        }
        let subject = self.scheduled.remove(0);
        if self.controller.reconcile(&subject).is_err() {
            self.scheduled.push(subject);
        }
        true
    }

    /// Returns what was done to the kernel since the last call.
    fn drain(&mut self) -> Vec<String> {
        self.kernel.0.lock().is_failing = false;
        while self.step() {}
        let operations = std::mem::take(&mut self.kernel.0.lock().operations);
        let describe = |operation| match operation {
            Operation::Install(id) => format!("install {}", self.names[&id]),
            Operation::Refuse(id) => format!("refuse {}", self.names[&id]),
            Operation::Remove(id) => format!("remove {}", self.names[&id]),
            Operation::WriteSet => "write a set".into(),
            Operation::TakeOver => "take over".into(),
        };
        operations.into_iter().map(describe).collect()
    }

    fn queued(&mut self) -> BTreeSet<Subject> {
        self.scheduled.extend(std::iter::from_fn(|| self.controller.hand_out()));
        self.scheduled.iter().cloned().collect()
    }

    /// Returns how many repairs it made.
    fn audit(&mut self) -> usize {
        let mut repairs = 0;
        for subject in self.controller.subjects() {
            let mut is_done = false;
            while !is_done {
                let audited = self.controller.audit(&subject);
                (repairs, is_done) = (repairs + audited.differences, audited.is_done);
            }
        }
        repairs
    }

    fn document(&self) -> crate::offline::Plan {
        let Controller { sources, cx } = &self.controller;
        let mut draft = sources.attachments.begin_document();
        while !sources.attachments.write_document(&mut draft, cx) {}
        let cluster_service_routes = sources.pods.write_document(cx).finish();
        crate::offline::Plan {
            policies: draft.policies,
            cluster_service_routes,
            confined_pods: sources.pods.confined_pods(cx),
        }
    }

    /// Clocks mostly run forward.
    fn pass_time(&mut self, generator: &mut lab::model::Generator) {
        self.now += generator.pick(&[1, 1, 5, 20, 30, 60, 200, -5]).seconds();
        self.controller.advance(self.now);
    }
}

fn name(object: &Object) -> (WorkloadId, String) {
    (WorkloadId::of(object.namespace(), &object.uid()), object.key())
}

fn dns_of(namespace: &str) -> Subject {
    policy_subject(Key::new(namespace, "dns"))
}

/// The route goes in before the refusal goes out.
const RESTORED: [&str; 4] = ["write a set", "write a set", "install blue/web", "remove blue/web"];

fn blue() -> (Tenant, Rig) {
    let blue = Tenant::new("blue", 1);
    let mut rig = Rig::with([blue.objects(), vec![resolver("a", NODE)]].concat());
    assert_eq!(rig.drain(), ["write a set", "write a set", "install blue/web", "take over"]);
    (blue, rig)
}

#[test]
fn a_new_consumer_costs_one_operation() {
    let (blue, mut rig) = blue();
    let new = blue.web.set("/metadata/name", "new").set("/status/hostInterface", "if0");
    rig.apply(&[Change::Put(new.clone())]);
    assert_eq!(rig.drain(), ["install blue/new"]);
    rig.apply(&[Change::Delete(new)]);
    assert_eq!(rig.drain(), ["remove blue/new"]);
}

#[test]
fn a_policy_in_conflict_loses_its_routes_before_any_reconcile() {
    let (blue, mut rig) = blue();
    let rival = blue.policy.set("/metadata/name", "rival");
    rig.apply(&[Change::Put(rival.clone())]);
    assert_eq!(
        rig.kernel.0.lock().routes.values().collect::<Vec<_>>(),
        [&crate::model::Route::refusal(crate::model::TenantId::of("blue"))]
    );
    assert_eq!(rig.drain(), ["refuse blue/web", "remove blue/web"]);
    rig.apply(&[Change::Put(rival.selecting("dns", "other"))]);
    assert_eq!(rig.drain(), RESTORED);
}

#[test]
fn deleting_one_of_two_rivals_gives_the_other_its_routes() {
    let (blue, mut rig) = blue();
    rig.apply(&[Change::Put(blue.policy.clone().set("/metadata/name", "rival"))]);
    rig.drain();
    rig.apply(&[Change::Delete(blue.policy)]);
    assert_eq!(rig.drain(), RESTORED);
}

#[test]
fn a_route_passes_between_policies_without_leaving_the_kernel() {
    let (blue, mut rig) = blue();
    let heir = blue.policy.clone().set("/metadata/name", "heir");
    rig.apply(&[Change::Delete(blue.policy), Change::Put(heir)]);
    assert_eq!(rig.drain(), [""; 0]);
}

#[test]
fn a_shared_route_has_the_latest_deadline_of_its_claimants() {
    let (blue, mut rig) = blue();
    let until =
        |name, seconds: i64| policy(name, &blue.endpoint).valid_until(NOW + seconds.seconds());
    let mut deadline_after = |change| {
        rig.apply(&[change]);
        rig.drain();
        rig.kernel.0.lock().routes.values().next().unwrap().access.as_ref().unwrap().valid_until
    };
    deadline_after(Change::Put(until("dns", 90)));
    assert_eq!(deadline_after(Change::Put(until("short", 30))), Some(NOW + 90.seconds()));
    assert_eq!(deadline_after(Change::Put(policy("dns", &blue.endpoint))), None);
    assert_eq!(deadline_after(Change::Delete(blue.policy.clone())), Some(NOW + 30.seconds()));
}

#[test]
fn a_retry_never_installs_a_route_that_was_withdrawn_meanwhile() {
    let (blue, mut rig) = blue();
    rig.kernel.0.lock().is_failing = true;
    rig.apply(&[Change::Put(
        blue.web.set("/metadata/name", "new").set("/status/hostInterface", "if0"),
    )]);
    rig.step();
    rig.apply(&[Change::Delete(blue.policy)]);
    assert_eq!(rig.drain(), ["remove blue/web"]);
}

#[test]
fn an_edit_goes_ahead_of_a_producers_fan_out() {
    let tenants: Vec<_> =
        (1..=200).map(|number| Tenant::new(&format!("t{number}"), number)).collect();
    let mut rig = Rig::with(tenants.iter().flat_map(Tenant::objects).collect());
    rig.apply(&[Change::Put(resolver("a", NODE))]);
    rig.apply(&[Change::Delete(tenants[98].policy.clone())]);
    rig.controller.reconcile_inline();
    assert_eq!(rig.controller.hand_out(), Some(dns_of("t99")));
}

/// Blue with ten more consumers, at a budget that takes a step for each.
fn crowd() -> (Tenant, Rig) {
    let blue = Tenant::new("blue", 1);
    let consumers = (0..10).map(|index| {
        blue.web
            .clone()
            .set("/metadata/name", format!("w{index}"))
            .set("/status/hostInterface", format!("w{index}"))
    });
    let mut rig =
        Rig::with([blue.objects(), consumers.collect(), vec![resolver("a", NODE)]].concat());
    rig.controller.cx.budget = CRAWL;
    rig.drain();
    (blue, rig)
}

#[test]
fn a_policy_counts_as_held_from_its_first_route_to_its_last() {
    let (blue, mut rig) = crowd();
    for (change, steps) in [
        (Change::Delete(blue.policy.clone()), 99),
        (Change::Put(blue.policy.clone()), 5),
        (Change::Delete(blue.policy), 99),
    ] {
        rig.apply(&[change]);
        for _ in 0..steps {
            rig.step();
            let is_reported_gone = rig.controller.sources.attachments.held_policies().count() == 0
                || rig.controller.revoked().count() == 1;
            assert!(!is_reported_gone || rig.kernel.0.lock().routes.is_empty());
        }
    }
    assert_eq!(
        (
            rig.controller.sources.attachments.held_policies().count(),
            rig.controller.revoked().count()
        ),
        (0, 1)
    );
}

#[test]
fn an_edit_is_judged_once_it_is_applied_although_a_producer_never_stops_flapping() {
    let (blue, mut rig) = crowd();
    rig.apply(&[Change::Put(
        blue.policy.set("/metadata/generation", 2).set("/spec/frontend/address", "fd53::2"),
    )]);
    let is_judged = |round: &usize| {
        let flapper = resolver("b", "node-b");
        rig.apply(&[if round.is_multiple_of(2) {
            Change::Put(flapper)
        } else {
            Change::Delete(flapper)
        }]);
        rig.step();
        rig.controller.sources.attachments.judgement(&Key::new("blue", "dns")).unwrap().generation
            == 2
    };
    assert!((0..500).find(is_judged).is_some());
    assert!(
        rig.kernel
            .0
            .lock()
            .routes
            .keys()
            .all(|route| route.target.address.to_string() == "fd53::2")
    );
}

#[test]
fn the_audit_repairs_and_counts_a_route_that_the_kernel_lost() {
    let (_, mut rig) = blue();
    rig.kernel.0.lock().routes.clear();
    assert_eq!(rig.audit(), 1);
    assert_eq!(rig.drain(), ["install blue/web"]);
    assert!(crate::metrics::encode(&rig.registry).contains("serviceroute_audit_repairs_total 1\n"));
}

#[test]
fn a_verdict_near_a_deadline_is_disputable_for_the_clock_skew() {
    let (blue, mut rig) = blue();
    rig.apply(&[Change::Put(blue.policy.valid_until(NOW + 60.seconds()))]);
    let at = |seconds: i64| {
        rig.controller
            .sources
            .attachments
            .disputable_until(&Key::new("blue", "dns"), NOW + seconds.seconds())
    };
    let settled = Some(NOW + 65.seconds());
    assert_eq!([at(54), at(55), at(64), at(65)], [None, settled, settled, None]);
}
