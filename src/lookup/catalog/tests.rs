//! What depends on the order of events or on time. The matching cases run against both sources and
//! a real API server, in `tests/e2e/lookup`.

use std::time::Duration;

use itertools::Itertools;
use lab::builtin::{pod, service, service_entry, slice};
use lab::objects::Object;
use serde_json::json;

use super::*;

const GRACE: Duration = Duration::from_secs(120);
const ADDRESS: &str = "10.0.0.1";

struct Scene {
    catalog: Catalog,
    now: Instant,
}

impl Scene {
    fn new() -> Self {
        let mut catalog = Catalog::new(&Settings::default());
        Resource::iter().for_each(|resource| catalog.note_read(resource, Ok(())));
        Self { catalog, now: Instant::now() }
    }

    fn set(&mut self, object: &Object, exists: bool) {
        let (resource, key) =
            (object.kind().parse().unwrap(), Key::new(object.namespace(), object.name()));
        let trimmed =
            Trimmer(Settings::default()).trim(resource, &key, &object.to_string()).unwrap();
        self.catalog.set(resource, key, exists.then_some(trimmed), self.now);
    }

    fn answer(&self) -> Answer {
        self.catalog.answer(&Query::Address(ADDRESS.parse().unwrap()), self.now)
    }

    /// The name of what holds `ADDRESS`, or the answer's state.
    fn holder(&self) -> String {
        match self.answer() {
            Answer::Found(identity) => identity.name,
            other => format!("{other:?}"),
        }
    }
}

#[test]
fn a_reused_address_is_the_running_pods_in_any_event_order() {
    let finished = pod("a/finished", &[ADDRESS]).set("/status/phase", "Succeeded");
    let (deleted, running) = (pod("a/deleted", &[ADDRESS]), pod("z/running", &[ADDRESS]));
    for order in
        [(&finished, true), (&deleted, false), (&running, true)].into_iter().permutations(3)
    {
        let mut scene = Scene::new();
        scene.set(&deleted, true);
        order.into_iter().for_each(|(pod, exists)| scene.set(pod, exists));
        assert_eq!(scene.holder(), "running");

        scene.now += GRACE;
        scene.set(&finished, false);
        assert_eq!(scene.holder(), "running");
    }
}

#[test]
fn an_address_is_its_latest_holders_in_any_event_order() {
    let at = |minute| format!("2026-01-01T00:0{minute}:00Z");
    let created = |key, minute| pod(key, &[ADDRESS]).set("/metadata/creationTimestamp", at(minute));
    let terminating = |pod: Object| pod.set("/metadata/deletionTimestamp", at(9));
    let sandbox = json!([{"type": "PodReadyToStartContainers", "status": "True", "lastTransitionTime": at(5)}]);
    // The old pod and the new, each with whether it still exists.
    let cases = [
        [(terminating(created("a/old", 1)), true), (created("z/new", 1), true)],
        [(created("a/old", 1), true), (created("z/new", 2), true)],
        [(created("a/old", 1), true), (terminating(created("z/new", 2)), true)],
        [
            (created("a/old", 2), true),
            (created("z/new", 1).set("/status/conditions", sandbox), true),
        ],
        [(created("a/old", 1), false), (created("z/new", 2), false)],
        [(created("a/old", 1), false), (created("z/new", 2).set("/status/phase", "Failed"), true)],
    ];
    for order in cases.iter().flat_map(|case| case.iter().permutations(2)) {
        let mut scene = Scene::new();
        for (pod, exists) in &order {
            scene.set(pod, true);
            scene.set(pod, *exists);
        }
        assert_eq!(scene.holder(), "new", "{order:?}");
    }
}

#[test]
fn a_slice_that_lists_an_address_for_its_earlier_holder_gives_the_new_one_no_service() {
    let (theirs, own) = (
        service("a/theirs", "10.96.0.1", json!({})),
        service("a/web", "10.96.0.2", json!({"app": "web"})),
    );
    let references = [
        (json!({"kind": "Pod", "name": "old"}), "web"),
        (json!({"kind": "Pod", "name": "new", "uid": "of-a-namesake"}), "web"),
        (json!({"kind": "Pod", "name": "new", "namespace": "b"}), "web"),
        (json!({"kind": "Pod", "name": "new", "uid": "its-own"}), "theirs"),
        (json!({"kind": "Pod", "name": "new"}), "theirs"),
    ];
    for (reference, expected) in references {
        let mut scene = Scene::new();
        let listing =
            slice("one", &theirs, &[ADDRESS], true).set("/endpoints/0/targetRef", reference);
        let new = pod("a/new", &[ADDRESS]).label("app", "web").set("/metadata/uid", "its-own");
        [&theirs, &own, &listing, &new].into_iter().for_each(|object| scene.set(object, true));
        let Answer::Found(pod) = scene.answer() else { panic!("the pod is gone") };
        assert_eq!(pod.service.unwrap().name(), expected);
    }
}

