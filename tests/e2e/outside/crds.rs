//! The documented commands for CRDs, over ones that are already there.

use std::fs;
use std::process::Command;

use lab::objects::{self, Object};
use lab::{Lab, assets, pods, repository, run};
use serde_json::json;

use crate::harness::{BINARY, scenarios};
use crate::probes::outcome;

scenarios! {
    [] => the_upgrade_steps_bring_new_fields_and_keep_what_is_stored;
    [Tool("helm")] => no_install_replaces_another_projects_crd;
}

const SPEC: &str = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties";

fn shell(lab: &Lab, script: &str) -> Command {
    let tools = [assets::directory().into(), assets::tools(), "/usr/bin".into(), "/bin".into()];
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(repository());
    shell.env("PATH", std::env::join_paths(tools).unwrap()).env("HOME", lab.path("home"));
    shell.env("KUBECONFIG", lab.control_plane.kubeconfig("admin"));
    shell
}

/// The lines about CRDs in one of the installation page's steps.
fn documented(step: &str) -> String {
    let page = fs::read_to_string(repository().join("docs/install.md")).unwrap();
    let block = page.split_once(&format!("<!-- step: {step} -->")).unwrap().1.split("```").nth(1);
    let lines: Vec<_> = block.unwrap().lines().filter(|line| line.contains("crd")).collect();
    assert!(!lines.is_empty());
    lines.join("\n")
}

fn shipped(plural: &str) -> Object {
    let mut all = objects::read(&repository().join("crds/owned.yaml")).into_iter();
    all.find(|crd| crd["spec"]["names"]["plural"] == plural).unwrap()
}

fn the_upgrade_steps_bring_new_fields_and_keep_what_is_stored() {
    let lab = &Lab::without_crds(BINARY);
    let route = pods::route("dns", "dns/resolver");
    let endpoint = objects::endpoint("blue/dns", lab::Family::V6.service(1));
    for (plural, stored, field, value, step) in [
        ("clusterserviceroutes", route, "priority", json!(7), documented("kustomize-pods")),
        ("serviceendpoints", endpoint, "region", json!("north"), "kubectl apply -k crds".into()),
    ] {
        let (older, file) =
            (shipped(plural).without(&format!("{SPEC}/{field}")), lab.path("crd.json"));
        fs::write(&file, older.to_string()).unwrap();
        run(&mut shell(lab, &format!("kubectl apply -f {}", file.display())));
        let stored = lab::eventually(|| lab.api.try_apply(&stored));
        let (before, edited) =
            (lab.api.get(&stored), stored.clone().set(&format!("/spec/{field}"), value));
        lab.api.try_apply(&edited).expect_err("the older CRD knows the field");

        run(&mut shell(lab, &step));
        assert_eq!(lab.api.get(&stored), before);
        lab::eventually(|| lab.api.try_apply(&edited));
    }
}

fn no_install_replaces_another_projects_crd() {
    let lab = &Lab::without_crds(BINARY);
    let theirs =
        shipped("serviceroutepolicies").set(&format!("{SPEC}/theirs"), json!({"type": "string"}));
    lab.install([theirs.clone()]);
    let before = lab.api.get(&theirs)["spec"].take();
    // The lab's own roles would be in Helm's way too.
    run(&mut shell(
        lab,
        "kubectl delete --ignore-not-found -f config/agent/rbac.yaml -f config/pods/rbac.yaml",
    ));

    let install = "helm install serviceroute config/chart -n agents --create-namespace --set 'workloads={attachments}'";
    let (status, output) = outcome(&mut shell(lab, install));
    assert!(status != 0 && output.contains(theirs.name()), "{output}");
    run(&mut shell(lab, &format!("{install} --set crds.attachments=false")));
    run(&mut shell(lab, &documented("kustomize-attachments")));
    assert_eq!(lab.api.get(&theirs)["spec"], before);
}
