//! Random changes to a cell so small that they keep colliding.

use std::net::SocketAddr;

use fastrand::Rng;
use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};

use super::{Change, World};
use crate::objects::{self, KINDS, Object};

pub const NODES: [&str; 3] = ["node-a", "node-b", "node-c"];
pub const INTERFACES: [&str; 10] =
    ["if0", "if1", "if2", "if3", "if4", "if5", "if6", "if7", "if8", "if9"];
const NAMESPACES: [&str; 2] = ["red", "red-2"];
const IDENTITIES: [&str; 2] = ["1", "jU"];

pub struct Generator {
    pub rng: Rng,
    uids: u32,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), uids: 0 }
    }

    /// Fills a world, sometimes with more producers on one node than count.
    pub fn populate(&mut self, now: Timestamp) -> World {
        let mut world = World::default();
        for (kind, tries) in [
            ("VPC", 6),
            ("VPCAttachment", 14),
            ("ServiceEndpoint", 9),
            ("ServiceRoutePolicy", 6),
            ("BGPRouter", 8),
            ("BGPVRFInstance", 14),
            ("ServiceEndpointProducerReport", 4),
        ] {
            for _ in 0..tries {
                let object = self.object(kind, &world, now);
                world.apply(&Change::Put(self.with_new_uid(object)));
            }
        }
        for number in 0..if self.chance(8) { 15 } else { 0 } {
            let extra = objects::attachment(
                &format!("extra-{number}"),
                &objects::vpc("red/main", "1"),
                NODES[0],
            );
            world.apply(&Change::Put(self.with_new_uid(extra.resolver())));
        }
        world
    }

    pub fn change(&mut self, world: &World, now: Timestamp) -> Change {
        let kind = if self.chance(3) { "VPCAttachment" } else { self.pick(&KINDS) };
        let new = self.object(kind, world, now);
        let Some(old) = world.version_of(&new).cloned() else {
            return Change::Put(self.with_new_uid(new));
        };
        let edited = match self.rng.u8(..20) {
            0 | 1 => return Change::Delete(old),
            2 => return Change::Put(self.with_new_uid(old.without("/metadata/deletionTimestamp"))),
            3 => old.clone().set("/metadata/deletionTimestamp", "2026-01-01T00:00:00Z"),
            4 | 5 => old.clone().set("/metadata/annotations/touched", self.rng.u32(..).to_string()),
            6..12 => self.mix(old.clone(), &new),
            _ => new.set("/metadata/uid", old.uid()),
        };
        let generation = old["metadata"]["generation"].as_i64().unwrap();
        let generation = generation + i64::from(edited["spec"] != old["spec"]);
        let observed = if self.chance(15) { generation - 1 } else { generation };
        Change::Put(
            edited
                .set("/metadata/generation", generation)
                .set("/status/observedGeneration", observed),
        )
    }

    /// The old object with one field of the new.
    fn mix(&mut self, old: Object, new: &Object) -> Object {
        let fields: &[&str] = match old.kind() {
            "VPCAttachment" => &[
                "/metadata/labels",
                "/metadata/labels",
                "/spec/vpc",
                "/spec/interface",
                "/status/node",
                "/status/vpc",
                "/status/hostInterface",
                "/status/conditions",
            ],
            "ServiceEndpoint" => &["/spec/serviceClass", "/spec/address", "/spec/deliveryMode"],
            "ServiceRoutePolicy" => &["/spec/serviceRef", "/spec/attachmentSelector"],
            _ => &["/spec"],
        };
        let field = self.pick(fields);
        old.set(field, new.pointer(field))
    }

    pub(super) fn with_new_uid(&mut self, object: Object) -> Object {
        self.uids += 1;
        let object = object.set("/metadata/uid", format!("uid-{}", self.uids));
        object.set("/metadata/generation", 1).set("/status/observedGeneration", 1)
    }

    fn object(&mut self, kind: &str, world: &World, now: Timestamp) -> Object {
        let home = self.rng.usize(..2);
        let namespace = NAMESPACES[home];
        let identity = IDENTITIES[if self.chance(10) { 1 - home } else { home }];
        let vpc = objects::vpc(&format!("{namespace}/main"), identity);
        let node = self.rng.usize(..NODES.len());
        match kind {
            "VPC" if self.chance(10) => vpc.set("/status/vpc", ""),
            "VPC" => vpc,
            "VPCAttachment" => self.attachment(&vpc),
            "ServiceEndpoint" => self.endpoint(namespace),
            "ServiceRoutePolicy" => self.policy(world.version_of(&vpc).unwrap_or(&vpc), now),
            "BGPRouter" => self.router(node),
            "BGPVRFInstance" => objects::vrf(&vpc, NODES[node])
                .set("/spec/vrfID", self.pick(&[1, 1, 2, 4095, 4095, 4096])),
            _ => self.report(world, now),
        }
    }

    fn attachment(&mut self, vpc: &Object) -> Object {
        let (name, node) =
            (self.name("w", 5), self.pick(&["node-a", "node-a", "node-b", "node-c"]));
        let mut attachment = objects::attachment(&name, vpc, node)
            .set("/metadata/labels", json!({}))
            .set("/status/hostInterface", self.pick(&INTERFACES))
            .with_addresses(self.pick(&[&["fd00::2/64"][..], &["10.0.0.2/24", "fd00::3/64"], &[]]));
        for (key, value, odds) in [
            ("dns", "private", 2),
            ("role", "resolver", 3),
            ("tier", "a", 3),
            ("tier", "b", 4),
            ("noise", "x", 2),
        ] {
            if self.chance(odds) {
                attachment = attachment.label(key, value);
            }
        }
        match self.rng.u8(..16) {
            0 | 1 => attachment.not_ready(),
            2 => attachment.set("/spec/vpc/name", "other"),
            _ => attachment,
        }
    }

    fn endpoint(&mut self, namespace: &str) -> Object {
        let address = self.pick(&[
            "[fd70::1]:53",
            "[fd70::1]:53",
            "[fd70::2]:53",
            "[fd70::3]:53",
            "[fd70::1]:54",
            "10.70.0.1:53",
        ]);
        let mut endpoint = objects::endpoint(
            &format!("{namespace}/{}", self.name("e", 3)),
            address.parse().unwrap(),
        )
        .set("/spec/serviceClass", self.name("class", 2));
        endpoint = match self.rng.u8(..12) {
            0 | 1 => endpoint.naming(&Object::new("", "", &format!("red/{}", self.name("w", 5)))),
            2..5 => endpoint.set("/spec/attachmentSelector", self.selector()),
            _ => endpoint,
        };
        let options = [
            (5, Object::tcp as fn(Object) -> Object),
            (4, Object::node_local),
            (2, |it| it.spread(53)),
            (10, |it| it.set("/spec/region", "east")),
        ];
        options
            .into_iter()
            .fold(endpoint, |it, (odds, option)| if self.chance(odds) { option(it) } else { it })
    }

    fn policy(&mut self, vpc: &Object, now: Timestamp) -> Object {
        let endpoint = Object::new("", "", &format!("{}/{}", vpc.namespace(), self.name("e", 3)));
        let mut policy = objects::policy(&self.name("p", 3), &endpoint);
        if self.chance(2) {
            policy = policy.set("/spec/attachmentSelector", self.selector());
        }
        let frontend: SocketAddr =
            self.pick(&["[fd53::53]:53", "[fd53::54]:53", "[fd70::1]:53"]).parse().unwrap();
        policy = match self.rng.u8(..3) {
            0 => policy,
            1 => policy.pinned(vpc),
            _ => policy.frontend(vpc, frontend),
        };
        match self.rng.u8(..16) {
            0..4 => policy.valid_until(now + self.pick(&[0, 20, 60, 125, 126, 150]).seconds()),
            4 => policy.set("/spec/region", self.pick(&["east", "west", ""])),
            5 => policy.set("/spec/protocolPorts", [json!({"protocol": "udp", "port": 53})]),
            _ => policy,
        }
    }

    pub(super) fn selector(&mut self) -> Value {
        let one = |operator, values: &[&str]| json!({"matchExpressions": [{"key": "tier", "operator": operator, "values": values}]});
        match self.rng.u8(..13) {
            0 | 1 => json!({}),
            2 | 3 => one("In", &["a", "b"]),
            4 | 5 => one("NotIn", &["a"]),
            6 | 7 => one("Exists", &[]),
            8 | 9 => one("DoesNotExist", &[]),
            10 | 11 => json!({"matchLabels": {"tier": "a", "dns": "private"}}),
            _ => one("NotIn", &[]),
        }
    }

    fn router(&mut self, node: usize) -> Object {
        let router = objects::router(NODES[node], node as u16 + self.pick(&[1, 1, 11]));
        match self.rng.u8(..16) {
            0 => router.set("/spec/routerClassName", "edge"),
            1 => router.set("/spec/targetRef/name", self.pick(&NODES)),
            2 => router.set("/spec/srv6Locator", "2001:db8::/64"),
            _ => router,
        }
    }

    fn report(&mut self, world: &World, now: Timestamp) -> Object {
        let unknown = objects::endpoint("red/e0", "[::1]:1".parse().unwrap());
        let spread: Vec<_> = world
            .all("ServiceEndpoint")
            .filter(|it| it["spec"]["distribution"] == "Spread")
            .collect();
        let endpoint = self.rng.choice(spread).unwrap_or(&unknown);
        let node = self.pick(&NODES);
        let stranger = objects::attachment("stranger", &objects::vpc("red/main", "1"), node);
        let producers =
            world.all("VPCAttachment").filter(|it| it["status"]["node"] == node).take(15);
        let states: Vec<_> = producers
            .chain([&stranger])
            .map(|it| (it, self.pick(&["Healthy", "Unhealthy", "Unhealthy", "Unknown"])))
            .collect();
        let renewed = now - self.pick(&[0, 0, 30, 59, 60]).seconds();
        let report = objects::report(&self.name("r", 3), endpoint, &states, renewed);
        if self.chance(8) { report.without("/spec/producers/0/renewTime") } else { report }
    }

    pub(super) fn name(&mut self, prefix: &str, count: u8) -> String {
        format!("{prefix}{}", self.rng.u8(..count))
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    /// True once in so many times.
    pub fn chance(&mut self, odds: u8) -> bool {
        self.rng.u8(..odds) == 0
    }
}
