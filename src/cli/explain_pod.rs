//! `serviceroute explain pod/NAME`

use std::net::IpAddr;

use anyhow::Context;
use itertools::Itertools;
use jiff::Timestamp;

use super::Exit;
use super::output::{BAD, DOUBTFUL, GOOD, HEADING, PLAIN, Table, cut_short, print_tables, spread};
use crate::model::{Key, Protocol, Target};
use crate::sources::pods::plan::{PodRoute, describe_destination};
use crate::sources::pods::store::{Pod, ProducerState, Store};

pub fn run(
    store: &Store,
    key: &Key,
    to: Option<(IpAddr, Option<u16>)>,
    now: Timestamp,
) -> anyhow::Result<Exit> {
    let pod = store
        .pod(key)
        .with_context(|| format!("there is no Pod {key}; `kubectl get pods -A` lists them"))?;
    if let Some((address, Some(port))) = to {
        return follow_packets(
            store,
            pod,
            [Protocol::Tcp, Protocol::Udp].map(|protocol| Target::new(address, protocol, port)),
            now,
        );
    }
    let to = to.map(|(address, _)| address);
    let mut routes = Table::new(&["ROUTE FROM", "DIALS", "SERVICE", "PRODUCERS"]);
    let mut misses = Table::new(&["NO ROUTE FROM", "DIALS", "CHECK", "WHY"]);
    let (mut services, mut granting) = (Vec::new(), Vec::new());
    for trace in store.trace(pod, now) {
        let targets = trace.target.map_or(trace.route.targets().collect(), |target| vec![target]);
        if to.is_some_and(|to| !targets.iter().any(|target| target.addresses().contains(&to))) {
            continue;
        }
        let (dials, service) =
            (targets.iter().join(", "), describe_destination(&trace.service, trace.names_caller));
        match trace.outcome {
            Ok((all, local)) => {
                routes.row(GOOD, [&trace.route.key, &dials, &service, &spread(all, local)])
            }
            Err(miss) => misses.row(BAD, [&trace.route.key, &dials, &miss.check, &miss.why]),
        }
        granting.extend(trace.target.map(|_| &trace.route.key));
        services.extend(trace.target.map(|_| trace.service));
    }
    let mut summary = Table::new(&[]);
    summary.row(HEADING, [&describe(store, pod)]);
    if routes.is_empty() && misses.is_empty() {
        let purpose = to.map(|address| format!(" for {address}")).unwrap_or_default();
        summary.row(BAD, [&format!("There is no ClusterServiceRoute{purpose}.")]);
    }
    let mut notes = unused(store, &services);
    for (_, warning) in
        store.cluster_ip_warnings().iter().filter(|(route, _)| granting.contains(route))
    {
        notes.row(DOUBTFUL, [warning]);
    }
    let answer = if routes.is_empty() { Exit::No } else { Exit::Yes };
    print_tables(&[summary, routes, misses, notes, reached_by(store, pod, now)], "")
        .map(|()| answer)
}

/// What becomes of a packet to each target. The answer is yes if a route carries any.
fn follow_packets(
    store: &Store,
    pod: &Pod,
    dialled: [Target; 2],
    now: Timestamp,
) -> anyhow::Result<Exit> {
    let (traces, mut lines, mut answer) = (store.trace(pod, now), Table::new(&[]), Exit::No);
    lines.row(HEADING, [&describe(store, pod)]);
    for dialled in dialled {
        let decider = store.decider(pod, &dialled, now);
        let trace = traces.iter().find(|trace| {
            Some((&trace.route.key, trace.target))
                == decider.map(|(route, target)| (route, Some(target)))
        });
        let (style, fate) = match trace.zip(decider) {
            Some((trace, (route, target))) => match &trace.outcome {
                _ if !target.covers(&dialled) => (
                    BAD,
                    format!(
                        "is refused: route {route} owns the address, and no route has that port"
                    ),
                ),
                Ok((all, local)) => {
                    answer = Exit::Yes;
                    let service = describe_destination(&trace.service, trace.names_caller);
                    (
                        GOOD,
                        format!(
                            "takes route {route}, by {target}, to Service {service}: {}",
                            spread(*all, *local)
                        ),
                    )
                }
                Err(miss) => (BAD, format!("is refused by route {route}: {}", miss.why)),
            },
            None if is_confined(store, pod) => {
                (BAD, "is refused: the pod is confined, and no route matches".into())
            }
            None => (PLAIN, "is on no route, and goes its usual way".into()),
        };
        lines.row(style, [&format!("{dialled} {fate}")]);
    }
    print_tables(&[lines], "").map(|()| answer)
}

fn is_confined(store: &Store, pod: &Pod) -> bool {
    pod.exempt.is_none() && store.is_confined(pod.key.namespace()) == Some(true)
}

fn describe(store: &Store, pod: &Pod) -> String {
    let confinement = if is_confined(store, pod) {
        ". It is confined: nothing leaves it but its routes and its answers"
    } else {
        ""
    };
    locate(pod) + confinement
}

fn locate(pod: &Pod) -> String {
    match (pod.exempt, &*pod.node) {
        (Some(exempt), _) => format!("{} gets no routes: {exempt}", pod.key),
        (None, "") => format!("{} has no node yet", pod.key),
        (None, node) if pod.addresses.is_empty() => {
            format!("{} is on node {node}, with no address yet", pod.key)
        }
        (None, node) => {
            format!("{} is on node {node}, at {}", pod.key, pod.addresses.iter().join(" and "))
        }
    }
}

/// The entries of these Services that take no new flows.
fn unused(store: &Store, services: &[Key]) -> Table {
    let entries = services.iter().unique().flat_map(|service| store.producers(service));
    let lines = entries.filter_map(|entry| {
        let why = match entry.state {
            ProducerState::Ready => return None,
            ProducerState::Terminating => {
                "is terminating, and is used only if no ready pod is in reach"
            }
            ProducerState::NotReady => "is not ready",
            ProducerState::NotAPodOfTheNamespace => {
                "is not a scheduled Pod of the Service's namespace, and is never used"
            }
            ProducerState::OnTheHostsNetwork => "is on the host's network, and is never used",
        };
        Some(format!(
            "Service {}: {} {why}",
            entry.service,
            format!("{} {}", entry.pod, entry.address).trim()
        ))
    });
    let mut table = Table::new(&[]);
    cut_short(lines.collect()).for_each(|line| table.row(DOUBTFUL, [&line]));
    table
}

/// Who may reach the pod as a producer.
fn reached_by(store: &Store, pod: &Pod, now: Timestamp) -> Table {
    let mut table = Table::new(&["REACHED THROUGH", "SERVICE", "STATE", "BY"]);
    for plan in store.document(now) {
        let locality = store.route(&Key::new("", &plan.route)).map(|route| route.locality);
        let own = plan
            .producers
            .iter()
            .filter(|producer| producer.service.sibling(&producer.pod) == pod.key);
        for entry in own.unique_by(|producer| &producer.service) {
            let is_local_only = store.is_node_local(&entry.service, locality.unwrap_or_default());
            let may_reach = |route: &&PodRoute| {
                route.service == entry.service
                    && entry.state <= ProducerState::NotReady
                    && (!is_local_only || route.node == pod.node)
            };
            let consumers = plan
                .routes
                .iter()
                .filter(may_reach)
                .map(|route| route.consumer.to_string())
                .dedup()
                .collect_vec();
            let consumers = if consumers.is_empty() {
                "nobody".into()
            } else {
                cut_short(consumers).join(", ")
            };
            table.row(PLAIN, [&plan.route, &entry.service, &entry.state, &consumers]);
        }
    }
    table
}
