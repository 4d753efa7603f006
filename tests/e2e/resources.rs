//! The CRDs and verdicts, against the real API server.

use std::fs;

use jiff::Timestamp;
use lab::objects::{self, Object, attachment, endpoint, policy, report, vpc};
use lab::{Family::V6, Lab, eventually, resolvers_vpc, until_eq};
use serde_json::json;

use crate::harness::{BINARY, scenarios};

scenarios! {
    [] =>
        the_server_and_the_planner_refuse_the_same_objects,
        a_reports_subject_is_immutable,
        the_platforms_kinds_keep_fields_that_we_do_not_know,
        a_deleted_policy_loses_its_routes,
        an_invalid_policy_gets_its_reason_and_harms_no_other,
        a_dry_run_writes_nothing,
        admission_allows_unpinned_policies_only_in_named_namespaces;
}

/// Each with a word that both errors must hold.
fn forbidden() -> Vec<(&'static str, Object)> {
    let vpc = vpc("blue/main", "1");
    let resolver = attachment("resolver", &vpc, "node-a");
    let endpoint = || endpoint("blue/dns", V6.service(1));
    let policy = || policy("dns", &endpoint()).frontend(&vpc, V6.frontend());
    let report = || report("dns", &endpoint(), &[(&resolver, "Healthy")], Timestamp::now());
    let seventeen = (0..17)
        .map(|n| Object(report()["spec"]["producers"][0].clone()).set("/name", format!("r{n}")).0);
    vec![
        ("serviceRef", policy().set("/spec/serviceRef/name", "")),
        ("attachmentSelector", policy().without("/spec/attachmentSelector")),
        ("uid", policy().without("/spec/consumerVPCRef/uid")),
        ("consumerVPCRef", policy().without("/spec/consumerVPCRef")),
        ("authorization", policy().without("/spec/authorization")),
        ("authorization", policy().set("/spec/authorization/validUntil", "2030-01-01T00:00:00Z")),
        ("authorization", policy().set("/spec/authorization/persistent", false)),
        ("validUntil", policy().set("/spec/authorization", json!({"validUntil": "tomorrow"}))),
        ("address", policy().set("/spec/frontend/address", "::ffff:10.0.0.53")),
        ("address", policy().set("/spec/frontend/address", "fe80::1%eth0")),
        ("port", policy().set("/spec/protocolPorts", [json!({"protocol": "udp", "port": 0})])),
        ("serviceClass", endpoint().set("/spec/serviceClass", "")),
        ("address", endpoint().set("/spec/address", "dns.internal")),
        ("port", endpoint().set("/spec/port", 65536)),
        ("protocol", endpoint().set("/spec/protocol", "UDP")),
        ("deliveryMode", endpoint().set("/spec/deliveryMode", "Anywhere")),
        ("attachmentRef", endpoint().without("/spec/attachmentSelector")),
        ("attachmentRef", endpoint().naming(&resolver).selecting("a", "b")),
        ("healthCheck", endpoint().spread(53).without("/spec/healthCheck")),
        ("healthCheck", endpoint().spread(53).without("/spec/distribution")),
        ("port", endpoint().spread(53).without("/spec/healthCheck/port")),
        ("timeoutSeconds", endpoint().spread(53).set("/spec/healthCheck/timeoutSeconds", 2)),
        ("healthyThreshold", endpoint().spread(53).set("/spec/healthCheck/healthyThreshold", 11)),
        ("node", report().set("/spec/node", "node-b")),
        ("state", report().set("/spec/producers/0/state", "Fine")),
        ("reason", report().set("/spec/producers/0/reason", "x".repeat(65))),
        ("producers", report().set("/spec/producers", seventeen.collect::<Vec<_>>())),
        ("vpc", resolver.clone().without("/spec/vpc")),
    ]
}

fn the_server_and_the_planner_refuse_the_same_objects(lab: &Lab) {
    let file = lab.path("object.json");
    for (word, object) in forbidden() {
        let refusal = lab.api.try_apply(&object).expect_err(word);
        assert!(refusal.code == 422 && refusal.message.contains(word), "{word}: {refusal:?}");

        fs::write(&file, object.to_string()).unwrap();
        let plan = lab.serviceroute().args(["plan", "-f"]).arg(&file).output().unwrap();
        let error = String::from_utf8(plan.stderr).unwrap();
        let names_all = [word, "object.json", &object.key()].iter().all(|it| error.contains(it));
        assert!(plan.status.code() == Some(2) && names_all, "{word}: {error}");
    }
}

fn a_reports_subject_is_immutable(lab: &Lab) {
    let resolver = attachment("resolver", &resolvers_vpc(), "node-a");
    let endpoint = endpoint("blue/dns", V6.service(1));
    let report =
        lab.api.apply(&report("dns", &endpoint, &[(&resolver, "Healthy")], Timestamp::now()));
    for field in ["/spec/endpointName", "/spec/endpointUID", "/spec/node"] {
        let changed = report.clone().without("/spec/producers").set(field, "other");
        let refusal = lab.api.try_apply(&changed).unwrap_err();
        assert!(refusal.message.contains("immutable"), "{field}: {refusal:?}");
    }
}

