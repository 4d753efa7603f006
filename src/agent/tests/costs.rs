//! A seeded search for a shape of cell, and an event in it, whose cost grows faster than the change.
//! It counts operations, never time.

use itertools::Itertools;
use lab::Family::V6;
use lab::builtin::{node, pod};
use lab::model::for_seeds;
use lab::objects::{attachment, endpoint, router, vrf};
use lab::pods::{route, service, slices};
use serde_json::json;

use super::*;
use crate::testing::operations;

const GROWTH: usize = 4;

/// The ways in which a cell can be large. Only `Tenants` and `Services` concern anyone but `big`.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumIter)]
enum Dimension {
    Tenants,
    Consumers,
    Copies,
    NarrowPolicies,
    Producers,
    Services,
    Routes,
    Entries,
    Pods,
    Nodes,
    /// Of one Service, and of one pod.
    Ports,
    Labels,
}

#[derive(Clone, Debug)]
struct Shape {
    /// By `Dimension`.
    sizes: Vec<usize>,
    is_spread: bool,
    copies_conflict: bool,
    has_local_producer: bool,
    consumers_are_local: bool,
}

impl Shape {
    fn draw(rng: &mut fastrand::Rng) -> Self {
        let sizes =
            <Dimension as strum::IntoEnumIterator>::iter().map(|_| rng.usize(2..6)).collect();
        let [is_spread, copies_conflict, has_local_producer, consumers_are_local] =
            [(); 4].map(|()| rng.bool());
        Self { sizes, is_spread, copies_conflict, has_local_producer, consumers_are_local }
    }

    fn grown(mut self, dimension: Dimension) -> Self {
        self.sizes[dimension as usize] *= GROWTH;
        self
    }

    fn each(&self, dimension: Dimension) -> std::ops::Range<usize> {
        0..self.sizes[dimension as usize]
    }

    /// Each list's first object is one that an event may hit.
    fn attachments(&self) -> Vec<Vec<Object>> {
        let big = Tenant::new("big", 1);
        let shared = big.endpoint.clone().selecting("role", "big");
        let shared = if self.is_spread { shared.spread(53) } else { shared };
        let far = |number| format!("node-{number}");
        let consumer = |number: usize| {
            let node =
                if self.consumers_are_local && number.is_multiple_of(2) { NODE } else { "node-z" };
            attachment(&format!("w{number}"), &big.vpc, node)
                .consumer()
                .label("shard", &number.to_string())
        };
        let copy = |number| match self.copies_conflict {
            true => big.policy.clone().set("/metadata/name", format!("copy-{number}")),
            false => policy(&format!("copy-{number}"), &shared).pinned(&big.vpc),
        };
        let other = endpoint("big/other", V6.service(2)).selecting("role", "big");
        let narrow = |number: usize| {
            policy(&format!("narrow-{number}"), &other)
                .pinned(&big.vpc)
                .selecting("shard", &number.to_string())
        };
        let home =
            |number| if number == 1 && self.has_local_producer { NODE.into() } else { far(number) };
        let producer =
            |number| resolver(&format!("big-{number}"), &home(number)).label("role", "big");
        let nodes = self
            .each(Dimension::Producers)
            .map(far)
            .chain([NODE.into(), "node-z".into()])
            .collect_vec();
        let tenant = |number| Tenant::new(&format!("t{number}"), 10 + number as u16).objects();
        vec![
            self.each(Dimension::Consumers).map(consumer).collect(),
            self.each(Dimension::Copies).map(copy).collect(),
            self.each(Dimension::NarrowPolicies).map(narrow).collect(),
            self.each(Dimension::Producers).map(producer).collect(),
            nodes.iter().zip(1..).map(|(node, id)| router(node, id)).collect(),
            nodes
                .iter()
                .flat_map(|node| [vrf(&lab::resolvers_vpc(), node), vrf(&big.vpc, node)])
                .collect(),
            [resolver("shared", NODE)]
                .into_iter()
                .chain(self.each(Dimension::Tenants).flat_map(tenant))
                .collect(),
            vec![big.vpc.clone()],
            vec![shared.clone(), other.clone()],
        ]
    }

