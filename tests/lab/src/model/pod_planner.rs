//! The rules of ClusterServiceRoutes, written down as directly as they can be.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::Planner;
use super::planner::{is_deleting, list, matches, text, time};
use crate::objects::Object;

/// What one pod gets when it dials one address, protocol and port.
#[derive(Debug, PartialEq)]
pub struct Access {
    /// Each as `ADDRESS PORT NODE`.
    pub takers: BTreeSet<String>,
    /// Those that may keep their flows.
    pub keepers: BTreeSet<String>,
    pub valid_until: Value,
    pub affinity_seconds: Option<u64>,
}

/// One route's bid for one protocol and port, or with `null` for the whole address.
struct Bid<'a> {
    route: &'a Object,
    dials: Value,
    /// The Service's port that it leads to.
    port: Option<&'a Value>,
}

impl<'a> Planner<'a> {
    pub fn pods_on(self, node: &str) -> impl Iterator<Item = &'a Object> {
        let runs = |pod: &Object| {
            pod["spec"]["hostNetwork"] != true && pod["status"]["phase"] == "Running"
        };
        let placed = self.world.all("Pod").filter(move |pod| pod["spec"]["nodeName"] == node);
        placed.filter(move |pod| runs(pod) && !list(&pod["status"]["podIPs"]).is_empty())
    }

    pub fn service_routes(self) -> impl Iterator<Item = &'a Object> {
        self.world.all("ClusterServiceRoute").filter(|route| !is_deleting(route))
    }

    pub fn routes_selecting(self, pod: &Object) -> Vec<&'a Object> {
        let Some(namespace) = self.world.get("Namespace", "", pod.namespace()) else {
            return Vec::new();
        };
        let selects = |route: &&Object| {
            let from = &route["spec"]["from"];
            matches(&from["namespaceSelector"], namespace) && matches(&from["podSelector"], pod)
        };
        self.service_routes().filter(selects).collect()
    }

    /// The namespace and the name.
    pub fn service_name(self, route: &Object, pod: &Object) -> [String; 2] {
        let service = &route["spec"]["to"]["service"];
        [service["namespace"].as_str().unwrap_or(pod.namespace()), text(&service["name"])]
            .map(String::from)
    }

    pub fn has_expired(self, route: &Object) -> bool {
        time(&route["spec"]["validUntil"]).is_some_and(|end| end <= self.now)
    }

    pub fn route_reason(self, route: &Object) -> &'static str {
        let to = &route["spec"]["to"]["service"];
        match self.world.get("Service", text(&to["namespace"]), text(&to["name"])) {
            _ if self.has_expired(route) => "Expired",
            _ if to["sameNamespace"] == true => "Accepted",
            None => "ServiceNotFound",
            Some(service) if self.is_unusable(service) => "UnusableService",
            Some(service) if bids(route, Some(service)).iter().any(|bid| bid.port.is_none()) => {
                "PortNotFound"
            }
            Some(_) => "Accepted",
        }
    }

    /// The addresses at which the pod's packets must never reach the node's routing table.
    pub fn guarded(self, pod: &Object) -> BTreeSet<&'a str> {
        let has_family = |address: &&str| {
            list(&pod["status"]["podIPs"])
                .iter()
                .any(|it| text(&it["ip"]).contains(':') == address.contains(':'))
        };
        let routes = self.routes_selecting(pod).into_iter();
        routes
            .flat_map(|route| list(&route["spec"]["addresses"]))
            .map(text)
            .filter(has_family)
            .collect()
    }

    /// By `[address, protocol, port]`.
    pub fn access(self, pod: &Object) -> BTreeMap<String, Access> {
        let mut all = BTreeMap::new();
        for address in self.guarded(pod) {
            let mut routes = self.routes_selecting(pod);
            routes.retain(|route| {
                !self.has_expired(route)
                    && list(&route["spec"]["addresses"]).contains(&address.into())
            });
            let service = |route| {
                let [namespace, name] = self.service_name(route, pod);
                self.world.get("Service", &namespace, &name)
            };
            let offers: Vec<Bid<'_>> =
                routes.iter().flat_map(|route| bids(route, service(route))).collect();
            for dials in offers.iter().map(|bid| &bid.dials).filter(|it| !it.is_null()) {
                let priority = |bid: &Bid<'_>| bid.route["spec"]["priority"].as_i64().unwrap_or(0);
                let best = offers
                    .iter()
                    .filter(|bid| bid.dials == *dials || bid.dials.is_null())
                    .map(priority)
                    .max();
                let winners: Vec<_> = offers
                    .iter()
                    .filter(|bid| bid.dials == *dials && Some(priority(bid)) == best)
                    .collect();
                let destination = |bid: &Bid<'a>| {
                    (self.service_name(bid.route, pod), bid.port, locality(bid.route))
                };
                let Some(&first) = winners.first() else { continue };
                let Some(port) = first
                    .port
                    .filter(|_| winners.iter().all(|it| destination(it) == destination(first)))
                else {
                    continue;
                };
                let ends = winners.iter().map(|bid| &bid.route["spec"]["validUntil"]);
                let valid_until = ends
                    .max_by_key(|end| time(end).unwrap_or(jiff::Timestamp::MAX))
                    .unwrap()
                    .clone();
                let (takers, keepers) = self.backends(first.route, pod, address, port);
                let key = json!([address, text(&dials[0]).to_lowercase(), dials[1]]);
                let spec = &service(first.route).unwrap()["spec"];
                let timeout = spec["sessionAffinityConfig"]["clientIP"]["timeoutSeconds"].as_u64();
                let affinity_seconds =
                    (spec["sessionAffinity"] == "ClientIP").then(|| timeout.unwrap_or(10_800));
                all.insert(
                    key.to_string(),
                    Access { takers, keepers, valid_until, affinity_seconds },
                );
            }
        }
        all
    }

    /// Where other nodes may open flows to this one's pods, each as a namespace and `[uid, address, protocol, port]`.
    pub fn entrances(self, node: &str) -> BTreeSet<(&'a str, String)> {
        let mut all = BTreeSet::new();
        for (route, service) in self
            .service_routes()
            .flat_map(|route| self.world.all("Service").map(move |service| (route, service)))
        {
            let (to, namespace) = (
                &route["spec"]["to"]["service"],
                self.world.get("Namespace", "", service.namespace()),
            );
            let is_named = to["name"] == service.name()
                && match to["namespace"].as_str() {
                    Some(named) => named == service.namespace(),
                    None => namespace.is_some_and(|namespace| {
                        matches(&route["spec"]["from"]["namespaceSelector"], namespace)
                    }),
                };
            if !is_named || self.has_expired(route) || stays_home(route, service) {
                continue;
            }
            for port in bids(route, Some(service)).iter().filter_map(|bid| bid.port) {
                let offers = list(&route["spec"]["addresses"])
                    .iter()
                    .flat_map(|address| self.offers(service, port, text(address)));
                for (entry, target) in offers.filter(|(entry, _)| {
                    entry["nodeName"] == node && self.is_usable(service, entry)
                }) {
                    let entrance = json!([
                        entry["targetRef"]["uid"],
                        entry["addresses"][0],
                        text(&port["protocol"]).to_lowercase(),
                        target
                    ]);
                    all.insert((service.namespace(), entrance.to_string()));
                }
            }
        }
        all
    }

    fn slices_of(self, service: &'a Object) -> impl Iterator<Item = &'a Object> {
        self.world.all("EndpointSlice").filter(|slice| {
            slice.namespace() == service.namespace()
                && slice["metadata"]["labels"]["kubernetes.io/service-name"] == service.name()
        })
    }

    fn is_usable(self, service: &Object, entry: &Value) -> bool {
        let node = self.world.get("Node", "", text(&entry["nodeName"]));
        entry["targetRef"]["namespace"] == service.namespace()
            && node.is_none_or(|node| {
                node["status"]["addresses"][0]["address"] != entry["addresses"][0]
            })
    }

    fn is_unusable(self, service: &'a Object) -> bool {
        let entries: Vec<_> =
            self.slices_of(service).flat_map(|slice| list(&slice["endpoints"])).collect();
        service["spec"]["type"] == "ExternalName"
            || !entries.is_empty() && !entries.iter().any(|entry| self.is_usable(service, entry))
    }

    /// The entries that offer this port in the address's family, each with its number for it.
    fn offers(
        self,
        service: &'a Object,
        port: &Value,
        address: &str,
    ) -> Vec<(&'a Value, &'a Value)> {
        let mut offers = Vec::new();
        for slice in self.slices_of(service).filter(|_| service["spec"]["type"] != "ExternalName") {
            let is_it = |target: &&Value| {
                target["name"] == port["name"] && target["protocol"] == port["protocol"]
            };
            let Some(target) = list(&slice["ports"]).iter().find(is_it) else { continue };
            offers.extend(list(&slice["endpoints"]).iter().map(|entry| (entry, &target["port"])));
        }
        offers.retain(|(entry, _)| {
            text(&entry["addresses"][0]).contains(':') == address.contains(':')
        });
        offers
    }

    fn backends(
        self,
        route: &Object,
        pod: &Object,
        address: &str,
        port: &Value,
    ) -> (BTreeSet<String>, BTreeSet<String>) {
        let [namespace, name] = self.service_name(route, pod);
        let (service, home) =
            (self.world.get("Service", &namespace, &name).unwrap(), &pod["spec"]["nodeName"]);
        let stays_home = stays_home(route, service);
        let offers = self.offers(service, port, address);

        let zone = self.world.get("Node", "", text(home)).map_or(&Value::Null, |node| {
            &node["metadata"]["labels"]["topology.kubernetes.io/zone"]
        });
        let is_for = |entry: &Value, (kind, name): (&str, &Value)| {
            list(&entry["hints"][kind]).iter().any(|hint| hint["name"] == *name)
        };
        let ready = || {
            offers.iter().map(|offer| offer.0).filter(|entry| {
                entry["conditions"]["ready"] == true && entry["targetRef"]["namespace"] == namespace
            })
        };
        let audience = [("forNodes", home), ("forZones", zone)].into_iter().find(|&audience| {
            !stays_home
                && ready().all(|entry| entry["hints"][audience.0].is_array())
                && ready().any(|entry| is_for(entry, audience))
        });

        // Each pod's best entry: how good it is, and how it is written.
        let mut entries: BTreeMap<&str, (u8, bool, String)> = BTreeMap::new();
        for &(entry, target) in &offers {
            let (is_remote, conditions) = (*home != entry["nodeName"], &entry["conditions"]);
            if !self.is_usable(service, entry) || is_remote && stays_home {
                continue;
            }
            let prefers_home = locality(route) == "PreferSameNode";
            let is_unhinted = audience.is_some_and(|audience| !is_for(entry, audience));
            let farther = u8::from(is_remote && prefers_home);
            let merit = match (conditions["ready"] == true, conditions["serving"] == true) {
                (true, _) if is_unhinted && (is_remote || !prefers_home) => 5,
                (true, _) => farther,
                (_, true) if audience.is_some() => 10,
                (_, true) => 10 + farther,
                _ => u8::MAX,
            };
            let written =
                format!("{} {target} {}", text(&entry["addresses"][0]), text(&entry["nodeName"]));
            let new = (merit, conditions["serving"] != true, written);
            let held = entries.entry(text(&entry["targetRef"]["uid"])).or_insert(new.clone());
            *held = new.min(held.clone());
        }
        let best = entries.values().map(|entry| entry.0).min().filter(|&merit| merit < u8::MAX);
        let takers = entries
            .values()
            .filter(|entry| Some(entry.0) == best)
            .map(|entry| entry.2.clone())
            .collect();
        (takers, entries.into_values().map(|entry| entry.2).collect())
    }
}

fn locality(route: &Object) -> &str {
    route["spec"]["to"]["locality"].as_str().unwrap_or("PreferSameNode")
}

fn stays_home(route: &Object, service: &Object) -> bool {
    locality(route) == "SameNode" || service["spec"]["internalTrafficPolicy"] == "Local"
}

fn bids<'a>(route: &'a Object, service: Option<&'a Object>) -> Vec<Bid<'a>> {
    let offered = service.map_or(&[][..], |it| list(&it["spec"]["ports"]));
    let bid =
        |rule: &Value, port| Bid { route, dials: json!([rule["protocol"], rule["port"]]), port };
    let find = |rule: &Value| {
        let wanted = rule.get("servicePort").unwrap_or(&rule["port"]);
        offered.iter().find(|it| {
            it["protocol"] == rule["protocol"] && [&it["name"], &it["port"]].contains(&wanted)
        })
    };
    match list(&route["spec"]["ports"]) {
        [] if offered.is_empty() => vec![Bid { route, dials: Value::Null, port: None }],
        [] => offered.iter().map(|port| bid(port, Some(port))).collect(),
        rules => rules.iter().map(|rule| bid(rule, find(rule))).collect(),
    }
}
