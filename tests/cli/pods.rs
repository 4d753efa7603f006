//! `plan` and `explain` for pods.

use lab::builtin::pod;
use lab::objects::Object;
use lab::pods::{route, service, slices};
use serde_json::json;

use crate::run;

/// A working cluster, after `changes` have replaced or joined its objects.
fn cluster(changes: &[Object]) -> String {
    let (service, resolver) =
        (service("dns/resolver"), pod("dns/resolver-a", &["10.0.1.2", "fd00::2"]));
    let shop = Object::new("v1", "Namespace", "shop").label("tenant", "true");
    let objects = [dns(), shop, pod("shop/web", &["10.0.1.3"]), service.clone(), resolver.clone()];
    let slices = slices(&service, &[(&resolver, "ready")]);
    objects.iter().chain(&slices).chain(changes).map(|object| object.to_string()).collect()
}

fn dns() -> Object {
    route("dns", "dns/resolver")
        .set("/spec/from/namespaceSelector/matchLabels/tenant", "true")
        .set("/spec/ports", json!([{"protocol": "UDP", "port": 53}]))
}

#[test]
fn the_plan_in_every_format() {
    let outputs = ["table", "json", "mermaid"].map(|format| {
        let (status, output) = run(&format!("plan -f - --strict -o {format}"), cluster(&[]));
        assert_eq!(status, 0);
        output
    });
    insta::assert_snapshot!(outputs.join("----\n"));
    assert_eq!(run("plan -f examples/pods.yaml", "").0, 0);
}

#[test]
fn a_plan_is_cut_to_a_service_and_is_strict_only_about_what_it_shows() {
    let input = cluster(&[route("cache", "data/cache").set("/spec/addresses", ["198.18.0.10"])]);
    assert_eq!(run("plan -f -", &input).0, 0);
    let (status, output) = run("plan -f - --strict", &input);
    assert!(status == 1 && output.contains("route cache is rejected: ServiceNotFound"), "{output}");
    let (status, output) = run("plan -f - --strict --service dns/resolver", &input);
    assert!(status == 0 && output.contains("shop/web") && !output.contains("cache"), "{output}");

    let (_, output) = run("plan -f - --service shop/none", crate::CELL);
    assert_eq!(output, "No policies or routes.\n");
}

#[test]
fn each_near_miss_has_its_cause() {
    let (web, service) = (pod("shop/web", &["10.0.1.3"]), service("dns/resolver"));
    let entry = |pod: Object, state| slices(&service, &[(&pod, state)])[0].clone();
    let backend = |key| pod(key, &["10.0.1.2", "fd00::2"]);
    let rival = || route("rival", "*/resolver").set("/spec/ports", &dns()["spec"]["ports"]);
    let cases = [
        ("namespace label", vec![Object::new("v1", "Namespace", "shop")]),
        ("pod label", vec![dns().set("/spec/from/podSelector/matchLabels/app", "wbe")]),
        ("pod", vec![web.set("/spec/hostNetwork", true)]),
        ("family", vec![dns().set("/spec/addresses", ["fd53::53"])]),
        ("Expired", vec![dns().set("/spec/validUntil", "2020-01-01T00:00:00Z")]),
        ("ServiceNotFound", vec![dns().set("/spec/to/service/name", "absent")]),
        ("PortNotFound", vec![dns().set("/spec/ports/0/servicePort", "dns")]),
        ("Tie", vec![rival()]),
        ("Outranked", vec![rival().set("/spec/priority", 1)]),
        ("NoProducer", vec![entry(backend("dns/resolver-a"), "unready")]),
        ("NoProducer", vec![entry(backend("other/resolver-a"), "ready")]),
        ("NoProducer", vec![lab::builtin::node("node-a", "10.0.1.2", "192.0.2.1")]),
    ];
    let outputs = cases.map(|(check, changes)| {
        let (status, output) = run("explain pod/web -n shop -f -", cluster(&changes));
        assert!(status == 1 && output.contains(&format!("   {check}   ")), "{check}: {output}");
        output
    });
    insta::assert_snapshot!(outputs.join("----\n"));
    assert_eq!(run("explain pod/web -n shop -f -", cluster(&[])).0, 0);
}

#[test]
fn a_producer_lists_who_may_reach_it() {
    let words =
        |(_, output): (i32, String)| output.split_whitespace().collect::<Vec<_>>().join(" ");
    let of_pod = words(run("explain pod/resolver-a -n dns -f -", cluster(&[])));
    assert!(of_pod.ends_with("dns dns/resolver Ready shop/web"), "{of_pod}");
    let of_attachment = words(run("explain infra/resolver -f -", crate::CELL));
    assert!(
        of_attachment.contains("REACHED THROUGH BY") && of_attachment.contains("shop/api"),
        "{of_attachment}"
    );
}

#[test]
fn over_vxlan_a_remote_path_needs_no_bgp_object() {
    let cell: String = crate::CELL
        .split("---\n")
        .filter(|it| !it.contains("kind: BGP"))
        .map(|it| format!("---\n{it}"))
        .collect();
    assert!(run("plan -f -", &cell).1.contains("SIDUnavailable"));
    let (status, output) = run("plan -f - --transport vxlan -o json", &cell);
    assert!(
        status == 0 && output.contains("RemoteConsumer") && !output.contains("SID"),
        "{output}"
    );
}
