//! The chart's admission policy, on a server that cannot add the gate itself. `cluster` has one that can.

use std::process::Command;

use lab::objects::{self, Object};
use lab::{Lab, assets, eventually, repository, run};
use serde_json::{Value, json};

use super::CONFINED;
use crate::harness::{BINARY, scenarios};

scenarios! {
    [Tool("helm")] => a_pod_is_refused_unless_it_has_the_gate_or_the_annotation_unaltered;
}

fn install(lab: &Lab, values: &str) {
    let mut helm = Command::new(assets::tools().join("helm"));
    helm.args([
        "template",
        "serviceroute",
        "--namespace=agents",
        "--kube-version=1.34.0",
        "--set",
        values,
    ]);
    helm.args(
        ["confinement", "daemonset"].map(|name| format!("--show-only=templates/agent/{name}.yaml")),
    );
    let file = lab.path("chart.yaml");
    std::fs::write(&file, run(helm.arg(repository().join("config/chart")))).unwrap();
    lab.api.apply_all(objects::read(&file));
}

fn a_pod_is_refused_unless_it_has_the_gate_or_the_annotation_unaltered() {
    let lab = &Lab::without_crds(BINARY);
    let pod = |key| {
        Object::new("v1", "Pod", key)
            .set("/spec/containers", json!([{"name": "job", "image": "job"}]))
    };
    let create = |pod: &Object| {
        let path = format!("/api/v1/namespaces/{}/pods?dryRun=All", pod.namespace());
        lab.api
            .request("POST", &path, Some(("application/json", pod)))
            .map(drop)
            .map_err(|refusal| refusal.message)
    };
    let earlier = lab.api.apply(&pod("sandboxes/earlier"));
    lab.api.apply_all(
        ["sandboxes", "strict"]
            .map(|name| Object::new("v1", "Namespace", name).label(CONFINED, "true")),
    );
    lab.api.patch(
        &Object::new("v1", "Namespace", "strict"),
        "",
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}),
    );
    install(lab, "image.repository=example.com:5000/net/serviceroute");

    let bare = pod("sandboxes/job");
    let refusal = eventually(|| {
        create(&bare).err().filter(|it| it.contains("initContainers: ")).ok_or(create(&bare))
    });
    let message = serde_json::from_str::<Value>(&refusal).unwrap()["message"].take();
    let gate: Value =
        serde_saphyr::from_str(message.as_str().unwrap().split_once("initContainers: ").unwrap().1)
            .unwrap();
    let gated = bare.clone().set("/spec/initContainers", [&gate]);
    create(&gated).unwrap();
    create(&pod("default/job")).unwrap();
    create(
        &gated
            .clone()
            .set("/metadata/namespace", "strict")
            .set("/spec/containers/0/securityContext", &gate["securityContext"]),
    )
    .unwrap();
    create(
        &gated.clone().set("/spec/initContainers/0/image", "example.com:5000/net/serviceroute:9.9"),
    )
    .unwrap();

    let gated = gated.set("/spec/volumes", json!([{"name": "mine", "emptyDir": {}}]));
    for (field, value) in [
        ("image", json!("example.com:5000/net/serviceroute/mine")),
        ("image", json!("example.com:5001/net/serviceroute")),
        ("name", json!("gate")),
        ("args", json!(["--version"])),
        ("command", json!(["serviceroute", "help"])),
        ("restartPolicy", json!("Always")),
        ("env", json!([{"name": "LD_PRELOAD", "value": "/mine"}])),
        ("envFrom", json!([{"configMapRef": {"name": "mine"}}])),
        ("volumeMounts", json!([{"name": "mine", "mountPath": "/usr/local/bin"}])),
    ] {
        let refusal = create(&gated.clone().set(&format!("/spec/initContainers/0/{field}"), value))
            .unwrap_err();
        assert!(refusal.contains("must start with the gate"), "{field}: {refusal}");
    }
    let second = gated
        .clone()
        .set("/spec/initContainers", [&json!({"name": "mine", "image": "job"}), &gate]);
    assert!(create(&second).unwrap_err().contains("must start with the gate"));
    assert!(
        create(&gated.clone().set("/spec/hostNetwork", true))
            .unwrap_err()
            .contains("spec.hostNetwork")
    );

    let running = lab.api.apply(&gated);
    let edit = |pod: &Object, part: &str, patch: Value| {
        lab.api
            .request(
                "PATCH",
                &(pod.path() + part),
                Some(("application/strategic-merge-patch+json", &patch)),
            )
            .map(drop)
    };
    edit(
        &running,
        "",
        json!({"spec": {"initContainers": [{"name": "serviceroute-gate", "image": "mine"}]}}),
    )
    .unwrap_err();
    let debug = |pod| {
        edit(
            pod,
            "/ephemeralcontainers",
            json!({"spec": {"ephemeralContainers": [{"name": "debug", "image": "mine"}]}}),
        )
    };
    assert!(debug(&running).unwrap_err().message.contains("once its gate has passed"));
    let passed = json!({"name": "serviceroute-gate", "state": {"terminated": {"exitCode": 0}}});
    lab.api.patch(&running, "/status", json!({"status": {"initContainerStatuses": [passed]}}));
    debug(&running).unwrap();
    edit(&earlier, "", json!({"metadata": {"labels": {"still": "editable"}}})).unwrap();

    install(lab, "confinement=runtime");
    let bare = pod("sandboxes/other");
    let annotated = |annotations| bare.clone().set("/metadata/annotations", annotations);
    let (key, required) = ("required-plugins.noderesource.dev", r#"["serviceroute"]"#);
    eventually(|| create(&annotated(json!({key: required}))));
    for annotations in [
        json!({}),
        json!({key: "[]"}),
        json!({key: required, format!("{key}/container.job"): "[]"}),
    ] {
        assert!(create(&annotated(annotations)).unwrap_err().contains("must require the agent"));
    }
    let running = lab.api.apply(&annotated(json!({key: required})));
    edit(&running, "", json!({"metadata": {"annotations": {key: null}}})).unwrap_err();
}
