//! The commands that need a cluster or an agent. `tests/cli` has the rest.

use std::fs;
use std::path::Path;
use std::process::Command;

use lab::dns::Resolver;
use lab::objects::{Object, attachment, endpoint, policy, vpc};
use lab::{Family::V6, Lab, assets, repository, resolvers_vpc, run};
use serde_json::json;

use crate::harness::{BINARY, scenarios};

scenarios! {
    [] =>
        a_plan_from_the_cluster_equals_one_from_kubectls_output,
        diff_warns_of_a_conflict_before_it_is_applied,
        diff_shows_what_a_route_would_give_and_refuse,
wait_says_what_is_missing,
        kubectl_runs_it_as_a_plugin;
    [Root] =>
        routes_shows_the_agents_view_with_counts,
        the_docs_set_up_private_dns;
}

fn cell(lab: &Lab) -> lab::Tenant {
    let blue = lab.tenant("blue", 1, V6);
    lab.api.apply(&attachment("resolver", &resolvers_vpc(), "node-a").resolver());
    lab.api.apply(&attachment("web", &blue.vpc, "node-a").consumer());
    blue
}

/// The exit status, then everything printed.
fn transcript(lab: &Lab, arguments: &[&str]) -> String {
    let output = lab.serviceroute().args(arguments).output().unwrap();
    format!(
        "{}\n{}",
        output.status,
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    )
}

fn kubectl(lab: &Lab) -> Command {
    as_admin(lab, &assets::program("kubectl"))
}

fn as_admin(lab: &Lab, program: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .env("KUBECONFIG", lab.control_plane.kubeconfig("admin"))
        .env("KUBECACHEDIR", lab.path("cache"));
    command
}

