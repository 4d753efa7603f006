//! We read a manifest as kubectl and the API server do.

use std::fs;

use itertools::Itertools;
use lab::objects::{attachment, endpoint, policy};
use lab::{Family::V6, Lab, resolvers_vpc, run, until};
use serde_json::Value;

use super::{kubectl, outcome};
use crate::harness::{BINARY, scenarios};

scenarios! {
    [] =>
        diff_refuses_exactly_what_kubectl_refuses,
        a_selector_with_merge_keys_selects_what_kubectl_stores,
        diff_cuts_a_conflict_with_many_tenants_short,
        an_agent_warns_of_an_older_api_group;
}

const POLICY: &str = "\
apiVersion: galactic.datumapis.com/v1alpha1
kind: ServiceRoutePolicy
metadata:
  namespace: default
  name: dns
  labels: &two {is: two}
  annotations: &three {is: three}
spec:
  serviceRef: {name: dns}
  attachmentSelector:
    matchLabels: {is: one}
";

const SERVICE: &str =
    "{apiVersion: v1, kind: Service, metadata: {name: dns}, spec: {ports: [{port: 53}]}}";

fn diff_refuses_exactly_what_kubectl_refuses(lab: &Lab) {
    let metadata =
        |line: &str| POLICY.replace("  name: dns\n", &format!("  name: dns\n  {line}\n"));
    let annotations = |map: &str| POLICY.replace("{is: three}", map);
    let refused = [
        metadata("lables: {team: web}"),
        metadata("finalizers: example.com/one"),
        metadata("finalizers: [not a name]"),
        metadata("ownerReferences: [{kind: VPC, name: main}]"),
        metadata(
            "ownerReferences: [{apiVersion: v1, kind: Pod, name: a, uid: b, controler: true}]",
        ),
        metadata("generation: one"),
        annotations("{replicas: 3}"),
        annotations("{not a key: x}"),
        annotations(&format!("{{large: {}}}", "x".repeat(300_000))),
        POLICY.replace("{is: two}", "{is: yes}"),
        POLICY.replace("ServiceRoutePolicy", "ServiceRoutPolicy"),
        POLICY.replace("{is: one}", "{<<: one}"),
        SERVICE.replace("Service", "Servce"),
        SERVICE.replace("Service", "service"),
        SERVICE.replace("v1", "v2"),
        SERVICE.replace("name: dns", "name: dns, lables: {}"),
    ];
    let accepted = [
        POLICY.into(),
        SERVICE.into(),
        metadata("creationTimestamp: null"),
        metadata("finalizers: [example.com/one]"),
        annotations("{Example.com/Key: 2026-01-01}"),
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: other}}".into(),
    ];
    for (manifest, is_good) in
        refused.map(|it| (it, false)).into_iter().chain(accepted.map(|it| (it, true)))
    {
        let file = lab.path("manifest.yaml");
        fs::write(&file, &manifest).unwrap();
        let theirs = outcome(kubectl(lab).args(["create", "--dry-run=server", "-f"]).arg(&file));
        let ours = outcome(lab.serviceroute().args(["diff", "-f"]).arg(&file));
        assert_eq!(
            [theirs.0 == 0, ours.0 != 2],
            [is_good; 2],
            "{manifest:.400}\n{theirs:?}\n{ours:?}"
        );
    }
}

fn a_selector_with_merge_keys_selects_what_kubectl_stores(lab: &Lab) {
    let consumers = ["one", "two", "three"].map(|it| {
        attachment(it, &resolvers_vpc(), "node-a")
            .label("is", it)
            .set("/status/observedGeneration", 0)
    });
    let cell = consumers
        .into_iter()
        .chain([endpoint("default/dns", V6.service(1))])
        .map(|it| it.to_string())
        .join("\n");
    let [file, others] = ["policy.yaml", "cell.json"].map(|name| lab.path(name));
    fs::write(&others, cell).unwrap();
    let selectors = [
        "{is: one, <<: *two}",
        "{<<: *two, is: one}",
        "{<<: [*two, *three]}",
        "{is: one, <<: [*three, *two]}",
        "{is: one, is: two}",
    ];
    for selector in selectors {
        fs::write(&file, POLICY.replace("{is: one}", selector)).unwrap();
        let stored = run(kubectl(lab)
            .args([
                "create",
                "--dry-run=server",
                "-ojsonpath={.spec.attachmentSelector.matchLabels.is}",
                "-f",
            ])
            .arg(&file));
        let plan = run(lab
            .serviceroute()
            .args(["plan", "-ojson", "-f"])
            .arg(&file)
            .arg("-f")
            .arg(&others));
        let plan: Value = serde_json::from_str(&plan).unwrap();
        assert_eq!(
            plan["policies"][0]["unserved"][0]["consumer"],
            format!("dns/{stored}"),
            "{selector}"
        );
    }
}

fn diff_cuts_a_conflict_with_many_tenants_short(lab: &Lab) {
    let blue = lab.tenant("blue", 1, V6);
    lab.api.apply(&attachment("resolver", &resolvers_vpc(), "node-a").resolver());
    lab.api.apply(&attachment("web", &blue.vpc, "node-a").consumer());
    let rivals = (0..1_250).map(|number| {
        let rival = policy(&format!("{}-{number}", "a-long-name".repeat(5)), &blue.endpoints[0]);
        rival.frontend(&blue.vpc, blue.frontend).to_string()
    });
    let file = lab.path("rivals.json");
    fs::write(&file, rivals.collect::<String>()).unwrap();
    let (status, output) = outcome(lab.serviceroute().args(["diff", "-f"]).arg(&file));
    assert_eq!(status, 1, "{output:.400}");
    assert_eq!(output.matches("warning: ").count(), 20);
    assert!(output.contains("and 1230 more") && output.lines().all(|line| line.len() < 10_000));
}

fn an_agent_warns_of_an_older_api_group() {
    let lab = Lab::start(BINARY);
    let older = lab::builtin::service_entry_crd().set("/spec/group", "network.datumapis.com");
    lab.install([older.set("/metadata/name", "serviceentries.network.datumapis.com")]);
    let agent = lab.dry_run("node-a").start();
    until(
        || agent.process.log(),
        |log| log.contains(r#""found":"network.datumapis.com","needed":"galactic.datumapis.com""#),
    );
}