#[test]
fn a_deleted_pod_is_found_until_its_grace_ends_even_if_its_name_is_taken() {
    let mut scene = Scene::new();
    scene.set(&pod("a/db-0", &[ADDRESS]), true);
    scene.set(&pod("a/db-0", &["10.0.0.2"]).set("/metadata/uid", "second"), true);
    scene.now += GRACE - Duration::from_secs(1);
    assert_eq!(scene.holder(), "db-0");

    scene.now += Duration::from_secs(1);
    assert_eq!(scene.holder(), "NotFound");
    scene.set(&pod("a/other", &[]), true);
    assert!(scene.catalog.pods.named(&Key::new("a", "db-0"), scene.now).is_some());
}

#[test]
fn one_update_that_fails_a_pod_and_clears_its_address_clears_the_index() {
    let mut scene = Scene::new();
    scene.set(&pod("a/web", &[ADDRESS]), true);
    scene.set(&pod("a/web", &[]).set("/status/phase", "Failed"), true);
    assert_eq!(scene.holder(), "NotFound");
}

#[test]
fn a_pods_service_depends_on_what_exists_and_not_on_the_order_of_events() {
    let selecting = service("a/selecting", "10.96.0.1", json!({"app": "web"}));
    let listing = service("a/with-slices", "10.96.0.2", json!({}));
    let [one, two] = ["one", "two"].map(|name| slice(name, &listing, &[ADDRESS], true));
    let objects = [selecting, listing, one, two];
    lab::model::for_seeds(50, |seed| {
        let (mut scene, mut rng) = (Scene::new(), fastrand::Rng::with_seed(seed));
        scene.set(&pod("a/web", &[ADDRESS]).label("app", "web"), true);
        let mut exists = [false; 4];
        for _ in 0..20 {
            let which = rng.usize(..objects.len());
            exists[which] = rng.bool();
            scene.set(&objects[which], exists[which]);
            let expected = match exists {
                [_, true, one, two] if one || two => Some("with-slices"),
                [selecting, ..] => selecting.then_some("selecting"),
            };
            let Answer::Found(pod) = scene.answer() else { panic!("the pod is gone") };
            assert_eq!(pod.service.as_ref().map(Key::name), expected);
        }
    });
}

#[test]
fn a_kind_that_cannot_be_read_makes_only_a_miss_unknown() {
    let mut scene = Scene::new();
    assert_eq!(scene.holder(), "NotFound");
    scene.catalog.note_read(Resource::Node, Err(Failure::Forbidden(String::new())));
    assert_eq!(scene.holder(), "Unknown");
    scene.set(&pod("a/web", &[ADDRESS]), true);
    assert_eq!(scene.holder(), "web");
}

#[test]
fn a_host_keeps_its_addresses_through_a_failure_until_no_entry_names_it() {
    let mut scene = Scene::new();
    let host = Name::from("db.example.com");
    let [first, second] =
        ["a/first", "a/second"].map(|key| service_entry(key, "DNS", &[&host, "*.example.com"]));
    scene.set(&first, true);
    scene.set(&second, true);
    scene.catalog.entries.note_resolution(&host, None);
    assert_eq!(scene.holder(), "Unknown");

    scene.catalog.entries.note_resolution(&host, Some(vec![ADDRESS.parse().unwrap()]));
    scene.catalog.entries.note_resolution(&host, None);
    assert_eq!(scene.holder(), "first");
    scene.set(&first, false);
    assert_eq!(scene.holder(), "second");
    scene.set(&second, false);
    assert_eq!((scene.holder(), scene.catalog.entries.hosts().count()), ("NotFound".into(), 0));
}

#[test]
fn a_failed_first_list_is_not_ready_but_a_forbidden_kind_is() {
    let mut catalog = Catalog::new(&Settings::default());
    let others = Resource::iter().filter(|&resource| resource != Resource::Pod);
    others.for_each(|resource| catalog.note_read(resource, Ok(())));
    catalog.note_read(Resource::Pod, Err(Failure::Silent(GRACE)));
    assert!(catalog.readiness().unwrap_err().starts_with("Pod:"));
    catalog.note_read(Resource::Pod, Err(Failure::Forbidden(String::new())));
    assert_eq!(catalog.readiness(), Ok(()));
}
