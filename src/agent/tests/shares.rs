//! Small, full tables: a tenant within an equal share has all that it would have in large ones.

use itertools::Itertools;
use lab::builtin::pod;
use lab::model::{Planner, for_seeds};
use lab::pods::{route, service, slices};
use serde_json::json;

use super::*;
use crate::dataplane::Capacity;

const TENANTS: [&str; 4] = ["amber", "blue", "coral", "dun"];
/// A modest tenant has at most two pods, two ports and two backends, in two families.
const MODEST: usize = 2;
const CAPACITY: Capacity =
    Capacity { routes: 8 * TENANTS.len(), guards: 4 * TENANTS.len(), members: 8 * TENANTS.len() };

/// What a tenant may write: its pods, and a Service with as many ports and backends as it likes.
fn change(tenant: &str, most: usize, rng: &mut fastrand::Rng, world: &World) -> Vec<Change> {
    if rng.bool() {
        let name = format!("web-{}", rng.usize(..most));
        let old = world.get("Pod", tenant, &name).cloned();
        let new = || Change::Put(pod(&format!("{tenant}/{name}"), &["10.9.0.2", "fd09::2"]));
        return vec![old.filter(|_| rng.u8(..3) == 0).map_or_else(new, Change::Delete)];
    }
    let ports = (0..rng.usize(1..=most))
        .map(|port| json!({"name": format!("p{port}"), "protocol": "UDP", "port": 53 + port}));
    let (ports, service) = (ports.collect_vec(), service(&format!("{tenant}/own")));
    let backend = |number| {
        pod(
            &format!("{tenant}/b{number}"),
            &[&format!("10.8.0.{number}"), &format!("fd08::{number}")],
        )
        .set("/spec/nodeName", "node-b")
    };
    let backends = (1..=rng.usize(..=most)).map(backend).collect_vec();
    let slices = slices(&service, &backends.iter().map(|backend| (backend, "ready")).collect_vec());
    let slices = slices.map(|slice| slice.set("/ports", &ports));
    [service.set("/spec/ports", &ports)].into_iter().chain(slices).map(Change::Put).collect()
}

impl Rig {
    /// What does not fit is tried for ever, so the queue never drains.
    fn try_everything_twice(&mut self, check: impl Fn(&Self)) {
        for _ in 0..2 {
            for _ in 0..self.queued().len() {
                self.step();
                self.scheduled = std::mem::take(&mut self.scheduled).into_iter().unique().collect();
                check(self);
            }
        }
    }

    fn assert_within_capacity_and_sealed(&self) {
        let kernel = self.kernel.0.lock();
        let guards: BTreeSet<_> =
            kernel.routes.keys().map(|id| (id.consumer, id.target.address)).collect();
        assert!(
            kernel.routes.values().filter(|route| route.access.is_some()).count()
                <= CAPACITY.routes
        );
        assert!(guards.len() <= CAPACITY.guards);
        assert!(kernel.sets.values().map(Vec::len).sum::<usize>() <= CAPACITY.members);
        for pod in &kernel.vouched {
            assert_eq!(guards.iter().filter(|guard| guard.0 == *pod).count(), 2, "it could leak");
        }
    }

    fn assert_served(&self, tenant: &str) {
        let naive = Planner { world: &self.world, now: NOW };
        for pod in naive.pods_on(NODE).filter(|pod| pod.namespace() == tenant) {
            assert_eq!(self.access(name(pod).0), naive.access(pod), "{}", pod.key());
        }
    }
}

#[test]
fn safe_nothing_that_a_tenant_writes_costs_a_modest_one_a_route_in_full_tables() {
    let overflows = std::cell::RefCell::new(BTreeSet::new());
    for_seeds(12, |seed| {
        let (mut rng, mut world, kernel) =
            (fastrand::Rng::with_seed(seed), World::default(), Fake::default());
        let namespaces = TENANTS.map(|name| Object::new("v1", "Namespace", name));
        namespaces
            .into_iter()
            .chain([route("own", "*/own")])
            .for_each(|object| world.apply(&Change::Put(object)));
        kernel.0.lock().capacity = Some(CAPACITY);
        let mut rig = Rig::start_on(kernel, world, Mode::Exact);
        let (modest, _) = TENANTS.split_at(rng.usize(1..TENANTS.len()));
        for _ in 0..60 {
            let tenant = TENANTS[rng.usize(..TENANTS.len())];
            let most = if modest.contains(&tenant) { MODEST } else { 9 };
            rig.apply(&change(tenant, most, &mut rng, &rig.world));
            rig.try_everything_twice(|rig| {
                rig.assert_within_capacity_and_sealed();
                modest
                    .iter()
                    .filter(|other| **other != tenant)
                    .for_each(|other| rig.assert_served(other));
            });
            modest.iter().for_each(|tenant| rig.assert_served(tenant));
            overflows
                .borrow_mut()
                .extend(rig.controller.troubles().into_iter().map(|trouble| trouble.why));
        }
        // With the pressure gone, everyone has everything again.
        let surplus = rig
            .world
            .objects()
            .filter(|object| TENANTS[modest.len()..].contains(&object.namespace()));
        let surplus = surplus.filter(|object| object.kind() != "Pod" || object.name() != "web-0");
        rig.apply(&surplus.cloned().map(Change::Delete).collect_vec());
        rig.drain();
        TENANTS.iter().for_each(|tenant| rig.assert_served(tenant));
    });
    let overflows = overflows.into_inner().into_iter().join(" ");
    assert!(
        ["routes map", "guards map", "members map"].iter().all(|map| overflows.contains(map)),
        "{overflows}"
    );
}
