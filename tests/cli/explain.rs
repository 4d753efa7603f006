//! `explain` names the cause of each way that a route can be missing.

use lab::Family::V6;
use lab::objects::{Object, attachment, endpoint, policy, vpc};

use crate::run;

/// Explains blue/web, after `changes` have replaced or joined a working cell's objects.
fn explain(flags: &str, changes: &[Object]) -> (i32, String) {
    let (web, resolver, policy) = parts();
    let objects =
        [vpc("blue/main", "1"), endpoint("blue/dns", V6.service(1)), policy, web, resolver];
    let input: String = objects.iter().chain(changes).map(|object| object.to_string()).collect();
    run(&format!("explain blue/web -f - --now 2030-01-01T00:00:00Z{flags}"), input)
}

fn parts() -> (Object, Object, Object) {
    let vpc = vpc("blue/main", "1");
    let resolver = attachment("resolver", &lab::resolvers_vpc(), "node-a").resolver();
    let policy = policy("dns", &endpoint("blue/dns", V6.service(1))).frontend(&vpc, V6.frontend());
    (attachment("web", &vpc, "node-a").consumer(), resolver, policy)
}

#[test]
fn a_route_is_a_positive_answer() {
    let (status, output) = explain("", &[]);
    assert_eq!(status, 0);
    insta::assert_snapshot!(output);
    assert_eq!(explain(" --to fd53:0::53", &[]), (0, output));
    assert_eq!(explain(" --to fd53::54", &[]).0, 1);
}

#[test]
fn each_near_miss_has_its_cause() {
    let (web, resolver, policy) = parts();
    let cases = [
        ("label", web.clone().label("dns", "public")),
        ("VPC name", web.clone().set("/spec/vpc/name", "other")),
        ("VPC identity", web.clone().set("/status/vpc", "2")),
        ("VPC identity", policy.clone().set("/spec/consumerVPCRef/uid", "earlier")),
        ("readiness", web.clone().not_ready()),
        ("readiness", web.set("/metadata/generation", 2)),
        ("producer", resolver.clone().not_ready()),
        ("SID", resolver.clone().set("/status/node", "node-b")),
        ("conflict", policy.clone().set("/metadata/name", "rival")),
        ("deadline", policy.valid_until("2029-12-31T23:59:59Z".parse().unwrap())),
        ("interface", resolver.set("/metadata/name", "squatter")),
    ];
    let outputs = cases.map(|(check, change)| {
        let (status, output) = explain("", &[change]);
        assert!(status == 1 && output.contains(&format!("   {check}   ")), "{check}: {output}");
        output
    });
    insta::assert_snapshot!(outputs.join("----\n"));
}
