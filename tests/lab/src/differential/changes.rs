//! What the comparison changes: every field of a Service or a slice that kube-proxy reads for a ClusterIP.

use fastrand::Rng;
use serde_json::{Value, json};

use super::cluster::{Cluster, TARGETS, ZONE};
use super::sockets::Backend;
use crate::objects::Object;
use crate::pods::slices;

const KINDS: usize = 14;

impl Cluster<'_> {
    /// Returns what it did. The first steps take each kind of change in turn.
    pub fn change(&mut self, step: usize, rng: &mut Rng) -> String {
        let kind = if step < KINDS { step } else { rng.usize(..KINDS + 4) };
        let (place, api) = (rng.usize(..self.backends.len()), &self.lab.api);
        let (pod, is_on) = (self.backends[place].pod.object().clone(), step < KINDS || rng.bool());
        let spec = &self.service["spec"];
        let toggled = |field: &str, on: Value, off: Value| {
            (format!("/spec/{field}"), if spec[field] == on { off } else { on })
        };
        let ports = |field: &str, values: [Value; 2]| {
            let mut ports = spec["ports"].clone();
            values.into_iter().enumerate().for_each(|(place, value)| ports[place][field] = value);
            ("/spec/ports".to_owned(), ports)
        };
        let (field, value) = match kind {
            0 => {
                let (name, number) = TARGETS[rng.usize(..2)];
                let named = ["udp", "tcp"].map(|protocol| json!(format!("{name}-{protocol}")));
                ports("targetPort", if rng.bool() { named } else { [json!(number), json!(number)] })
            }
            1 => ports("name", ["udp", "tcp"].map(|name| json!(format!("{name}-{step}")))),
            2 => {
                let mut ports = spec["ports"].as_array().unwrap().clone();
                let extra =
                    json!({"name": "extra", "protocol": "TCP", "port": 9153, "targetPort": 9153});
                if ports.len() == 2 {
                    ports.push(extra)
                } else {
                    ports.truncate(2)
                }
                ("/spec/ports".into(), ports.into())
            }
            3 => {
                let distributions = ["PreferClose", "PreferSameZone", "PreferSameNode"];
                (
                    "/spec/trafficDistribution".into(),
                    json!(rng.choice(distributions).filter(|_| is_on)),
                )
            }
            4 => {
                let (node, zone) = (&self.nodes[rng.usize(..3)].name, rng.choice(["east", "west"]));
                api.patch(
                    &Object::new("v1", "Node", node),
                    "",
                    json!({"metadata": {"labels": {ZONE: zone}}}),
                );
                return format!("{node} is in {zone:?}");
            }
            5 | 14 | 15 => {
                self.backends[place].set_ready(self.lab, !is_on);
                return format!("{} is ready: {}", pod.name(), !is_on);
            }
            6 => {
                api.request("DELETE", &pod.path(), None).unwrap();
                return format!("{} terminates", pod.name());
            }
            7 => toggled("publishNotReadyAddresses", json!(true), json!(false)),
            8 => {
                let app = if is_on { "none" } else { "resolver" };
                api.patch(&pod, "", json!({"metadata": {"labels": {"app": app}}}));
                return format!("{} has app={app}", pod.name());
            }
            9 | 16 | 17 => {
                let new = Backend::start(self.lab, &self.nodes[rng.usize(..3)], "resolver");
                let old = std::mem::replace(&mut self.backends[place], new);
                old.pod.unplug();
                api.delete(&pod);
                return format!("{} gives way to {}", pod.name(), self.backends[place].name());
            }
            10 => toggled("internalTrafficPolicy", json!("Local"), json!("Cluster")),
            11 => toggled("sessionAffinity", json!("ClientIP"), json!("None")),
            12 => {
                let mode = json!({"service.kubernetes.io/topology-mode": if is_on { "Auto" } else { "Disabled" }});
                ("/metadata/annotations".into(), mode)
            }
            _ => {
                let narrowed = json!({"app": "resolver", "parity": "even"});
                toggled("selector", narrowed, json!({"app": "resolver"}))
            }
        };
        self.service = self.service.clone().set(&field, &value);
        self.replace_service();
        format!("{field} is {value}")
    }

    /// Applying would leave what the server has filled in, such as the affinity's timeout.
    fn replace_service(&self) {
        let (api, service) = (&self.lab.api, &self.service);
        api.request("PUT", &service.path(), Some(("application/json", service))).unwrap();
    }

    /// Takes the slices over from the controller, and gives the first backends these conditions.
    pub fn write_conditions(&mut self, conditions: &[Value]) {
        if !self.service["spec"]["selector"].is_null() {
            self.service = self.service.clone().without("/spec/selector");
            self.replace_service();
            self.settle();
            for slice in self.slices() {
                self.lab.api.delete(
                    &Object(slice)
                        .set("/apiVersion", "discovery.k8s.io/v1")
                        .set("/kind", "EndpointSlice"),
                );
            }
        }
        let pods = self.backends[1..]
            .iter()
            .take(conditions.len())
            .map(|backend| (backend.pod.object(), "ready"));
        let [mut slice, _] = slices(&self.service, &pods.collect::<Vec<_>>());
        for (place, conditions) in conditions.iter().enumerate() {
            slice = slice.set(&format!("/endpoints/{place}/conditions"), conditions);
        }
        self.lab.api.apply(&slice);
    }
}

/// One entry has each of the 27 combinations, beside a ready entry and beside a terminating one.
pub fn all_conditions() -> Vec<[Value; 2]> {
    let others =
        [json!({"ready": true}), json!({"ready": false, "serving": true, "terminating": true})];
    let combination = |number: usize| -> Value {
        let fields = ["ready", "serving", "terminating"].into_iter().zip([
            number / 9,
            number / 3 % 3,
            number % 3,
        ]);
        fields.filter(|&(_, digit)| digit < 2).map(|(field, digit)| (field, digit == 0)).collect()
    };
    // Such an order lets an entry take new sockets, and then lose them in each way.
    let order = (0..27).map(|number| number * 10 % 27);
    others
        .iter()
        .flat_map(|other| order.clone().map(|number| [combination(number), other.clone()]))
        .collect()
}
