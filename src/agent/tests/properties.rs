//! Sound, exact and safe: random histories, checked against the lab's naive planner.

use itertools::Itertools;
use lab::model::{Generator, Planner, affected_by_change, affected_by_time, for_seeds};
use serde_json::{Value, json};

use super::*;
use crate::model::{Pick, Place, RouteId, Service};
use crate::sources::attachments::reconcile::Slot;

const STEPS: usize = 120;
const MODES: [Mode; 3] = [Mode::Exact, Mode::Conservative, Mode::All];

impl Rig {
    fn naive(&self) -> Planner<'_> {
        Planner { world: &self.world, now: self.now }
    }

    fn policies(&self) -> Vec<Value> {
        self.document().policies.iter().map(|policy| json!(policy)).collect()
    }

    /// The differences that a list finds after some changes went unseen, in any order.
    fn relist(&mut self, generator: &mut Generator) {
        let mut truth = self.world.clone();
        let mut latest = BTreeMap::new();
        for _ in 0..6 {
            let change = generator.change(&truth, self.now);
            truth.apply(&change);
            latest.insert(change.id(), change);
        }
        let mut changes = latest.into_values().collect_vec();
        generator.rng.shuffle(&mut changes);
        self.apply(&changes);
    }

    fn take_random_step(&mut self, generator: &mut Generator) {
        match generator.rng.u8(..20) {
            0 | 1 => self.pass_time(generator),
            2 | 3 => self.toggle(generator.pick(&INTERFACES)),
            4 => self.relist(generator),
            5 => self.kernel.0.lock().is_failing ^= true,
            6..10 => drop(self.step()),
            10 => self.controller.reconcile_inline(),
            _ => self.apply(&[generator.change(&self.world, self.now)]),
        }
    }

    fn assert_sound(&mut self) {
        self.drain();
        let expected = self.naive().plan(Some(NODE));
        assert_eq!(Planner::comparable(self.policies()), expected);
        assert_eq!(self.installed(), self.installable(&expected));
        assert_eq!(self.audit(), 0);
    }

    /// Each kernel route that carries new flows, with the producers that get them and its deadline.
    fn installed(&self) -> BTreeMap<String, (Value, Option<Timestamp>)> {
        let kernel = self.kernel.0.lock();
        let peer = |id: WorkloadId| match kernel.bindings.get(&id).map(|binding| &binding.place) {
            Some(Place::Interface(name)) => json!([id.0, name]),
            _ => json!([id.0, null]),
        };
        let routes = kernel.routes.iter().filter_map(|(id, route)| {
            let access = route.access.as_ref()?;
            let in_reach = |id: &WorkloadId| kernel.reach(*id).is_ok();
            let (producers, peer_sid): (Vec<_>, _) = match access.pick {
                Pick::Among { set, .. } => {
                    let members =
                        kernel.sets[&set].iter().filter(|member| in_reach(&member.workload));
                    (
                        members.map(|member| (member.workload, member.rank != Some(0))).collect(),
                        None,
                    )
                }
                Pick::AcrossFabric(producer, _, sid) => (vec![(producer, false)], Some(sid)),
                Pick::FromFabric(producer, sid) if in_reach(&producer) && self.is_planned(id) => {
                    (vec![(producer, false)], Some(sid))
                }
                _ => return None,
            };
            // Otherwise its first packet would find the producer gone from the endpoint.
            assert!(producers.iter().all(|(id, _)| {
                kernel.sets[&access.pool].iter().any(|member| member.workload == *id)
            }));
            let producers = producers
                .iter()
                .map(|&(id, drains)| json!([peer(id), drains]))
                .sorted_by_key(Value::to_string)
                .collect_vec();
            let Service::Address(service) = access.service else { return None };
            let key = json!([
                self.names[&id.consumer],
                id.target.address,
                id.target.protocol,
                id.target.port
            ]);
            let path = json!([peer(id.consumer), producers, service, peer_sid]);
            (!producers.is_empty()).then(|| (key.to_string(), (path, access.valid_until)))
        });
        routes.collect()
    }

    /// As opposed to being kept for the flows of a former producer.
    fn is_planned(&self, id: &RouteId) -> bool {
        let slots = self
            .controller
            .sources
            .attachments
            .held()
            .consumers
            .values()
            .flat_map(|consumer| &consumer.slots);
        slots.filter_map(|(_, slot)| slot.route()).any(|planned| planned.id == *id)
    }

    /// The same, worked out from the naive plan.
    fn installable(&self, plan: &[Value]) -> BTreeMap<String, (Value, Option<Timestamp>)> {
        let mut routes: BTreeMap<_, (_, Option<Timestamp>)> = BTreeMap::new();
        for route in plan.iter().flat_map(|policy| policy["routes"].as_array().unwrap()) {
            let producer = |producer: &Value| {
                Some(json!([self.usable(&producer["attachment"])?, producer["draining"]]))
            };
            let producers = route["producers"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(producer)
                .sorted_by_key(Value::to_string)
                .collect_vec();
            let Some(consumer) = self.usable(&route["consumer"]).filter(|_| !producers.is_empty())
            else {
                continue;
            };
            let id =
                json!([route["consumer"], route["frontend"], route["protocol"], route["port"]]);
            let deadline = route["validUntil"].as_str().map(|text| text.parse().unwrap());
            let path = json!([consumer, producers, route["service"], route["peerSID"]]);
            let (_, latest) = routes.entry(id.to_string()).or_insert((path, deadline));
            *latest = latest.zip(deadline).map(|(one, other)| one.max(other));
        }
        routes
    }

    fn attachment(&self, key: &Value) -> &Object {
        self.world.all("VPCAttachment").find(|attachment| *key == attachment.key()).unwrap()
    }

    /// A peer here needs an interface that exists and is its alone.
    fn usable(&self, key: &Value) -> Option<Value> {
        let attachment = self.attachment(key);
        let (interface, is_here) =
            (attachment.host_interface(), |object: &Object| object["status"]["node"] == NODE);
        if !is_here(attachment) {
            return Some(json!([name(attachment).0.0, null]));
        }
        let namers = self
            .naive()
            .ready()
            .filter(|other| is_here(other) && other.host_interface() == interface);
        (namers.count() == 1 && self.kernel.0.lock().interfaces.contains(interface))
            .then(|| json!([name(attachment).0.0, interface]))
    }
}

