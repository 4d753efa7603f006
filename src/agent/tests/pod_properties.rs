//! Sound, exact and safe for pods: random histories, checked against the lab's naive planner.

use itertools::Itertools;
use lab::model::{Access, Generator, NODES, Planner, for_seeds};
use serde_json::{Value, json};

use super::*;
use crate::model::{Member, NodeId, Pick, RouteId, Target};
use crate::sources::pods::{ID, pod_subject};

const STEPS: usize = 120;

impl Rig {
    fn take_random_pod_step(&mut self, generator: &mut Generator) {
        match generator.rng.u8(..20) {
            0 | 1 => self.pass_time(generator),
            2 => self.kernel.0.lock().is_failing ^= true,
            3 => self.controller.reconcile_inline(),
            4..9 => drop(self.step()),
            _ => self.apply(&[generator.change_pods(&self.world, self.now)]),
        }
    }

    /// What the kernel gives one pod, in the naive planner's form.
    pub(super) fn access(&self, pod: WorkloadId) -> BTreeMap<String, Access> {
        let kernel = self.kernel.0.lock();
        let describe = |member: &Member| {
            let node = member
                .node
                .map_or(NODE, |id| NODES.into_iter().find(|node| NodeId::of(node) == id).unwrap());
            let address = member.address.unwrap();
            format!("{} {} {node}", address.ip(), address.port())
        };
        let routes = kernel.routes.iter().filter(|(id, _)| id.consumer == pod).filter_map(
            |(RouteId { target, .. }, route)| {
                let access = route.access.as_ref()?;
                let Pick::Among { set, .. } = access.pick else { panic!("{access:?} has no set") };
                let members = |set| kernel.sets.get(&set).into_iter().flatten();
                let best = members(set).filter_map(|member| member.rank).min();
                let access = Access {
                    takers: members(set)
                        .filter(|member| best.is_some() && member.rank == best)
                        .map(describe)
                        .collect(),
                    keepers: members(access.pool).map(describe).collect(),
                    valid_until: json!(access.valid_until),
                    affinity_seconds: access.affinity.map(|timeout| timeout.as_secs()),
                };
                Some((json!([target.address, target.protocol, target.port]).to_string(), access))
            },
        );
        routes.collect()
    }

    /// Returns how many routes have a producer.
    fn assert_pods_sound(&mut self) -> usize {
        self.drain();
        let naive = Planner { world: &self.world, now: self.now };
        let (mut guarded, mut served) = (BTreeSet::new(), BTreeSet::new());
        for pod in naive.pods_on(NODE) {
            let expected = naive.access(pod);
            assert_eq!(self.access(name(pod).0), expected, "{}", pod.key());
            guarded.extend(
                naive.guarded(pod).iter().map(|address| (name(pod).0, address.to_string())),
            );
            served.extend(
                expected
                    .iter()
                    .filter(|entry| !entry.1.takers.is_empty())
                    .map(|(dials, access)| (pod.key(), dials.clone(), access.takers.len())),
            );
        }
        let kernel = self.kernel.0.lock();
        assert!(kernel.routes.values().all(|route| route.is_guarded));
        assert_eq!(
            kernel
                .routes
                .keys()
                .map(|id| (id.consumer, id.target.address.to_string()))
                .collect::<BTreeSet<_>>(),
            guarded
        );
        assert_eq!(
            kernel.bindings.keys().copied().collect_vec(),
            naive.pods_on(NODE).map(|pod| name(pod).0).sorted().collect_vec()
        );
        let used: BTreeSet<_> =
            kernel.routes.values().filter_map(|route| Some(route.access.as_ref()?.pool)).collect();
        assert!(kernel.sets.keys().all(|set| used.contains(set)), "a set outlived its routes");
        let ends = self.world.all("Node").map(|node| {
            (
                NodeId::of(node.name()),
                node["status"]["addresses"][0]["address"].as_str().unwrap().parse().unwrap(),
            )
        });
        assert_eq!(kernel.nodes, ends.collect());
        let entrance = |(namespace, entrance): (&str, String)| {
            let (uid, address, protocol, port): (String, _, _, _) =
                serde_json::from_str(&entrance).unwrap();
            (WorkloadId::of(namespace, &uid).0, Target::new(address, protocol, port))
        };
        assert_eq!(
            kernel
                .entrances
                .iter()
                .map(|id| (id.inbound.unwrap().0, id.target))
                .collect::<BTreeSet<_>>(),
            naive.entrances(NODE).into_iter().map(entrance).collect()
        );
        let fenced =
            naive.service_routes().flat_map(|route| route["spec"]["addresses"].as_array().unwrap());
        assert_eq!(
            kernel.fence.iter().map(ToString::to_string).collect::<BTreeSet<_>>(),
            fenced.map(|address| address.as_str().unwrap().into()).collect()
        );
        let is_known = |pod: &&Object| self.world.get("Namespace", "", pod.namespace()).is_some();
        assert_eq!(
            kernel.vouched,
            naive.pods_on(NODE).filter(is_known).map(|pod| name(pod).0).collect()
        );
        drop(kernel);

        let plans = self.document().cluster_service_routes;
        let reasons = naive
            .service_routes()
            .map(|route| (route.name().to_owned(), naive.route_reason(route).to_owned()));
        assert_eq!(
            plans.iter().map(|plan| (plan.route.clone(), plan.reason.to_string())).collect_vec(),
            reasons.collect_vec()
        );
        let routes = plans.iter().flat_map(|plan| &plan.routes);
        let planned = routes.map(|route| {
            (
                route.consumer.to_string(),
                json!([route.frontend, route.protocol, route.port]).to_string(),
                route.producers,
            )
        });
        assert_eq!(planned.collect::<BTreeSet<_>>(), served);
        assert_eq!(self.audit(), 0);
        served.len()
    }
}

