//! Random changes to a cluster of pods, so small that they keep colliding.

use jiff::{Timestamp, ToSpan};
use serde_json::json;

use super::{Change, Generator, NODES, World};
use crate::objects::Object;
use crate::{builtin, pods};

const POD_KINDS: [&str; 6] =
    ["Namespace", "Node", "Service", "EndpointSlice", "Pod", "ClusterServiceRoute"];
const ZONES: [&str; 2] = ["east", "west"];
const NAMESPACES: [&str; 2] = ["teal", "plum"];

impl Generator {
    pub fn populate_pods(&mut self, now: Timestamp) -> World {
        let mut world = World::default();
        for kind in POD_KINDS.repeat(6) {
            let object = self.pod_object(kind, now);
            world.apply(&Change::Put(self.with_new_uid(object)));
        }
        world
    }

    pub fn change_pods(&mut self, world: &World, now: Timestamp) -> Change {
        let kind = self.pick(&POD_KINDS);
        let new = self.pod_object(kind, now);
        let Some(old) = world.version_of(&new).cloned() else {
            return Change::Put(self.with_new_uid(new));
        };
        let generation = old["metadata"]["generation"].as_i64().unwrap_or(1)
            + i64::from(new["spec"] != old["spec"]);
        Change::Put(match self.rng.u8(..10) {
            0 => return Change::Delete(old),
            1 => self.with_new_uid(old),
            2 => old.set("/metadata/annotations/touched", self.rng.u32(..).to_string()),
            _ => new.set("/metadata/uid", old.uid()).set("/metadata/generation", generation),
        })
    }

    fn pod_object(&mut self, kind: &str, now: Timestamp) -> Object {
        let (namespace, node) = (self.pick(&NAMESPACES), self.rng.usize(..NODES.len()));
        let service = pods::service(&format!("{namespace}/{}", self.name("s", 2)));
        match kind {
            "Namespace" => self.labelled(Object::new("v1", "Namespace", namespace)),
            "Node" => builtin::node(
                NODES[node],
                &format!("10.251.{}.{node}", self.rng.u8(..2)),
                "192.0.2.1",
            )
            .label("topology.kubernetes.io/zone", self.pick(&ZONES)),
            "Service" if self.chance(4) => {
                service.clone().set("/spec/ports", [&service["spec"]["ports"][self.rng.usize(..2)]])
            }
            "Service" => match self.rng.u8(..8) {
                0 => service.set("/spec/internalTrafficPolicy", "Local"),
                1 => service.set("/spec/sessionAffinity", "ClientIP"),
                2 => service.set("/spec/type", "ExternalName"),
                _ => service,
            },
            "EndpointSlice" => self.slice(&service),
            "Pod" => self.pod(namespace),
            _ => self.service_route(&service, now),
        }
    }

    fn labelled(&mut self, object: Object) -> Object {
        let labels = [("tier", "a"), ("tier", "b"), ("dns", "private")];
        labels
            .into_iter()
            .fold(object, |it, (key, value)| if self.chance(2) { it.label(key, value) } else { it })
    }

    fn pod(&mut self, namespace: &str) -> Object {
        let addresses = self.pick(&[
            &["10.9.0.2", "fd09::2"][..],
            &["10.9.0.2", "fd09::2"],
            &["10.9.0.3"],
            &[],
        ]);
        let pod = builtin::pod(&format!("{namespace}/{}", self.name("p", 3)), addresses);
        let pod =
            self.labelled(pod.set("/spec/containers", [json!({"name": "web", "image": "web"})]));
        match self.rng.u8(..12) {
            0 => pod.set("/spec/hostNetwork", true),
            1 => pod.set("/status/phase", "Succeeded"),
            2 => pod.set("/spec/nodeName", NODES[1]),
            _ => pod,
        }
    }

    fn slice(&mut self, service: &Object) -> Object {
        let backend = |number: usize| {
            let node = number % NODES.len();
            // The last is on the host's network, while its node has that address.
            let address =
                if number == 4 { format!("10.251.0.{node}") } else { format!("10.8.0.{number}") };
            let namespace = if number == 5 { "other" } else { service.namespace() };
            builtin::pod(
                &format!("{namespace}/b{number}"),
                &[&address, &format!("fd08::{}", number + 1)],
            )
            .set("/spec/nodeName", NODES[node])
        };
        let backends: Vec<_> = (0..6).filter(|_| self.rng.bool()).map(backend).collect();
        let entries: Vec<_> = backends
            .iter()
            .map(|it| (it, self.pick(&["ready", "ready", "terminating", "unready"])))
            .collect();
        // A slice's name is shared between Services, so that it can move from one to another.
        let family = self.rng.usize(..2);
        let name = format!("{}-{family}", self.name("slice", 2));
        let mut slice = pods::slices(service, &entries)[family].clone().set("/metadata/name", name);
        for (kind, names) in [("forZones", &ZONES[..]), ("forNodes", &NODES[..])] {
            for place in 0..if self.rng.bool() { entries.len() } else { 0 } {
                slice = slice.set(
                    &format!("/endpoints/{place}/hints/{kind}"),
                    json!([{"name": self.pick(names)}]),
                );
            }
        }
        slice
    }

    fn service_route(&mut self, service: &Object, now: Timestamp) -> Object {
        let to = if self.chance(3) { format!("*/{}", service.name()) } else { service.key() };
        let mut route = pods::route(&self.name("r", 3), &to);
        let ports = [
            json!([{"protocol": "UDP", "port": 53}]),
            json!([{"protocol": "TCP", "port": 53, "servicePort": "tcp"}, {"protocol": "UDP", "port": 54, "servicePort": 53}]),
            json!([{"protocol": "UDP", "port": 53, "servicePort": "none"}]),
        ];
        let options = [
            ("/spec/from/namespaceSelector", self.valid_selector()),
            ("/spec/from/podSelector", self.valid_selector()),
            ("/spec/addresses", json!([self.pick(&["198.18.0.53", "198.18.0.54"])])),
            ("/spec/ports", ports[self.rng.usize(..3)].clone()),
            ("/spec/to/locality", self.pick(&["SameNode", "Any"]).into()),
            ("/spec/priority", self.pick(&[-1, 1, 2]).into()),
            ("/spec/validUntil", (now + self.pick(&[0, 20, 60, 400]).seconds()).to_string().into()),
        ];
        for (field, value) in options {
            route = if self.chance(3) { route.set(field, value) } else { route };
        }
        route
    }

    fn valid_selector(&mut self) -> serde_json::Value {
        std::iter::repeat_with(|| self.selector()).find(super::planner::is_valid).unwrap()
    }
}