fn a_plan_from_the_cluster_equals_one_from_kubectls_output(lab: &Lab) {
    cell(lab);
    let live = transcript(lab, &["plan", "-o", "json"]);
    assert!(live.contains(r#""kind": "Local""#), "{live}");
    let file = lab.path("dump");
    for format in ["-oyaml", "-ojson"] {
        let kinds = "svcroute,svcendpoint,vpcs,vpcattachments,namespaces";
        fs::write(
            &file,
            run(kubectl(lab).args(["get", "-A", kinds, "--show-managed-fields", format])),
        )
        .unwrap();
        assert_eq!(transcript(lab, &["plan", "-o", "json", "-f", file.to_str().unwrap()]), live);
    }
    let columns = run(kubectl(lab).args(["get", "svcroute", "-n", "blue"]));
    assert!(
        ["ACCEPTED", "REASON", "dns-udp", "fd53::53"].iter().all(|it| columns.contains(it)),
        "{columns}"
    );
}

fn diff_warns_of_a_conflict_before_it_is_applied(lab: &Lab) {
    let blue = cell(lab);
    let diff = |objects: &[Object]| {
        let file = lab.path("change.json");
        let bare = objects
            .iter()
            .map(|it| it.clone().without("/metadata/uid").without("/status").to_string());
        fs::write(&file, bare.collect::<String>()).unwrap();
        transcript(lab, &["diff", "-f", file.to_str().unwrap()])
    };
    // The live UID and status stay, although the file has neither.
    let web = attachment("web", &blue.vpc, "node-a").consumer();
    insta::assert_snapshot!(
        "diff_nothing",
        diff(&[blue.vpc.clone(), blue.policies[0].clone(), web])
    );
    insta::assert_snapshot!(
        "diff_routes",
        diff(&[blue.endpoints[0].clone().set("/spec/port", 5353)])
    );

    // The selector was not applied by kubectl, so it would stay beside the reference.
    let resolver = attachment("resolver", &resolvers_vpc(), "node-a");
    insta::assert_snapshot!("diff_refused", diff(&[blue.endpoints[0].clone().naming(&resolver)]));

    let other = endpoint("blue/other", V6.service(2));
    let rival = policy("rival", &other).frontend(&blue.vpc, blue.frontend);
    insta::assert_snapshot!("diff_conflict", diff(&[other, rival.clone()]));
    assert!(lab.api.request("GET", &rival.path(), None).is_err());
}

fn diff_shows_what_a_route_would_give_and_refuse(lab: &Lab) {
    use lab::pods::{route, service, slices};
    let (service, resolver) =
        (service("dns/resolver"), lab::builtin::pod("dns/resolver-a", &["10.0.1.2", "fd00::2"]));
    lab.api.apply_all(slices(&lab.api.apply(&service), &[(&resolver, "ready")]));
    lab.api.apply(&lab::builtin::pod("shop/web", &["10.0.1.3"]));
    let diff = |object: Object| {
        let file = lab.path("route.json");
        fs::write(&file, object.to_string()).unwrap();
        transcript(lab, &["diff", "-f", file.to_str().unwrap()])
    };
    let first = diff(route("dns", "dns/resolver"));
    lab.api.apply(&route("dns", "dns/resolver"));
    let later = [
        route("dns", "dns/resolver"),
        route("rival", "dns/resolver").set("/spec/to/locality", "Any"),
    ]
    .map(diff);
    insta::assert_snapshot!("diff_pods", [first, later.join("----\n")].join("----\n"));
}

fn wait_says_what_is_missing(lab: &Lab) {
    let blue = cell(lab);
    let wait = || transcript(lab, &["wait", "-n", "blue", "dns-udp", "--timeout=1s"]);
    insta::assert_snapshot!("wait_for_node", wait());
    lab.api.patch(
        &blue.endpoints[0],
        "",
        json!({"spec": {"attachmentSelector": {"matchLabels": {"role": "none"}}}}),
    );
    insta::assert_snapshot!("wait_unserved", wait());
    lab.api.delete(&blue.endpoints[0]);
    insta::assert_snapshot!("wait_rejected", wait());
}

fn kubectl_runs_it_as_a_plugin(lab: &Lab) {
    cell(lab);
    let link = lab.path("kubectl-serviceroute");
    std::os::unix::fs::symlink(BINARY, &link).unwrap();
    let plugin = |arguments: &[&str]| {
        run(kubectl(lab).env("PATH", link.parent().unwrap()).arg("serviceroute").args(arguments))
    };
    assert!(plugin(&["explain", "web", "-n", "blue", "--context", "lab"]).contains("dns/resolver"));
    assert!(plugin(&["--help"]).contains("Usage: kubectl serviceroute"));
}

fn routes_shows_the_agents_view_with_counts(lab: &Lab) {
    let node = lab.node("node-a");
    let blue = lab.tenant("blue", 1, V6);
    let _resolver = lab.resolver(&node, "resolver", &[&blue]);
    let web = lab.consumer(&node, "web", &blue);
    lab.api.apply(&attachment("absent", &blue.vpc, "node-a").consumer());
    let agent = lab.agent(&node).start();
    web.ask(blue.frontend);

    let routes = |more: &[&str]| {
        transcript(lab, &[&["routes", "--admin-addr", &agent.admin.address], more].concat())
    };
    insta::assert_snapshot!("routes", routes(&[]));
    assert!(!routes(&["--attachment", "blue/web"]).contains("absent"));
}

fn the_docs_set_up_private_dns(lab: &Lab) {
    let node = lab.node("node-a");
    let _agent = lab.agent(&node).start();
    let blue = lab.api.apply(&vpc("blue/main", "1"));
    let [resolver, web] = [
        attachment("resolver-a", &resolvers_vpc(), &node.name).resolver(),
        attachment("web-1", &blue, &node.name).consumer(),
    ]
    .map(|it| node.workload(&lab.api.apply(&it.without("/metadata/labels"))));
    let service = "[fd70:100::10]:53".parse().unwrap();
    let _server = Resolver::start(&resolver, "resolver-a", service);

    let page = fs::read_to_string(repository().join("docs/private-dns.md")).unwrap();
    let section = page.split("\n## ").find(|it| it.starts_with("Set it up")).unwrap();
    let script: String = section.split("```").filter_map(|it| it.strip_prefix("sh")).collect();
    let folders = [assets::directory(), Path::new(BINARY).parent().unwrap(), Path::new("/bin")];
    let bash = |script: &str| {
        let mut command = as_admin(lab, Path::new("/bin/bash"));
        command.env("PATH", std::env::join_paths(folders).unwrap());
        command.current_dir(repository()).args(["-ec", script]);
        command
    };
    run(&mut bash(&script));
    assert_eq!(web.ask(V6.frontend()).service, service);

    lab.api.apply(&vpc("blue/second", "2"));
    let refusal = bash("config/samples/grant-dns.sh blue second fd70:100::11").output().unwrap();
    assert!(String::from_utf8(refusal.stderr).unwrap().contains("would lose its DNS"));
}