fn random(seed: u64) -> (Generator, Rig) {
    let mut generator = Generator::new(seed);
    let rig = Rig::start(generator.populate_pods(NOW), Mode::Exact);
    (generator, rig)
}

#[test]
fn sound_once_the_queue_drains() {
    let served = std::cell::Cell::new(0);
    for_seeds(60, |seed| {
        let (mut generator, mut rig) = random(seed);
        rig.controller.cx.budget = generator.pick(&[Budget::UNBOUNDED, CRAWL]);
        for step in 0..STEPS {
            if step % 6 == 0 {
                served.set(served.get() + rig.assert_pods_sound());
            }
            rig.take_random_pod_step(&mut generator);
        }
    });
    assert!(served.get() > 0, "the generator made no route");
}

#[test]
fn sound_however_a_history_is_ordered_duplicated_or_batched() {
    for_seeds(30, |seed| {
        let (mut generator, straight) = random(seed);
        let mut world = straight.world.clone();
        let step = |_| {
            let change = generator.change_pods(&world, NOW);
            world.apply(&change);
            change
        };
        let history = (0..STEPS / 2).map(step).collect_vec();
        let reversed = history
            .iter()
            .cloned()
            .sorted_by_key(|change| std::cmp::Reverse(change.id()))
            .collect();
        let duplicated =
            history.iter().flat_map(|change| [change.clone(), change.clone()]).collect();
        let squashed = history.iter().cloned().rev().unique_by(Change::id).collect_vec();
        for variant in [reversed, duplicated, squashed] {
            let mut rig = Rig::start(straight.world.clone(), Mode::Exact);
            for batch in variant.chunks(generator.pick(&[1, 3, 1000])) {
                rig.apply(batch);
                rig.step();
            }
            rig.assert_pods_sound();
        }
    });
}

/// What a pod's reconcile reads of an object of this kind.
fn pods_view(planner: Planner<'_>, pod: WorkloadId, kind: &str) -> Value {
    let Some(pod) = planner.pods_on(NODE).find(|local| name(local).0 == pod) else {
        return Value::Null;
    };
    let routes = planner.routes_selecting(pod).into_iter();
    let service = |route: &Object| {
        let [namespace, name] = planner.service_name(route, pod);
        let is_dialled = route["spec"]["addresses"]
            .as_array()
            .unwrap()
            .iter()
            .any(|address| planner.guarded(pod).contains(address.as_str().unwrap()));
        json!(
            planner
                .world
                .get("Service", &namespace, &name)
                .filter(|_| is_dialled)
                .map(|service| &service["spec"])
        )
    };
    match kind {
        "Pod" => json!([pod["metadata"]["labels"], pod["status"]["podIPs"]]),
        "Namespace" => json!([
            planner.world.get(kind, "", pod.namespace()).is_some(),
            routes.map(Object::name).collect::<Value>()
        ]),
        "Service" => routes.map(service).collect(),
        _ => Value::Null,
    }
}

