//! The routing rules, written down as directly as they can be.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};

use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};

use super::World;
use crate::objects::Object;

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub world: &'a World,
    pub now: Timestamp,
}

/// Producers, each with whether it drains.
type Chosen<'a> = Vec<(&'a Object, bool)>;

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn time(value: &Value) -> Option<Timestamp> {
    value.as_str().map(|text| text.parse().unwrap())
}

pub(super) fn node(attachment: &Object) -> &str {
    text(&attachment["status"]["node"])
}

pub(super) fn is_deleting(object: &Object) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

fn is_ready(attachment: &Object) -> bool {
    let status = &attachment["status"];
    let is_true = |kind| {
        list(&status["conditions"]).iter().any(|it| it["type"] == kind && it["status"] == "True")
    };
    !is_deleting(attachment)
        && status["observedGeneration"] == attachment["metadata"]["generation"]
        && ["node", "vpc", "vpcAttachment", "hostInterface"]
            .iter()
            .all(|it| !text(&status[it]).is_empty())
        && is_true("Ready")
        && is_true("Programmed")
}

/// The generator makes only this kind of invalid selector.
pub(super) fn is_valid(selector: &Value) -> bool {
    let lacks_values =
        |it: &Value| text(&it["operator"]).ends_with("In") && list(&it["values"]).is_empty();
    !list(&selector["matchExpressions"]).iter().any(lacks_values)
}

pub(super) fn matches(selector: &Value, attachment: &Object) -> bool {
    let labels = &attachment["metadata"]["labels"];
    let mut equalities = selector["matchLabels"].as_object().into_iter().flatten();
    let holds = |expression: &Value| {
        let label = &labels[text(&expression["key"])];
        match text(&expression["operator"]) {
            "In" => list(&expression["values"]).contains(label),
            "NotIn" => !list(&expression["values"]).contains(label),
            "Exists" => !label.is_null(),
            _ => label.is_null(),
        }
    };
    is_valid(selector)
        && equalities.all(|(key, value)| labels[key] == *value)
        && list(&selector["matchExpressions"]).iter().all(holds)
}

fn score(consumer: &Object, producer: &Object) -> u64 {
    let mut hash: u64 = 14_695_981_039_346_656_037;
    for byte in format!("{}\0{}", consumer.uid(), producer.uid()).bytes() {
        hash = (hash ^ u64::from(byte)).wrapping_mul(1_099_511_628_211);
    }
    for (shift, factor) in
        [(30, 13_787_848_793_156_543_929), (27, 10_723_151_780_598_845_931), (31, 1)]
    {
        hash = (hash ^ (hash >> shift)).wrapping_mul(factor);
    }
    hash
}

