//! What worked with the last release still does, judged against that release's own binary.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use itertools::Itertools;
use jiff::Timestamp;
use lab::builtin::{pod, service};
use lab::objects::{self, Object, attachment};
use lab::{Family::V6, Http, Lab, Process, assets, repository, run, until};
use serde_json::{Value, json};

use crate::harness::{BINARY, scenarios};

scenarios! {
    [Release] =>
        every_command_and_flag_keeps_its_name_default_and_variable,
        plans_and_explanations_keep_their_output_and_their_exit_status,
        the_lookup_server_keeps_its_routes_json_and_metrics,
        resources_stored_under_the_releases_crds_open_whole;
    [Root, Release] =>
        the_agent_keeps_its_routes_json_and_metrics,
        the_commands_on_a_cluster_keep_their_json_and_their_exit_status;
}

fn both<T>(ask: impl Fn(&Path) -> T) -> [T; 2] {
    [ask(&assets::release()), ask(Path::new(BINARY))]
}

/// The new value may have more keys, at any depth.
#[track_caller]
fn assert_kept(old: &Value, new: &Value, path: &str) {
    match (old, new) {
        (Value::Object(old), _) => {
            old.iter().for_each(|(key, old)| assert_kept(old, &new[key], &format!("{path}.{key}")))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_kept(old, new, &format!("{path}[]")));
        }
        _ => assert_eq!(old, new, "{path}"),
    }
}

/// Each command, flag or argument in the help, with its short form, default, variable and values.
fn usage(binary: &Path, command: &[&str]) -> BTreeMap<String, BTreeSet<String>> {
    let help = run(Command::new(binary).env_clear().env("COLUMNS", "1000").args(command).arg("-h"));
    let entries = help.lines().filter(|line| line.starts_with("  ")).map(|line| {
        let words = line.trim_start().split("  ").next().unwrap().split([' ', ',']).collect_vec();
        let name = words.iter().find(|it| it.starts_with("--")).unwrap_or(&words[0]);
        let notes = line.split('[').filter_map(|note| note.split(']').next()?.split_once(": "));
        let notes = notes
            .flat_map(|(label, values)| values.split(", ").map(move |it| format!("{label}: {it}")));
        let short =
            words.iter().filter(|it| it.len() == 2 && it.starts_with('-')).map(|it| it.to_string());
        // An argument's name is only a placeholder.
        (
            if name.starts_with(['<', '[']) { "<>" } else { name }.to_string(),
            notes.chain(short).collect(),
        )
    });
    entries.collect()
}

fn every_command_and_flag_keeps_its_name_default_and_variable() {
    let top = usage(&assets::release(), &[]);
    let commands =
        top.keys().filter(|it| !it.starts_with('-') && *it != "help").map(|it| vec![it.as_str()]);
    let mut defaults = 0;
    for command in commands.chain([vec![]]) {
        let [old, new] = both(|binary| usage(binary, &command));
        for (name, notes) in old {
            let kept = new.get(&name).unwrap_or_else(|| panic!("{command:?} has lost {name}"));
            assert!(kept.is_superset(&notes), "{command:?} {name} had {notes:?}, and has {kept:?}");
            defaults += notes.iter().filter(|it| it.starts_with("default")).count();
        }
    }
    assert!(defaults > 20, "the help was not understood");
}

fn plans_and_explanations_keep_their_output_and_their_exit_status() {
    for (file, arguments) in [
        ("dns-cell", "plan -ojson"),
        ("dns-cell", "plan -ojson --node node-2"),
        ("dns-cell", "plan -ojson -n shop"),
        ("dns-cell", "explain shop/api"),
        ("dns-cell", "explain shop/none"),
        ("pods", "plan -ojson"),
        ("pods", "explain pod/report -n shop"),
        ("pods", "explain pod/report -n shop --to 198.18.0.20"),
    ] {
        let [old, new] = both(|binary| {
            let mut command = Command::new(binary);
            command
                .args(arguments.split(' '))
                .arg("-f")
                .arg(repository().join(format!("examples/{file}.yaml")))
                .output()
                .unwrap()
        });
        assert_eq!(old.status, new.status, "{arguments}");
        if arguments.starts_with("plan") {
            let [old, new] = [old, new].map(|it| serde_json::from_slice(&it.stdout).unwrap());
            assert_kept(&old, &new, arguments);
        } else {
            let [old, new] = [old, new]
                .map(|output| String::from_utf8([output.stdout, output.stderr].concat()).unwrap());
            assert!(old.len() > 40, "{arguments}: {old}");
            assert_eq!(old, new, "{arguments}");
        }
    }
}

