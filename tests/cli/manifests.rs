//! Manifests as people really have them, and their near misses.

use std::fs;
use std::io::Read;

use jiff::Timestamp;
use lab::model::for_seeds;
use serde_json::{Value, json};
use serviceroute::Snapshot;

use crate::{CELL, run};

fn plan(input: impl AsRef<[u8]>) -> (i32, String) {
    run("plan -f - -o json", input)
}

#[test]
fn every_way_of_saving_a_file_gives_the_same_plan() {
    let objects: Vec<Value> = serde_saphyr::from_multiple(CELL).unwrap();
    let utf16 = |order: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{CELL}").encode_utf16().flat_map(order).collect()
    };
    let helm = "---\n# Source: chart/empty.yaml\n---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: x}\n---\n";
    let ready =
        r#"conditions: [{type: Ready, status: "True"}, {type: Programmed, status: "True"}]"#;
    let forms: [(&str, Vec<u8>); 9] = [
        ("CRLF with a BOM", format!("\u{feff}{}", CELL.replace('\n', "\r\n")).into()),
        ("UTF-16 LE", utf16(u16::to_le_bytes)),
        ("UTF-16 BE", utf16(u16::to_be_bytes)),
        ("Helm's output", format!("{helm}{CELL}---\n...\n").into()),
        ("nulls", CELL.replace("  serviceClass:", "  region: null\n  serviceClass:").into()),
        (
            "anchors",
            CELL.replace(
                ready,
                r#"conditions: [&r {type: Ready, status: "True"}, {<<: *r, type: Programmed}]"#,
            )
            .into(),
        ),
        ("other spellings of an address", CELL.replace("fd53::53", "FD53:0::0053").into()),
        (
            "a List",
            json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string().into(),
        ),
        (
            "JSON values in a row",
            objects.iter().rev().map(|it| format!("{it:#}\n")).collect::<String>().into(),
        ),
    ];
    let clean = plan(CELL);
    assert!(clean.1.contains("RemoteConsumer"));
    for (form, input) in forms {
        assert_eq!(plan(input), clean, "{form}");
    }
}

#[test]
fn a_fault_in_one_of_kubernetes_own_kinds_is_named_with_its_place() {
    let object = |kind: &str, metadata: &str, rest: &str| {
        format!("apiVersion: v1\nkind: {kind}\nmetadata: {metadata}\n{rest}")
    };
    for (manifest, expected) in [
        (
            object("Service", "{name: resolver, namespace: DNS_x}", ""),
            r#"Service DNS_x/resolver: metadata.namespace: "DNS_x" is not"#,
        ),
        (
            object("Service", "{name: a.b}", ""),
            r#"Service default/a.b: metadata.name: "a.b" is not"#,
        ),
        (object("Pod", "{name: Web}", ""), r#"Pod default/Web: metadata.name: "Web" is not"#),
        (object("Namespace", "{name: 7}", ""), "metadata.name: invalid type: integer"),
        (
            object("Service", "{name: dns}", "spec: {ports: [{port: dns}]}"),
            "Service default/dns: spec.ports[0].port: invalid type",
        ),
    ] {
        let (status, output) = plan(&manifest);
        assert!(status == 2 && output.contains(expected), "{manifest}: {output}");
    }
}

#[test]
fn json_that_turns_into_logs_is_refused_where_it_does() {
    let list =
        |kind: &str| format!("{:#}\n", json!({"kind": kind, "apiVersion": "v1", "items": []}));
    for (lists, line) in [(&["NodeList", "PodList"][..], 11), (&["NodeList"], 6)] {
        let dump = lists.iter().copied().map(list).collect::<String>()
            + "==== START logs of shop/web ====\n";
        let (status, output) = plan(dump);
        assert!(status == 2 && output.contains(&format!("line {line}")), "{output}");
    }
}

#[test]
fn a_folder_counts_as_its_manifests() {
    let folder = tempfile::tempdir().unwrap();
    for (number, document) in CELL.split("---\n").enumerate() {
        fs::write(folder.path().join(format!("{number}.yml")), document).unwrap();
    }
    fs::write(folder.path().join("README.md"), "Not: [a manifest").unwrap();
    fs::write(folder.path().join("kustomization.yaml"), "resources: [0.yml]").unwrap();
    assert_eq!(run(&format!("plan -o json -f {}", folder.path().display()), ""), plan(CELL));
}

#[test]
fn a_near_miss_is_an_error_that_names_the_object_and_the_field() {
    let until = |time| format!("{{validUntil: {time:?}}}");
    let cases = [
        (
            "galactic.datumapis.com/v1alpha1\nkind: VPC\n",
            "network.example.com/v1\nkind: VPC\n".into(),
        ),
        ("kind: ServiceEndpoint", "kind: Serviceendpoint".into()),
        ("consumerVPCRef", "consumerVpcRef".into()),
        ("port: 53", "port: \"53\"".into()),
        ("protocol: udp", "protocol: UDP".into()),
        ("{resolver: shared}}", "{resolver: true}}".into()),
        ("{matchLabels: {resolver: shared}}", "{resolver: shared}".into()),
        ("\"fd53::53\"", "\"::ffff:10.0.0.53\"".into()),
        ("{persistent: true}", until("20300102T150405Z")),
        ("{persistent: true}", until("9999-12-3junk")),
        ("name: api", "name: API".into()),
        ("\"fd10::a/64\"", "\"fd10::a\"".into()),
        ("kind: VPC\n", "".into()),
        ("kind: VPC\n", "kind: List\n".into()),
        ("kind: VPC\n", "kind: VPC.\n".into()),
        ("  port: 53", "\tport: 53".into()),
    ];
    let errors = cases.map(|(from, to): (&str, String)| {
        let (status, output) = plan(CELL.replacen(from, &to, 1));
        assert!(status == 2 && output.starts_with("error: standard input: "), "{to}: {output}");
        output
    });
    insta::assert_snapshot!(errors.concat());
}

#[test]
fn input_past_a_limit_is_refused() {
    let refusal = |input: &mut dyn Read| {
        Snapshot::new().add_manifests("input", input).unwrap_err().to_string()
    };
    assert!(refusal(&mut std::io::repeat(b' ')).contains("512 MiB"));
    assert!(refusal(&mut "[".repeat(100_000).as_bytes()).contains("limit"));
    let level = |n: u8| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(10));
    let bomb = format!("a0: &a0 x\n{}", (1..12).map(level).collect::<String>());
    assert!(refusal(&mut bomb.as_bytes()).contains("budget"));
}