fn random(seed: u64, mode: Mode) -> (Generator, Rig) {
    let mut generator = Generator::new(seed);
    let rig = Rig::start(generator.populate(NOW), mode);
    (generator, rig)
}

#[test]
fn sound_once_the_queue_drains_in_every_mode_and_at_any_pace() {
    for_seeds(40, |seed| {
        for (mode, budget) in
            MODES.map(|mode| (mode, Budget::UNBOUNDED)).into_iter().chain([(Mode::Exact, CRAWL)])
        {
            let (mut generator, mut rig) = random(seed, mode);
            rig.controller.cx.budget = budget;
            for _ in 0..STEPS {
                rig.take_random_step(&mut generator);
                if generator.chance(8) {
                    rig.assert_sound();
                }
            }
            rig.assert_sound();
        }
    });
}

#[test]
fn sound_however_a_history_is_ordered_duplicated_or_batched() {
    for_seeds(40, |seed| {
        let (mut generator, mut straight) = random(seed, Mode::Exact);
        let start = straight.world.clone();
        let mut history = Vec::new();
        for _ in 0..STEPS / 2 {
            history.push(generator.change(&straight.world, NOW));
            straight.apply(&history[history.len() - 1..]);
        }
        straight.assert_sound();

        // Each object's own versions keep their order, as on any watch.
        let by_object = history.iter().cloned().sorted_by_key(Change::id).collect_vec();
        let reversed = history
            .iter()
            .cloned()
            .sorted_by_key(|change| std::cmp::Reverse(change.id()))
            .collect_vec();
        let duplicated =
            history.iter().flat_map(|change| [change.clone(), change.clone()]).collect_vec();
        let squashed = history.iter().cloned().rev().unique_by(Change::id).collect_vec();
        for variant in [by_object, reversed, duplicated, squashed] {
            let mut rig = Rig::start(start.clone(), generator.pick(&MODES));
            for batch in variant.chunks(generator.pick(&[1, 3, 1000])) {
                rig.apply(batch);
                rig.step();
            }
            rig.drain();
            assert_eq!(
                (rig.policies(), rig.installed()),
                (straight.policies(), straight.installed())
            );
        }
    });
}