fn the_platforms_kinds_keep_fields_that_we_do_not_know(lab: &Lab) {
    let vpc = vpc("blue/main", "1");
    let web = attachment("web", &vpc, "node-a");
    let cases = [
        (
            web,
            &[
                "/spec/mtu",
                "/spec/interface/mode",
                "/spec/vpc/zone",
                "/status/conditions/0/by",
                "/status/mac",
            ][..],
        ),
        (objects::router("node-a", 1), &["/spec/asn", "/spec/targetRef/kind", "/status/peers"]),
        (objects::vrf(&vpc, "node-a"), &["/spec/routerRef/kind", "/status/phase"]),
        (vpc, &["/spec/zone", "/status/phase"]),
    ];
    for (object, fields) in cases {
        let object = fields.iter().fold(object, |object, field| object.set(field, "kept"));
        let stored = lab.api.get(&lab.api.apply(&object));
        for field in fields {
            assert_eq!(stored.pointer(field), Some(&json!("kept")), "{field}");
        }
    }
}

fn a_deleted_policy_loses_its_routes(lab: &Lab) {
    let agent = lab.dry_run("node-a").start();
    let blue = lab.tenant("blue", 1, V6);
    lab.api.apply(&attachment("resolver", &resolvers_vpc(), "node-a").resolver());
    lab.api.apply(&attachment("web", &blue.vpc, "node-a").consumer());
    until_eq(|| agent.routes().len(), 2);

    lab.api.delete(&blue.policies[0]);
    until_eq(|| agent.routes().len(), 1);

    // One that a finalizer holds counts as gone too.
    lab.api.patch(&blue.policies[1], "", json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    lab.api.delete(&blue.policies[1]);
    until_eq(|| agent.policies().len(), 0);
}

fn an_invalid_policy_gets_its_reason_and_harms_no_other(lab: &Lab) {
    let agent = lab.dry_run("node-a").start();
    let blue = lab.tenant("blue", 1, V6);
    lab.api.apply(&attachment("resolver", &resolvers_vpc(), "node-a").resolver());
    lab.api.apply(&attachment("web", &blue.vpc, "node-a").consumer());
    let everyone = json!({"matchExpressions": [{"key": "dns", "operator": "NotIn", "values": []}]});
    let rival = policy("rival", &blue.endpoints[0]).frontend(&blue.vpc, blue.frontend);
    let invalid = lab.api.apply(&rival.set("/spec/attachmentSelector", everyone));

    until_eq(|| agent.policy(&invalid)["reason"].clone(), "Invalid");
    assert!(agent.policy(&invalid)["message"].as_str().unwrap().contains("NotIn"));
    until_eq(|| agent.routes().len(), 2);
    assert_eq!(agent.policy(&blue.policies[0])["reason"], "Accepted");
}

fn a_dry_run_writes_nothing(lab: &Lab) {
    let blue = lab.tenant_with("blue", 1, V6, |endpoint| endpoint.spread(53));
    lab.api.apply(&attachment("resolver", &resolvers_vpc(), "node-a").resolver());
    lab.api.apply(&attachment("web", &blue.vpc, "node-a").consumer());
    let agent = lab.dry_run("node-a").start();

    assert_eq!(agent.routes()[0]["why"], "the agent runs with --dry-run");
    // These audits outlast the wait before any write.
    until_eq(|| agent.metric("serviceroute_audits_total") >= 5.0, true);
    assert_eq!(agent.metric("serviceroute_status_writes_total"), 0.0);
    assert_eq!(lab.api.get(&blue.policies[0])["status"], json!(null));
}

fn admission_allows_unpinned_policies_only_in_named_namespaces() {
    let lab = Lab::start(BINARY);
    let unpinned = |namespace| policy("dns", &endpoint(&format!("{namespace}/dns"), V6.service(1)));
    let earlier = lab.api.apply(&unpinned("green"));
    lab.api.apply_all(objects::read(&lab::repository().join("config/admission/policy.yaml")));

    let refusal = eventually(|| match lab.api.try_apply(&unpinned("blue")) {
        Ok(admitted) => {
            lab.api.delete(&admitted);
            Err("it was admitted")
        }
        Err(refusal) => Ok(refusal),
    });
    assert!(refusal.message.contains("consumerVPCRef"), "{refusal:?}");
    lab.api.apply(&unpinned("blue").pinned(&vpc("blue/main", "1")));
    lab.api.apply(&unpinned("galactic-system"));
    lab.api.patch(&earlier, "/status", json!({"status": {"observedGeneration": 1}}));
    lab.api.delete(&earlier);
}
