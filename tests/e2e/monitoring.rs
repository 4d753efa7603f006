//! The metrics, alerts and dashboard, with a real Prometheus.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;

use lab::{Family::V6, Http, Lab, Process, eventually, objects, repository, run, until};
use serde_json::{Value, json};

use crate::harness::scenarios;

scenarios! {
    [Program("promtool")] => every_alert_fires_in_a_rule_test_and_has_a_runbook_entry;
    [Root, Program("promtool"), Program("prometheus")] => prometheus_finds_every_metric_that_is_queried;
}

fn shipped(name: &str) -> String {
    fs::read_to_string(repository().join(name)).unwrap()
}

fn rules() -> Value {
    objects::read(&repository().join("config/monitoring/prometheusrule.yaml"))[0]["spec"].clone()
}

/// Every string under a field of this name, at any depth.
fn strings<'a>(value: &'a Value, name: &str) -> Vec<&'a str> {
    let children = value
        .as_array()
        .into_iter()
        .flatten()
        .chain(value.as_object().into_iter().flat_map(|it| it.values()));
    value[name]
        .as_str()
        .into_iter()
        .chain(children.flat_map(|child| strings(child, name)))
        .collect()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let is_ours = |word: &&str| {
        ["serviceroute_", "workqueue_", "controller_runtime_"].iter().any(|it| word.starts_with(it))
    };
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(is_ours).collect()
}

fn every_alert_fires_in_a_rule_test_and_has_a_runbook_entry() {
    let (folder, rules, tests) =
        (tempfile::tempdir().unwrap(), rules(), shipped("config/monitoring/rules.test.yaml"));
    fs::write(folder.path().join("rules.yaml"), rules.to_string()).unwrap();
    fs::write(folder.path().join("test.yaml"), &tests).unwrap();
    run(Command::new("promtool").current_dir(&folder).args(["test", "rules", "test.yaml"]));

    let tests: Value = serde_saphyr::from_str(&tests).unwrap();
    let cases = tests["tests"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["alert_rule_test"].as_array().unwrap());
    let firing: BTreeSet<_> = cases
        .filter(|it| !it["exp_alerts"][0].is_null())
        .flat_map(|it| it["alertname"].as_str())
        .collect();
    assert_eq!(firing, strings(&rules, "alert").into_iter().collect());
    for alert in firing {
        assert!(
            shipped("docs/monitoring.md").contains(&format!("# {alert}\n")),
            "{alert} has no runbook entry"
        );
    }
}

fn prometheus_finds_every_metric_that_is_queried(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant_with("blue", 1, V6, |endpoint| endpoint.spread(53));
    let _workloads = [lab.resolver(&node, "resolver", &[&blue]), lab.consumer(&node, "web", &blue)];
    lab.register(&node, node.address.into());
    let pods = [lab.pod(&node, "shop/resolver"), lab.pod(&node, "unserved/web")];
    lab.serve("shop/resolver", &[(&pods[0], "ready")]);
    lab.api.apply(&lab::pods::route("dns", "*/resolver"));
    let agent = lab.agent(&node).flag("--workloads=attachments,pods").flag("--flow-log").start();
    pods[0].udp(0, V6.frontend()).send(b"").unwrap();
    let lookups = ["--source=watch", "--source=on-demand"]
        .map(|source| lab.lookup_server(lab.control_plane.kubeconfig("lookup"), &[source]));

    let docs = ["monitoring", "attachments-operations", "lookup"]
        .map(|page| shipped(&format!("docs/{page}.md")))
        .concat();
    for server in [&agent.public, &lookups[0].http, &lookups[1].http] {
        let (scrape, file) = (server.metrics().0, lab.path("scrape"));
        fs::write(&file, &scrape).unwrap();
        run(Command::new("promtool").args(["check", "metrics"]).stdin(File::open(file).unwrap()));
        let names_a_tenant = |line: &&str| line.contains("blue") || line.contains("shop");
        let mut named = scrape.lines().filter(names_a_tenant);
        assert_eq!(named.find(|line| !line.starts_with("serviceroute_namespace_")), None);
        for name in
            scrape.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        {
            assert!(docs.contains(name), "{name} is not documented");
        }
    }

    let job = json!({"job_name": "agent", "scrape_interval": "200ms", "static_configs": [{"targets": [agent.public.address]}]});
    let config = lab.path("prometheus.json");
    fs::write(&config, json!({"scrape_configs": [job]}).to_string()).unwrap();
    let mut command = Command::new("prometheus");
    command.arg("--config.file").arg(config).arg("--storage.tsdb.path").arg(lab.path("data"));
    let process = Process::spawn(
        command.arg("--web.listen-address=127.0.0.1:9090"),
        lab.path("prometheus.log"),
    );
    until(|| process.log(), |log| log.contains("Server is ready"));

    let (rules, dashboard) =
        (rules(), serde_json::from_str(&shipped("config/monitoring/dashboard.json")).unwrap());
    let queries = [strings(&rules, "expr"), strings(&dashboard, "expr")].concat().join("\n");
    assert!(metric_names(&queries).len() > 10);
    let prometheus = Http::new("127.0.0.1:9090");
    for name in metric_names(&queries) {
        eventually(|| {
            prometheus.json(&format!("/api/v1/query?query={name}"))["data"]["result"]
                .get(0)
                .map(drop)
                .ok_or(name)
        });
    }
}
