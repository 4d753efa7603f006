//! What pods' events cost, and how the runtime's word and the API server's come together.

use lab::builtin::pod;
use lab::pods::{route, service, slices};

use super::*;
use crate::model::Place;

fn cluster(consumers: usize) -> Rig {
    let (service, resolver) = (service("dns/resolver"), pod("dns/a", &["10.8.0.1", "fd08::1"]));
    let mut objects =
        vec![Object::new("v1", "Namespace", "shop"), route("dns", "dns/resolver"), service.clone()];
    objects.extend(slices(&service, &[(&resolver, "ready")]));
    objects.extend((0..consumers).map(|number| pod(&format!("shop/web-{number}"), &["10.9.0.2"])));
    let mut rig = Rig::with(objects);
    rig.drain();
    rig
}

fn sandbox(id: &str, pod: &Object) -> Sandbox {
    Sandbox {
        id: id.into(),
        key: pod.key().parse().unwrap(),
        uid: pod.uid().into(),
        labels: Some(Default::default()),
        is_static: false,
        requires_agent: false,
        namespace_file: id.into(),
        addresses: ["10.9.0.2".parse().unwrap()].into(),
    }
}

#[test]
fn a_slice_event_writes_one_set_for_each_port_however_many_pods_use_it() {
    let mut rig = cluster(110);
    let [ipv4, _] =
        slices(&service("dns/resolver"), &[(&pod("dns/b", &["10.8.0.2", "fd08::2"]), "ready")]);
    rig.apply(&[Change::Put(ipv4)]);
    assert_eq!(rig.drain(), ["write a set"; 2]);
}

#[test]
fn a_sandbox_has_its_routes_before_the_api_server_knows_its_pod() {
    let (mut rig, web) = (cluster(0), pod("shop/web", &[]));
    rig.controller.with(|sources, cx| sources.pods.run_sandbox(sandbox("first", &web), cx));
    assert!(!rig.controller.sources.pods.is_pod_ready(name(&web).0, &rig.controller.cx));
    rig.controller.reconcile_inline();
    assert!(rig.controller.sources.pods.is_pod_ready(name(&web).0, &rig.controller.cx));
    assert_eq!(rig.kernel.0.lock().routes.len(), 2);
}

#[test]
fn a_late_stop_of_an_earlier_sandbox_leaves_the_new_one_bound() {
    let (mut rig, web) = (cluster(1), pod("shop/web-0", &["10.9.0.2"]));
    let place = |rig: &mut Rig| {
        rig.drain();
        rig.kernel.0.lock().bindings.get(&name(&web).0).map(|binding| binding.place.clone())
    };
    assert_eq!(place(&mut rig), Some(Place::Unreported(None)));
    rig.controller.with(|sources, cx| sources.pods.run_sandbox(sandbox("second", &web), cx));
    rig.controller.with(|sources, cx| sources.pods.stop_sandbox(name(&web).0, "first", cx));
    assert_eq!(place(&mut rig), Some(Place::Sandbox("second".into())));
    // Its status still gives the address, which another pod may have by now.
    rig.controller.with(|sources, cx| sources.pods.stop_sandbox(name(&web).0, "second", cx));
    assert_eq!(place(&mut rig), None);
}

#[test]
fn a_pod_never_matches_an_attachment_selector() {
    let blue = Tenant::new("blue", 1);
    let impostor =
        pod("blue/impostor", &["10.9.0.2"]).label("dns", "private").label("role", "resolver");
    let unpinned =
        policy("all", &blue.endpoint).set("/spec/attachmentSelector", serde_json::json!({}));
    let mut rig =
        Rig::with(vec![blue.endpoint, unpinned, impostor, Object::new("v1", "Namespace", "blue")]);
    assert_eq!(rig.drain(), ["take over"]);
}