#[test]
fn exact_requeues_what_the_table_gives_and_no_more() {
    for_seeds(40, |seed| {
        let (mut generator, mut rig) = random(seed, Mode::Exact);
        for _ in 0..STEPS {
            rig.drain();
            let (world, now) = (rig.world.clone(), rig.now);
            let before = Planner { world: &world, now };
            let through = |interface: &str| {
                let is_behind_interface = |key: &Value| {
                    let mut all = world.all("VPCAttachment");
                    all.any(|attachment| {
                        *key == attachment.key()
                            && attachment["status"]["node"] == NODE
                            && attachment.host_interface() == interface
                    })
                };
                let passes = |route: &Value| {
                    is_behind_interface(&route["consumer"])
                        || route["producers"]
                            .as_array()
                            .unwrap()
                            .iter()
                            .any(|producer| is_behind_interface(&producer["attachment"]))
                };
                let plan = before.plan(Some(NODE)).into_iter();
                // A consumer that is refused has a guard on its interface.
                let guards = |policy: &Value| {
                    let object =
                        before.policies().find(|object| policy["policy"] == object.key()).unwrap();
                    (policy["accepted"] == true || !object["spec"]["frontend"].is_null())
                        && before
                            .consumers(object)
                            .iter()
                            .any(|consumer| is_behind_interface(&consumer.key().into()))
                };
                let users = plan.filter(|policy| {
                    guards(policy) || policy["routes"].as_array().unwrap().iter().any(passes)
                });
                users
                    .map(|policy| policy["policy"].as_str().unwrap().to_owned())
                    .collect::<BTreeSet<_>>()
            };
            let expected = match generator.rng.u8(..10) {
                0 => {
                    rig.pass_time(&mut generator);
                    affected_by_time(before, rig.naive())
                }
                1 => {
                    let interface = generator.pick(&INTERFACES);
                    rig.toggle(interface);
                    through(interface)
                }
                _ => {
                    let change = generator.change(&world, now);
                    rig.apply(std::slice::from_ref(&change));
                    let mut expected = affected_by_change(before, rig.naive(), change.object());
                    // An interface that starts or stops being shared has as good as gone or come.
                    for interface in INTERFACES {
                        let namers = [before, rig.naive()].map(|planner| {
                            let here = planner
                                .ready()
                                .filter(|attachment| attachment["status"]["node"] == NODE);
                            here.filter(|attachment| attachment.host_interface() == interface)
                                .count()
                        });
                        if matches!(namers, [1, 2] | [2, 1]) {
                            expected.extend(through(interface));
                        }
                    }
                    expected
                }
            };
            let queued = rig.queued();
            assert_eq!(
                queued
                    .iter()
                    .filter_map(|subject| match subject {
                        Subject::Of(_, Part::Grantor(policy)) => Some(policy.to_string()),
                        _ => None,
                    })
                    .collect::<BTreeSet<_>>(),
                expected
            );
        }
    });
}

#[test]
fn safe_a_policy_in_conflict_never_has_a_route_even_between_reconciles() {
    let conflicts_seen = std::cell::Cell::new(0);
    for_seeds(40, |seed| {
        let (mut generator, mut rig) = random(seed, MODES[seed as usize % 3]);
        for _ in 0..STEPS {
            rig.take_random_step(&mut generator);
            let rivals = rig.naive().rivals();
            conflicts_seen.update(|seen| seen + rivals.len());
            let slots = rig
                .controller
                .sources
                .attachments
                .held()
                .consumers
                .values()
                .flat_map(|consumer| consumer.slots.iter().map(|slot| (consumer.id, slot)));
            let innocent = slots
                .filter(|(_, (policy, _))| !rivals.contains_key(&policy.to_string()))
                .collect_vec();
            let kernel = rig.kernel.0.lock();
            let carrying = kernel.routes.iter().filter(|(_, route)| {
                route.access.as_ref().is_some_and(|access| access.pick != Pick::Nobody)
            });
            // Only a route that the kernel refused to remove may stay.
            for (id, _) in carrying.filter(|(id, _)| !kernel.stuck.contains(id)) {
                let grants = |(consumer, (_, slot)): &(WorkloadId, &(Key, Slot))| {
                    slot.route().is_some_and(|granted| granted.id == *id)
                        || id.inbound.is_some() && *consumer == id.consumer
                };
                assert!(innocent.iter().any(grants), "{id:?}");
            }
            drop(kernel);
            for policy in rig
                .policies()
                .iter()
                .filter(|policy| rivals.contains_key(policy["policy"].as_str().unwrap()))
            {
                assert_eq!(policy["routes"], json!([]));
            }
        }
    });
    assert!(conflicts_seen.get() > 0, "the generator made no conflict");
}