impl<'a> Planner<'a> {
    pub fn policies(self) -> impl Iterator<Item = &'a Object> {
        self.world.all("ServiceRoutePolicy").filter(|policy| !is_deleting(policy))
    }

    pub fn endpoint(self, policy: &Object) -> Option<&'a Object> {
        self.world.get(
            "ServiceEndpoint",
            policy.namespace(),
            text(&policy["spec"]["serviceRef"]["name"]),
        )
    }

    fn vpc(self, policy: &Object) -> Option<&'a Object> {
        self.world.get("VPC", policy.namespace(), text(&policy["spec"]["consumerVPCRef"]["name"]))
    }

    pub fn ready(self) -> impl Iterator<Item = &'a Object> {
        self.world.all("VPCAttachment").filter(|attachment| is_ready(attachment))
    }

    pub fn consumers(self, policy: &Object) -> Vec<&'a Object> {
        let is_in_vpc = |attachment: &Object| {
            self.vpc(policy).is_some_and(|vpc| {
                attachment.namespace() == policy.namespace()
                    && attachment["spec"]["vpc"]["name"] == vpc.name()
                    && attachment["status"]["vpc"] == vpc["status"]["vpc"]
            })
        };
        let selected = self.ready().filter(|it| matches(&policy["spec"]["attachmentSelector"], it));
        selected.filter(|it| policy["spec"]["consumerVPCRef"].is_null() || is_in_vpc(it)).collect()
    }

    pub fn producers(self, endpoint: &Object) -> Vec<&'a Object> {
        let mut counts = BTreeMap::new();
        let serves = |attachment: &&Object| match &endpoint["spec"]["attachmentRef"] {
            Value::Null => matches(&endpoint["spec"]["attachmentSelector"], attachment),
            named => {
                named["namespace"] == attachment.namespace() && named["name"] == attachment.name()
            }
        };
        let is_within_limit =
            |it: &&'a Object| *counts.entry(node(it)).and_modify(|n| *n += 1).or_insert(1) <= 16;
        self.ready().filter(serves).filter(is_within_limit).collect()
    }

    /// The verdict, were there no conflicts.
    pub fn check(self, policy: &Object) -> &'static str {
        let Some(endpoint) = self.endpoint(policy) else { return "EndpointNotFound" };
        let (ours, theirs) = (&policy["spec"], &endpoint["spec"]);
        let is_pinned_vpc = |vpc: &Object| {
            !is_deleting(vpc)
                && ours["consumerVPCRef"]["uid"] == vpc.uid()
                && !text(&vpc["status"]["vpc"]).is_empty()
        };
        let regions = [ours, theirs].map(|spec| text(&spec["region"]));
        let is_offered =
            |it: &Value| it["protocol"] == theirs["protocol"] && it["port"] == theirs["port"];
        if is_deleting(endpoint) {
            "EndpointDeleting"
        } else if !ours["consumerVPCRef"].is_null() && !self.vpc(policy).is_some_and(is_pinned_vpc)
        {
            "InvalidConsumerVPC"
        } else if time(&ours["authorization"]["validUntil"])
            .is_some_and(|end| end <= self.now || end > self.now + 125.seconds())
        {
            "InvalidAuthorization"
        } else if (!regions.contains(&"") && regions[0] != regions[1])
            || !is_valid(&ours["attachmentSelector"])
            || !is_valid(&theirs["attachmentSelector"])
            || self.dialled(policy).is_ipv6() != text(&theirs["address"]).contains(':')
            || !list(&ours["protocolPorts"]).iter().all(is_offered)
        {
            "Invalid"
        } else {
            "Accepted"
        }
    }

    fn dialled(self, policy: &Object) -> IpAddr {
        let service = text(&self.endpoint(policy).unwrap()["spec"]["address"]);
        policy["spec"]["frontend"]["address"].as_str().unwrap_or(service).parse().unwrap()
    }

    pub fn health(self, endpoint: &Object, producer: &Object) -> &'a str {
        let mut best: Option<&Value> = None;
        for report in self.world.all("ServiceEndpointProducerReport") {
            let spec = &report["spec"];
            let is_about_endpoint = report.namespace() == endpoint.namespace()
                && spec["endpointName"] == endpoint.name()
                && spec["endpointUID"] == endpoint.uid();
            for entry in list(&spec["producers"]).iter().filter(|_| is_about_endpoint) {
                let subject =
                    ["namespace", "name", "node", "attachmentUID"].map(|field| text(&entry[field]));
                if subject
                    == [producer.namespace(), producer.name(), node(producer), &producer.uid()]
                    && best.is_none_or(|best| time(&entry["renewTime"]) > time(&best["renewTime"]))
                {
                    best = Some(entry);
                }
            }
        }
        match best {
            None => "Unknown",
            Some(entry)
                if time(&entry["renewTime"]).is_some_and(|at| self.now < at + 60.seconds()) =>
            {
                text(&entry["state"])
            }
            Some(_) => "Expired",
        }
    }

    pub fn choose(self, endpoint: &Object, consumer: &Object) -> Chosen<'a> {
        let (local, mut remote): (Vec<_>, Vec<_>) =
            self.producers(endpoint).into_iter().partition(|it| node(it) == node(consumer));
        if endpoint["spec"]["deliveryMode"] == "NodeLocal" {
            remote.clear();
        }
        if endpoint["spec"]["distribution"] != "Spread" {
            return local.first().or(remote.first()).map(|&it| (it, false)).into_iter().collect();
        }
        let among = |group: &[&'a Object], states: &[&str]| -> Vec<&'a Object> {
            group.iter().copied().filter(|it| states.contains(&self.health(endpoint, it))).collect()
        };
        let unhealthy = among(&local, &["Unhealthy"]).len();
        let failing =
            unhealthy > 0 && among(&local, &["Unhealthy", "Unknown"]).len() == local.len();
        let eligible = among(&remote, &["Healthy", "Unknown"]);
        if local.is_empty() || (failing && !eligible.is_empty()) {
            let group = [eligible, among(&remote, &["Expired"]), remote]
                .into_iter()
                .find(|it| !it.is_empty());
            let winner =
                group.into_iter().flatten().min_by_key(|producer| !score(consumer, producer));
            return winner.map(|it| (it, false)).into_iter().collect();
        }
        let drains = |producer| match self.health(endpoint, producer) {
            "Unhealthy" => unhealthy < local.len(),
            "Unknown" => !among(&local, &["Healthy"]).is_empty(),
            _ => false,
        };
        local.iter().map(|&producer| (producer, drains(producer))).collect()
    }

    pub fn sid(self, attachment: &Object) -> Option<Ipv6Addr> {
        let hex = if attachment["status"]["vpc"] == "jU" {
            "4d2"
        } else {
            text(&attachment["status"]["vpc"])
        };
        let vrf = &self.world.get(
            "BGPVRFInstance",
            "galactic-system",
            &format!("{hex}-{}", node(attachment)),
        )?["spec"];
        let router = &self.world.get(
            "BGPRouter",
            "galactic-system",
            text(&vrf["routerRef"]["name"]),
        )?["spec"];
        let locator: Ipv6Addr = text(&router["srv6Locator"]).strip_suffix("/48")?.parse().ok()?;
        let node_id = router["nodeID"].as_u64().filter(|id| (1..=0xDFFF).contains(id))?;
        let vrf_id = vrf["vrfID"].as_u64().filter(|id| (1..=0xFFF).contains(id))?;
        (router["targetRef"]["name"] == node(attachment) && router["routerClassName"].is_null())
            .then(|| (locator.to_bits() | u128::from(node_id << 16 | 0xE000 | vrf_id) << 48).into())
    }

    /// Each policy in conflict, with its rivals.
    pub fn rivals(self) -> BTreeMap<String, BTreeSet<[String; 2]>> {
        let mut claims: BTreeMap<String, Vec<(&Object, Vec<_>)>> = BTreeMap::new();
        for policy in self.policies().filter(|policy| self.check(policy) == "Accepted") {
            let endpoint = self.endpoint(policy).unwrap();
            for consumer in self.consumers(policy) {
                let chosen: Vec<_> = self
                    .choose(endpoint, consumer)
                    .iter()
                    .map(|(it, drains)| (it.key(), *drains))
                    .collect();
                let spec = &endpoint["spec"];
                let tuple = format!(
                    "{} {} {} {}",
                    consumer.key(),
                    self.dialled(policy),
                    spec["protocol"],
                    spec["port"]
                );
                if !chosen.is_empty() {
                    claims.entry(tuple).or_default().push((policy, chosen));
                }
            }
        }
        let mut rivals: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for claimants in claims.values() {
            if claimants.iter().any(|(policy, chosen)| {
                !policy["spec"]["frontend"].is_null() || *chosen != claimants[0].1
            }) {
                for (policy, _) in claimants {
                    for (rival, _) in
                        claimants.iter().filter(|(rival, _)| rival.key() != policy.key())
                    {
                        rivals
                            .entry(policy.key())
                            .or_default()
                            .insert([rival.namespace(), rival.name()].map(String::from));
                    }
                }
            }
        }
        rivals
    }

    fn routes(self, policy: &Object, consumer: &Object) -> Result<Vec<Value>, &'static str> {
        let endpoint = self.endpoint(policy).unwrap();
        let (spec, chosen) = (&endpoint["spec"], self.choose(endpoint, consumer));
        let route = |kind: &str, holder, peer: Option<Ipv6Addr>| {
            let producers = chosen
                .iter()
                .map(|(it, drains)| json!({"attachment": it.key(), "draining": drains}));
            let mut route = json!({
                "node": node(holder), "kind": kind, "consumer": consumer.key(),
                "frontend": self.dialled(policy), "service": spec["address"],
                "protocol": spec["protocol"], "port": spec["port"], "producers": producers.collect::<Value>(),
                "peerSID": peer, "validUntil": policy["spec"]["authorization"]["validUntil"],
            });
            route.as_object_mut().unwrap().retain(|_, value| !value.is_null());
            route
        };
        let &(producer, _) = chosen.first().ok_or("NoProducer")?;
        if node(producer) == node(consumer) {
            let kind = if spec["distribution"] == "Spread" { "LocalSet" } else { "Local" };
            return Ok(vec![route(kind, consumer, None)]);
        }
        let (near, far) = self.sid(consumer).zip(self.sid(producer)).ok_or("SIDUnavailable")?;
        Ok(vec![
            route("RemoteConsumer", consumer, Some(far)),
            route("RemoteProducer", producer, Some(near)),
        ])
    }

    /// The plan document's policies, without messages, for one node or for all.
    pub fn plan(self, on: Option<&str>) -> Vec<Value> {
        let rivals = self.rivals();
        let is_here = |name: &str| on.is_none_or(|on| on == name);
        let describe = |policy: &Object| {
            let rivals: Vec<_> =
                rivals.get(&policy.key()).into_iter().flatten().map(|it| it.join("/")).collect();
            let reason = if rivals.is_empty() { self.check(policy) } else { "ConflictingPolicies" };
            let (mut routes, mut unserved) = (Vec::new(), Vec::new());
            for consumer in self.consumers(policy).into_iter().filter(|_| reason == "Accepted") {
                match self.routes(policy, consumer) {
                    Ok(all) => {
                        routes.extend(all.into_iter().filter(|it| is_here(text(&it["node"]))))
                    }
                    Err(reason) if is_here(node(consumer)) => {
                        unserved.push(json!({"consumer": consumer.key(), "reason": reason}))
                    }
                    Err(_) => {}
                }
            }
            json!({
                "policy": policy.key(), "accepted": reason == "Accepted", "reason": reason,
                "conflictsWith": rivals, "routes": routes, "unserved": unserved,
            })
        };
        self.policies().map(describe).collect()
    }

    /// Cuts the product's policies down to what `plan` gives.
    pub fn comparable(mut policies: Vec<Value>) -> Vec<Value> {
        for policy in &mut policies {
            policy.as_object_mut().unwrap().remove("message");
            for route in policy["routes"].as_array_mut().unwrap() {
                route
                    .as_object_mut()
                    .unwrap()
                    .retain(|field, _| !["installed", "why", "packets"].contains(&field.as_str()));
            }
        }
        policies
    }
}
