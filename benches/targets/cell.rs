//! Cells shaped like private DNS, with objects as bulky as real ones.

use std::collections::BTreeSet;

use jiff::{Timestamp, ToSpan};
use lab::Family::V6;
use lab::objects::{self, Attachment, Endpoint, Object, Vpc};
use serde_json::{Value, json};

/// The node that has the real agent.
pub const HERE: &str = "node-0";
/// Their two endpoints each are the ten that are Spread.
pub const SPREAD_TENANTS: usize = 5;
pub const HEALTH_PORT: u16 = 8080;
/// Policies without a VPC, which select across the cell.
const WIDE_POLICIES: usize = 4;

#[derive(Clone, Copy)]
pub struct Shape {
    pub name: &'static str,
    pub policies: usize,
    pub attachments: usize,
    pub nodes: usize,
    /// Writes a second. It is no less than the cell's own agents would make when idle.
    pub churn: usize,
}

pub const SMALL: Shape =
    Shape { name: "small", policies: 60, attachments: 600, nodes: 5, churn: 50 };
pub const LARGE: Shape =
    Shape { name: "large", policies: 2_000, attachments: 20_000, nodes: 100, churn: 168 };
pub const HUGE: Shape =
    Shape { name: "huge", policies: 20_000, attachments: 200_000, nodes: 1_000, churn: 0 };

pub fn node(number: usize) -> String {
    format!("node-{number}")
}

pub fn vpc(tenant: usize) -> Vpc {
    objects::vpc(&format!("tenant-{tenant}/main"), &format!("t{tenant}"))
}

pub fn consumer(name: &str, vpc: &Vpc, node: &str) -> Attachment {
    with_bulk(objects::attachment(name, vpc, node).consumer()).set("/status/hostInterface", name)
}

pub fn resolver(name: &str, node: &str) -> Attachment {
    with_bulk(objects::attachment(name, &lab::resolvers_vpc(), node).resolver())
        .set("/status/hostInterface", name)
}

/// The API server adds managed fields.
fn with_bulk(attachment: Attachment) -> Attachment {
    let (name, spec) = (attachment.name().to_owned(), attachment["spec"].to_string());
    attachment
        .label("app.kubernetes.io/name", "storefront")
        .label("compute.example.com/instance", &format!("instance-{name}"))
        .set("/metadata/annotations", json!({"example.com/applied": spec, "example.com/trace": format!("{:032x}", fastrand::u128(..))}))
        .set("/status/podName", format!("instance-{name}"))
        .set("/status/conditions/0/message", "the interface is attached to its VPC")
        .set("/status/conditions/1/message", "the routes are programmed on the node")
}

pub fn endpoints(tenant: usize) -> [Endpoint; 2] {
    let endpoint = |protocol| {
        objects::endpoint(&format!("tenant-{tenant}/dns-{protocol}"), V6.service(tenant as u16 + 1))
    };
    let spread = |it: Endpoint| {
        it.spread(HEALTH_PORT).set("/spec/healthCheck", json!({"port": HEALTH_PORT}))
    };
    [endpoint("udp"), endpoint("tcp").tcp()]
        .map(|it| if tenant < SPREAD_TENANTS { spread(it) } else { it })
}

pub fn policy(endpoint: &Endpoint, vpc: &Vpc) -> Object {
    objects::policy(endpoint.name(), endpoint).frontend(vpc, V6.frontend())
}

pub fn acknowledgment(policy: &Object, node: &str) -> Value {
    json!({
        "nodeName": node, "policyUID": policy.uid(), "observedGeneration": 1, "ready": true,
        "inputDigest": format!("{:064x}", fastrand::u128(..)), "validUntil": Timestamp::now() + 1.hour(),
    })
}

impl Shape {
    pub fn tenants(self) -> usize {
        (self.policies - WIDE_POLICIES) / 2
    }

    /// The tenant and the node of each consumer, by its number.
    pub fn places(self) -> impl Iterator<Item = (usize, usize)> {
        let mut rng = fastrand::Rng::with_seed(1);
        (0..self.attachments - self.nodes)
            .map(move |number| (number % self.tenants(), rng.usize(..self.nodes)))
    }

    /// Each tenant and node that has a consumer.
    pub fn presences(self) -> BTreeSet<(usize, usize)> {
        self.places().collect()
    }

    pub fn resolvers(self) -> impl Iterator<Item = Attachment> {
        (0..self.nodes).map(|number| resolver(&format!("resolver-{number}"), &node(number)))
    }

    /// One in a hundred is also selected by the wide policies.
    pub fn consumers(self) -> impl Iterator<Item = Attachment> {
        self.places().enumerate().map(|(number, (tenant, at))| {
            let tier = if number % 100 == 0 { "metered" } else { "plain" };
            consumer(&format!("w{number}"), &vpc(tenant), &node(at)).label("tier", tier)
        })
    }

    /// The wide policies, and what gives every attachment a SID.
    pub fn platform(self) -> impl Iterator<Item = Object> {
        let wide = (0..WIDE_POLICIES).flat_map(|number| {
            let address = format!("[fd71::{}]:4317", number + 1).parse().unwrap();
            let endpoint =
                objects::endpoint(&format!("galactic-system/metering-{number}"), address).tcp();
            [objects::policy(endpoint.name(), &endpoint).selecting("tier", "metered"), endpoint]
        });
        let routers = (0..self.nodes).flat_map(|at| {
            [
                objects::router(&node(at), at as u16 + 1),
                objects::vrf(&lab::resolvers_vpc(), &node(at)),
            ]
        });
        let vrfs =
            self.presences().into_iter().map(|(tenant, at)| objects::vrf(&vpc(tenant), &node(at)));
        wide.chain(routers).chain(vrfs)
    }
}

/// Each Spread endpoint's report from each node but ours.
pub fn reports(endpoints: &[Endpoint], resolvers: &[Attachment]) -> Vec<Object> {
    let report = |(endpoint, resolver): (&Endpoint, &Attachment)| {
        let name = format!("{}-{}", endpoint.name(), resolver.name());
        objects::report(&name, endpoint, &[(resolver, "Healthy")], Timestamp::now())
    };
    itertools::iproduct!(&endpoints[..2 * SPREAD_TENANTS], &resolvers[1..]).map(report).collect()
}