    fn pods(&self) -> Vec<Vec<Object>> {
        let backend = |number| {
            pod(&format!("big/backend-{number}"), &[&format!("10.8.0.{number}"), "fd08::1"])
                .set("/spec/nodeName", format!("node-{number}"))
        };
        let backends = self.each(Dimension::Entries).map(backend).collect_vec();
        let entries = backends.iter().map(|backend| (backend, "ready")).collect_vec();
        let to_big = |number| {
            route(&format!("big-{number}"), "big/store")
                .set("/spec/addresses", [format!("198.19.0.{number}")])
                .set("/spec/from/namespaceSelector/matchLabels/size", "big")
        };
        let unused = |number| {
            let service = service(&format!("big/unused-{number}"));
            slices(&service, &entries[..1]).into_iter().chain([service])
        };
        let labelled = |pod: Object| {
            self.each(Dimension::Labels)
                .fold(pod, |pod, number| pod.label(&format!("l{number}"), "x"))
        };
        let ports = self
            .each(Dimension::Ports)
            .map(|port| json!({"name": format!("p{port}"), "protocol": "TCP", "port": 80 + port}))
            .collect_vec();
        vec![
            self.each(Dimension::Pods)
                .map(|number| labelled(pod(&format!("big/web-{number}"), &["10.9.0.2"])))
                .collect(),
            self.each(Dimension::Routes).map(to_big).collect(),
            self.each(Dimension::Services).flat_map(unused).collect(),
            self.each(Dimension::Nodes)
                .map(|number| {
                    node(&format!("node-{number}"), &format!("10.7.0.{number}"), "192.0.2.1")
                })
                .collect(),
            slices(&service("big/store"), &entries).map(|slice| slice.set("/ports", &ports)).into(),
            vec![service("big/store").set("/spec/ports", &ports)],
            vec![Object::new("v1", "Namespace", "big").label("size", "big")],
        ]
    }

    fn build(&self) -> (Rig, Vec<Object>) {
        let lists = [self.attachments(), self.pods()].concat();
        let objects =
            [lists.concat(), quiet(), vec![Object::new("v1", "Namespace", "quiet")]].concat();
        let mut rig = Rig::with(objects);
        rig.drain();
        (rig, lists.into_iter().map(|mut list| list.swap_remove(0)).collect())
    }
}

/// A small tenant of each source, which shares nothing with `big`.
fn quiet() -> Vec<Object> {
    let (tenant, service) = (Tenant::new("quiet", 9), service("quiet/resolver"));
    let backend = pod("quiet/resolver", &["10.8.1.1", "fd08::2"]);
    let route = route("quiet", "quiet/resolver")
        .set("/spec/from/namespaceSelector/matchLabels/kubernetes.io~1metadata.name", "quiet");
    [
        tenant.objects(),
        slices(&service, &[(&backend, "ready")]).into(),
        vec![service, backend, route],
    ]
    .concat()
}

impl Rig {
    /// The operations in all, and in the costliest step, as the object goes and comes back.
    fn cost(&mut self, object: &Object) -> [usize; 2] {
        let mut steps = Vec::new();
        for change in [Change::Delete(object.clone()), Change::Put(object.clone())] {
            let update = update(&change);
            steps.push(operations(|| self.controller.apply([update], NOW)));
            let mut has_more = true;
            while has_more {
                steps.push(operations(|| has_more = self.step()));
            }
        }
        [steps.iter().sum(), steps.into_iter().max().unwrap_or_default()]
    }
}

/// Runs `check` on the costs of each event, before and after one dimension grows again.
fn search(budget: Budget, check: impl Fn(Dimension, &Object, bool, [[usize; 2]; 2]) -> bool) {
    // What routes have in common is interned for the whole process, so a search over the same shapes on
    // another thread would decide which of those lookups find something.
    static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let dimensions = <Dimension as strum::IntoEnumIterator>::iter().collect_vec();
    for_seeds(36, |seed| {
        let dimension = dimensions[seed as usize % dimensions.len()];
        let shape = Shape::draw(&mut fastrand::Rng::with_seed(seed)).grown(dimension);
        let [(small, loud), (large, _)] =
            [shape.clone(), shape.clone().grown(dimension)].map(|shape| shape.build());
        let mut rigs = [small, large];
        rigs.iter_mut().for_each(|rig| rig.controller.cx.budget = budget);
        let events = loud
            .into_iter()
            .map(|object| (object, false))
            .chain(quiet().into_iter().map(|object| (object, true)));
        for (object, is_quiet) in events {
            let costs = rigs.each_mut().map(|rig| rig.cost(&object));
            let event = format!("{} {}", object.kind(), object.key());
            assert!(
                check(dimension, &object, is_quiet, costs),
                "{event} costs {costs:?} as {dimension:?} grow in {shape:?}"
            );
        }
    });
}

#[test]
fn a_quiet_tenants_events_cost_the_same_in_any_cell_and_no_event_outgrows_it() {
    search(Budget::UNBOUNDED, |dimension, object, is_quiet, [[small, _], [large, _]]| {
        // A route is matched against each pod of this node, of which a kubelet allows few.
        let scans_pods = dimension == Dimension::Pods && object.kind() == "ClusterServiceRoute";
        large <= small * if is_quiet && !scans_pods { 1 } else { GROWTH + 1 }
    });
}

/// A step may still name each policy that its event affects, and write one producer set.
#[test]
fn no_step_grows_with_the_consumers_or_the_rest_of_the_cluster() {
    search(CRAWL, |dimension, object, _, [[_, small], [_, large]]| match dimension {
        // These look for a path that they affect until they find one, within a budget of their own.
        _ if object.kind().starts_with("BGP") => true,
        Dimension::Consumers | Dimension::Services | Dimension::Nodes => large <= small,
        _ => large <= small * (GROWTH + 1),
    });
}