#[test]
fn exact_an_event_requeues_the_pods_that_read_it_and_the_sets_of_its_service() {
    for_seeds(60, |seed| {
        let (mut generator, mut rig) = random(seed);
        for _ in 0..STEPS {
            rig.drain();
            let (world, change) = (rig.world.clone(), generator.change_pods(&rig.world, NOW));
            let object = change.object();
            rig.apply(std::slice::from_ref(&change));
            let queued = rig.queued();
            let [before, after] = [&world, &rig.world].map(|world| Planner { world, now: NOW });

            let pods = before.pods_on(NODE).chain(after.pods_on(NODE)).map(|pod| name(pod).0);
            let readers = pods.filter(|&id| {
                pods_view(before, id, object.kind()) != pods_view(after, id, object.kind())
            });
            let queued_pods = queued
                .iter()
                .filter(|subject| matches!(subject, Subject::Of(_, Part::Consumer(_))))
                .cloned();
            assert_eq!(
                queued_pods.collect::<BTreeSet<_>>(),
                readers.map(pod_subject).collect(),
                "{change:?}"
            );

            let versions = [before, after].map(|planner| planner.world.version_of(object));
            let services = versions.iter().flatten().flat_map(|version| match version.kind() {
                "Service" => vec![Key::new(version.namespace(), version.name())],
                "EndpointSlice" => vec![Key::new(
                    version.namespace(),
                    version["metadata"]["labels"]["kubernetes.io/service-name"].as_str().unwrap(),
                )],
                "Node" => {
                    let pods = &rig.controller.sources.pods;
                    let used = rig.controller.cx.ledger.sets().map(|set| pods.service_of(set));
                    pods.store().routes().map(|route| &route.service).chain(used).cloned().collect()
                }
                _ => Vec::new(),
            });
            let services = services.collect_vec();
            let [old, new] = versions.map(|version| {
                version.map(|object| object.clone().without("/metadata/annotations").0)
            });
            for subject in &queued {
                let is_affected = match subject {
                    Subject::Set(id) => {
                        services.contains(rig.controller.sources.pods.service_of(*id))
                    }
                    Subject::Of(ID, Part::Grantor(key))
                        if object.kind() == "ClusterServiceRoute" =>
                    {
                        key.name() == object.name()
                    }
                    Subject::Of(ID, Part::Grantor(key)) => services
                        .contains(&rig.controller.sources.pods.store().route(key).unwrap().service),
                    Subject::Of(ID, Part::Consumer(_)) => true,
                    Subject::Of(ID, Part::Entrances(_)) => true,
                    Subject::Of(..) => false,
                };
                assert!(is_affected && old != new, "{subject} after {change:?}");
            }
        }
    });
}

#[test]
fn safe_nothing_that_a_tenant_writes_changes_another_namespaces_routes() {
    for_seeds(60, |seed| {
        let (mut generator, mut rig) = random(seed);
        for _ in 0..STEPS {
            rig.drain();
            let change = generator.change_pods(&rig.world, NOW);
            let (tenant, naive) =
                (change.object().namespace(), Planner { world: &rig.world, now: NOW });
            // An administrator who routes to a tenant's Service has chosen to depend on it.
            let is_bystander = |pod: &&Object| {
                !tenant.is_empty()
                    && pod.namespace() != tenant
                    && naive
                        .routes_selecting(pod)
                        .iter()
                        .all(|route| naive.service_name(route, pod)[0] != tenant)
            };
            let bystanders =
                naive.pods_on(NODE).filter(is_bystander).map(|pod| name(pod).0).collect_vec();
            let before = bystanders.iter().map(|&pod| rig.access(pod)).collect_vec();
            rig.kernel.0.lock().is_failing = generator.chance(4);
            rig.apply(std::slice::from_ref(&change));
            for _ in 0..4 {
                rig.step();
                assert_eq!(
                    bystanders.iter().map(|&pod| rig.access(pod)).collect_vec(),
                    before,
                    "{change:?}"
                );
            }
        }
    });
}