fn the_commands_on_a_cluster_keep_their_json_and_their_exit_status(lab: &Lab) {
    let (node, blue) = (lab.node("node-a"), lab.tenant("blue", 1, V6));
    let _workloads = [lab.resolver(&node, "resolver", &[&blue]), lab.consumer(&node, "web", &blue)];
    lab.api.apply(&pod("shop/web", &["10.0.0.1"]));
    let agent = lab.agent(&node).start();
    let diff = |name: &str| {
        let file = lab.path("policy.json");
        let policy = blue.policies[0].clone().without("/metadata/uid").set("/metadata/name", name);
        std::fs::write(&file, policy.to_string()).unwrap();
        format!("diff -f {}", file.display())
    };
    for (arguments, status) in [
        (format!("wait {}", blue.policies[0].key()), 0),
        ("wait blue/none".into(), 2),
        (diff(blue.policies[0].name()), 0),
        (diff("rival"), 1),
        ("lookup -ojson 10.0.0.1 shop/web".into(), 0),
        ("lookup -ojson 10.0.0.2".into(), 1),
        (format!("routes -ojson --admin-addr {}", agent.admin.address), 0),
    ] {
        let [old, new] = both(|binary| {
            let mut command = Command::new(binary);
            command.env("KUBECONFIG", lab.control_plane.kubeconfig("admin"));
            command.args(arguments.split(' ')).output().unwrap()
        });
        assert_eq!([old.status.code(), new.status.code()], [Some(status); 2], "{arguments}");
        if arguments.contains("-ojson") {
            let [old, new] = [old, new].map(|it| {
                let values = serde_json::Deserializer::from_slice(&it.stdout).into_iter::<Value>();
                values.map(Result::unwrap).collect()
            });
            assert_kept(&old, &new, &arguments);
        }
    }
}

/// Each path's status and JSON, and every series and metric type.
fn surface(http: &Http, paths: &[&str]) -> Value {
    let answers = paths.iter().map(|path| {
        let (status, body) = http.get(path);
        (path.to_string(), json!([status, serde_json::from_str::<Value>(&body).ok()]))
    });
    let metrics = http.get("/metrics").1;
    let series = metrics.lines().filter(|line| !line.starts_with("# HELP")).filter_map(|line| {
        let name = if line.starts_with('#') { line } else { line.rsplit_once(' ')?.0 };
        Some((name.to_owned(), json!(true)))
    });
    answers.chain(series).collect()
}

fn the_agent_keeps_its_routes_json_and_metrics(lab: &Lab) {
    let (node, blue) = (lab.node("node-a"), lab.tenant("blue", 1, V6));
    let _workloads = [lab.resolver(&node, "resolver", &[&blue]), lab.consumer(&node, "web", &blue)];
    lab.api.apply(&attachment("absent", &blue.vpc, "node-a").consumer());
    let [old, new] = both(|binary| {
        let agent = lab.agent(&node).binary(binary).start();
        let admin = [
            "/routes",
            "/wait/blue/web",
            "/wait/blue/absent?timeout=1ms",
            "/wait/blue/web?timeout=x",
        ];
        json!([
            surface(&agent.public, &["/healthz", "/readyz", "/routes"]),
            surface(&agent.admin, &admin)
        ])
    });
    assert!(old[0].as_object().unwrap().len() > 100 && old[1]["/routes"][0] == 200, "{old}");
    assert_kept(&old, &new, "");
}