#[test]
fn a_kind_that_is_nearly_one_of_ours_gets_a_warning() {
    let warnings = |api_version, kind| {
        let (status, output) = run(
            "plan -f -",
            format!("{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: a}}}}"),
        );
        assert_eq!(status, 0, "{output}");
        output.matches("unknown kind").count()
    };
    assert_eq!(warnings("galactic.datumapis.com/v1alpha1", "ServiceRoutPolicy"), 1);
    assert_eq!(warnings("serviceroute.dev/v1alpha1", "ClusterServiceRoutes"), 1);
    assert_eq!(warnings("discovery.k8s.io/v1beta1", "EndpointSlice"), 1);
    assert_eq!(warnings("v1", "service"), 1);
    assert_eq!(warnings("serving.knative.dev/v1", "Service") + warnings("batch/v1", "Job"), 0);
}

#[test]
fn a_huge_object_is_skipped_or_refused_within_a_gibibyte() {
    let (folder, zeros) = (tempfile::tempdir().unwrap(), "[0],".repeat((61 << 20) / 4));
    for (kind, expected) in [("Dataset", "No policies"), ("Pod", "limit of 6 MiB")] {
        let file = folder.path().join("huge.json");
        fs::write(
            &file,
            format!(r#"{{"apiVersion": "v1", "kind": "{kind}", "data": [{zeros}0]}}"#),
        )
        .unwrap();
        let mut capped = std::process::Command::new("prlimit");
        capped.arg(format!("--as={}", 1 << 30)).args([
            env!("CARGO_BIN_EXE_serviceroute"),
            "plan",
            "-f",
        ]);
        let output = capped.arg(file).output().unwrap();
        let output = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.contains(expected), "{output}");
    }
}

#[test]
fn no_mutation_of_a_manifest_panics_or_half_applies() {
    let documents: Vec<_> = CELL.split("---\n").collect();
    let mut cell = Snapshot::new();
    cell.add_manifests("cell", CELL.as_bytes()).unwrap();
    let before = cell.plan(Timestamp::MAX);
    let oddities = [
        "null",
        "-1",
        "1e99",
        "99999999999999999999",
        "[]",
        "{}",
        "\"\"",
        "\"\\0\"",
        "é",
        "*x",
        "::/0",
        "9999-12-31T23:59:59Z",
        "zzzzzzzzzzzzzzzzzzzzzzzzzzzzzz",
    ];
    for_seeds(2_000, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut words: Vec<_> = documents[rng.usize(..documents.len())]
            .split_inclusive([' ', '\n', '{', '}', ','])
            .map(String::from)
            .collect();
        for _ in 0..rng.u8(1..4) {
            let (at, other) = (rng.usize(..words.len()), rng.usize(..words.len()));
            let end = words[at].pop().unwrap_or(' ');
            words[at] = format!(
                "{}{end}",
                if rng.bool() { oddities[rng.usize(..oddities.len())] } else { &words[other] }
            );
        }
        let mut snapshot = cell.clone();
        let result = snapshot.add_manifests("mutant", words.concat().as_bytes());
        let plan = snapshot.plan(Timestamp::MAX);
        assert!(result.is_ok() || plan == before);
    });
}
