//! Bad usage stops a command at once, with the expected form.

use crate::run;

#[test]
fn a_bad_value_is_shown_with_the_expected_form() {
    for (arguments, expected) in [
        ("run", "--node NAME"),
        ("run --node Node_A", "expected a node name"),
        ("run --node a --requeue some", "exact, conservative, all"),
        ("run --node a --metrics-addr 9180", "expected ADDRESS:PORT"),
        ("run --node a --ack-ttl 10", "such as 30s"),
        ("run --node a --ack-ttl 1s", "at least 5s"),
        ("run --node a --fabric-interface a/b", "expected an interface name"),
        ("run --node a --dry-run", "set KUBECONFIG"),
        ("run --node a --workloads pods,vms", "attachments, pods"),
        ("run --node a --tunnel-port 0", "1..=65535"),
        ("observe --count 0", "would be zero"),
        ("observe --route a&drops=true", "expected a route's name"),
        ("explain pod/web -f -", "kubectl get pods"),
        ("plan -f - --now yesterday", "such as 2030-01-02T15:04:05Z"),
        ("plan -f /nonexistent", "/nonexistent: No such file"),
        ("explain blue/web -f -", "kubectl get vpcattachments"),
        ("lookup-server --source both", "watch, on-demand"),
        ("lookup-server --listen localhost", "expected ADDRESS:PORT"),
        ("lookup-server --dns-server 10.0.0.53", "expected ADDRESS:PORT"),
        ("lookup-server --batch-timeout 2", "such as 30s"),
        ("lookup-server --deleted-grace 9999y", "at most a year"),
        ("lookup-server --refresh-after 0s", "above zero"),
        ("lookup-server --retry-not-found-after soon", "expected a duration"),
        ("lookup-server --cache-time 0s", "above zero"),
        ("lookup-server --waiting-cache-time x", "expected a duration"),
        ("lookup-server --cache-size 0", "whole number above zero"),
        ("lookup-server --read-queue many", "whole number above zero"),
        ("lookup-server --ignore-service-entry-namespace Istio", "expected a namespace"),
        ("lookup-server --pod-name-rule ${pod.metadata.name", "${path,path,...}"),
        ("lookup-server --service-entry-name-rule ${entry.name}", "${path,path,...}"),
    ] {
        let (status, output) = run(arguments, "");
        assert!(status == 2 && output.contains(expected), "{arguments}: {output}");
    }
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let (status, script) = run(&format!("completions {shell}"), "");
        assert!(
            status == 0 && script.contains("lookup-server") && script.contains("fabric-interface")
        );
    }
}