fn the_lookup_server_keeps_its_routes_json_and_metrics(lab: &Lab) {
    lab.api
        .apply(&pod("shop/web", &["10.0.0.1"]).label("app", "web").owned_by("StatefulSet", "web"));
    lab.api.apply(&service("shop/front", "10.96.0.9", json!({"app": "web"})));
    lab.api.apply(&attachment("web", &objects::vpc("blue/main", "1"), "node-a").consumer());
    let paths = [
        "/healthz",
        "/readyz",
        "/v1/ip/10.0.0.1",
        "/v1/ip/10.96.0.9",
        "/v1/ip/10.0.0.2?vpc=1",
        "/v1/ip/10.0.0.3",
        "/v1/ip/x",
        "/v1/pod/shop/web",
    ];
    for source in ["watch", "on-demand"] {
        let [old, new] = both(|binary| {
            let mut command = Command::new(binary);
            command.args([
                "lookup-server",
                "--listen=127.0.0.1:0",
                "--log-format=json",
                "--source",
                source,
            ]);
            command.env("KUBECONFIG", lab.control_plane.kubeconfig("lookup"));
            let mut server = Process::spawn(&mut command, lab.path("lookup.log"));
            let http = Http::new(server.wait_for_start()["listen"].as_str().unwrap());
            http.wait_until_ready();
            let surface = until(
                || surface(&http, &paths),
                |it| !it.to_string().contains(r#""state":"Unknown""#),
            );
            let (status, batch) = http.post(
                "/v1/resolve",
                r#"{"ips": ["10.0.0.1"], "pods": ["shop/web"], "wait": true}"#,
            );
            json!([surface, status, serde_json::from_str::<Value>(&batch).unwrap()])
        });
        assert_eq!(old[0]["/v1/ip/10.0.0.1"][1]["service"], "shop/front");
        assert_kept(&old, &new, source);
    }
}

fn resources_stored_under_the_releases_crds_open_whole() {
    let lab = Lab::without_crds(BINARY);
    let [old, new] = both(|binary| {
        let text = [&["crds"][..], &["crds", "--platform"]]
            .map(|it| run(Command::new(binary).args(it)))
            .join("---\n");
        serde_saphyr::from_multiple(&text).unwrap().into_iter().map(Object).collect_vec()
    });
    lab.install(old.clone());
    let blue = lab.tenant_with("blue", 1, V6, |it| it.spread(53).set("/spec/region", "north"));
    let resolver =
        lab.api.apply(&attachment("resolver", &lab::resolvers_vpc(), "node-a").resolver());
    let acknowledgment = json!({
        "nodeName": "node-a", "policyUID": "1", "observedGeneration": 1, "ready": true, "inputDigest": "0".repeat(64),
        "validUntil": "2030-01-01T00:00:00Z",
    });
    lab.api.apply_all([
        attachment("web", &blue.vpc, "node-a").consumer(),
        objects::report("dns", &blue.endpoints[0], &[(&resolver, "Healthy")], Timestamp::now()),
        objects::router("node-a", 1),
        objects::vrf(&blue.vpc, "node-a"),
        blue.policies[0].clone().set("/status/nodes", [acknowledgment]),
    ]);
    let route = lab
        .api
        .apply(&lab::pods::route("dns", "dns/resolver").set("/spec/ports", json!([{"port": 53}])));
    let kinds = objects::KINDS.map(|kind| (objects::API_VERSION, kind));
    let kinds = [&kinds[..], &[(lab::pods::API_VERSION, "ClusterServiceRoute")]].concat();
    let stored = || {
        kinds
            .iter()
            .map(|(version, kind)| lab.api.list(&Object::collection(version, kind)))
            .collect_vec()
    };
    let plan = |binary: &Path| {
        let output = run(Command::new(binary)
            .args(["plan", "-ojson", "--kubeconfig"])
            .arg(lab.control_plane.kubeconfig("admin")));
        serde_json::from_str::<Value>(&output).unwrap()
    };
    let (before, planned) = (stored(), plan(&assets::release()));

    lab.install(new.clone());
    // A new server has nothing cached under the old schemas.
    lab.control_plane.restart();
    assert!(before.iter().all(|objects| !objects.is_empty()));
    assert_eq!(stored(), before);
    assert_kept(&planned, &plan(Path::new(BINARY)), "plan");
    lab.api.apply(&route.set("/spec/priority", 1));
    // These take more than they did, and say so.
    let widened = ["addresses", "priority/description"];
    for crd in old {
        let spec = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties";
        let widened = widened.iter().filter(|_| crd.name().starts_with("clusterserviceroutes."));
        let crd = widened.fold(crd.clone(), |crd, field| crd.without(&format!("{spec}/{field}")));
        assert_kept(&crd, new.iter().find(|it| it.name() == crd.name()).unwrap(), crd.name());
    }
}
