//! Both ends of every socket, on one thread, and what becomes of each.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::cluster::{Cluster, TARGETS};
use crate::{Family, Lab, Node, PATIENCE, Pod, eventually};

/// Enough to miss one of four backends less than once in a million times.
const NEW_SOCKETS: usize = 56;
const SILENCE: Duration = Duration::from_millis(250);

const STAYS: &str = "an old socket stays";
const MOVES: &str = "an old socket moves";
const FAILS: &str = "an old socket fails";

/// A pod's name, and its port.
type End = (String, u16);

pub struct Backend {
    pub pod: Pod,
    sockets: [(UdpSocket, TcpListener); 2],
}

impl Backend {
    pub fn start(lab: &Lab, node: &Node, app: &str) -> Self {
        static BACKENDS: AtomicU32 = AtomicU32::new(0);
        let number = BACKENDS.fetch_add(1, Ordering::Relaxed);
        let ports = TARGETS.into_iter().flat_map(|(name, number)| {
            ["udp", "tcp"].map(|protocol| json!({"name": format!("{name}-{protocol}"), "protocol": protocol.to_uppercase(), "containerPort": number}))
        });
        let container =
            json!({"name": "server", "image": "server", "ports": ports.collect::<Value>()});
        let pod = lab.starting_pod(node, &format!("dns/{app}-{number}-on-{}", node.name), |pod| {
            let parity = if number.is_multiple_of(2) { "even" } else { "odd" };
            pod.label("app", app).label("parity", parity).set("/spec/containers", [container])
        });
        let sockets = TARGETS.map(|(_, port)| {
            let address = SocketAddr::new(pod.address(Family::V4), port);
            let (udp, tcp) = (pod.bind(address), pod.listen(address));
            udp.set_nonblocking(true).and(tcp.set_nonblocking(true)).unwrap();
            (udp, tcp)
        });
        let backend = Self { pod, sockets };
        backend.set_ready(lab, true);
        backend
    }

    pub fn name(&self) -> &str {
        self.pod.object().name()
    }

    pub fn set_ready(&self, lab: &Lab, is_ready: bool) {
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
        lab.api.set_status(&self.pod.object().clone().set("/status/conditions", [ready]));
    }
}

/// Looks at every backend's sockets until `take` gets something from one, or `has_failed`.
fn arrival<T>(
    backends: &[Backend],
    take: impl Fn(&(UdpSocket, TcpListener)) -> Option<T>,
    has_failed: impl Fn() -> bool,
) -> Option<(End, T)> {
    let started = Instant::now();
    while started.elapsed() < SILENCE && !has_failed() {
        for backend in backends {
            for (sockets, (_, port)) in backend.sockets.iter().zip(TARGETS) {
                if let Some(taken) = take(sockets) {
                    return Some(((backend.name().into(), port), taken));
                }
            }
        }
        sleep(Duration::from_micros(200));
    }
    None
}

/// Where a datagram arrives, once its answer is back.
pub fn send(socket: &UdpSocket, backends: &[Backend]) -> Result<End, ()> {
    let (token, mut buffer) = (fastrand::u64(..).to_ne_bytes(), [0; 8]);
    // An error for an earlier datagram may be waiting.
    let _ = socket.take_error();
    socket.send(&token).map_err(drop)?;
    let echo = |(udp, _): &(UdpSocket, _)| {
        let mut received = [0; 8];
        let (_, client) = udp.recv_from(&mut received).ok().filter(|_| received == token)?;
        udp.send_to(&received, client).ok()
    };
    let (end, _) = arrival(backends, echo, || socket.take_error().unwrap().is_some()).ok_or(())?;
    socket.set_read_timeout(Some(PATIENCE / 4)).unwrap();
    socket.recv(&mut buffer).unwrap_or_else(|error| panic!("the answer of {end:?}: {error}"));
    Ok(end)
}

/// The client's end and the server's.
type Connection = [TcpStream; 2];

fn connect(cluster: &Cluster<'_>, way: SocketAddr) -> Result<(End, Connection), ()> {
    let mut client = cluster.client.connect(way, SILENCE).map_err(drop)?;
    let token = fastrand::u64(..).to_ne_bytes();
    client.write_all(&token).and(client.set_read_timeout(Some(PATIENCE / 4))).unwrap();
    let accept = |(_, tcp): &(_, TcpListener)| {
        let (mut server, mut received) = (tcp.accept().ok()?.0, [0; 8]);
        server.set_read_timeout(Some(PATIENCE / 4)).unwrap();
        server.read_exact(&mut received).ok().filter(|()| received == token).map(|()| server)
    };
    let (end, server) = arrival(&cluster.backends, accept, || false).ok_or(())?;
    Ok((end, [client, server]))
}

/// For each end that both ways have reached, one socket by each: the route's first.
#[derive(Default)]
pub struct Pairs {
    sockets: BTreeMap<End, [UdpSocket; 2]>,
    connections: BTreeMap<End, [Connection; 2]>,
    /// The Service's, at the last comparison.
    ports: Value,
    /// How often each outcome was seen.
    pub seen: BTreeMap<&'static str, usize>,
}

impl Pairs {
    pub fn compare(&mut self, cluster: &Cluster<'_>, context: &str) {
        cluster.settle();
        let (mut sockets, mut connections) = (Vec::new(), Vec::new());
        let is_sticky = cluster.service["spec"]["sessionAffinity"] == "ClientIP";
        // The controller may take a second try, and a busy machine can look like a silent backend.
        let reached = eventually(|| {
            let udp = |way| {
                let socket = cluster.client.new_udp(way);
                Ok((send(&socket, &cluster.backends)?, socket))
            };
            let (udp, tcp) = (
                Cluster::ways().map(|way| sample(|| udp(way))),
                Cluster::ways().map(|way| sample(|| connect(cluster, way))),
            );
            let ends = [udp.each_ref().map(ends_of), tcp.each_ref().map(ends_of)];
            let agree = |[ours, theirs]: &[BTreeSet<Option<End>>; 2]| match is_sticky {
                // Each has drawn a backend of its own.
                true => [ours, theirs]
                    .map(|ends| (ends.len(), ends.first().map(|end| end.as_ref().map(|end| end.1))))
                    .windows(2)
                    .all(|both| both[0] == both[1] && both[0].0 == 1),
                false => ours == theirs,
            };
            (sockets, connections) = (pair(udp), pair(tcp));
            match ends.iter().all(agree) {
                true => Ok(ends[0][0].iter().flatten().count()),
                false => Err(format!(
                    "{context}: new sockets reach {ends:?}, with {}",
                    json!(cluster.slices())
                )),
            }
        });
        self.note(
            ["new sockets fail", "new sockets reach one backend", "new sockets reach several"]
                [reached.min(2)],
        );
        self.compare_sockets(cluster, context);
        self.compare_connections(cluster, context);
        // kube-proxy may move such a socket before the next change is made.
        self.sockets.retain(|(pod, _), _| !is_ready_but_not_serving(cluster, pod));
        sockets.retain(|((pod, _), _)| !is_ready_but_not_serving(cluster, pod));
        for (end, pair) in sockets {
            // Only a third exchange tells a socket from a resolver's pair of queries.
            if pair
                .iter()
                .chain(&pair)
                .all(|socket| send(socket, &cluster.backends).as_ref() == Ok(&end))
            {
                self.sockets.entry(end).or_insert(pair);
            }
        }
        connections
            .into_iter()
            .for_each(|(end, pair)| _ = self.connections.entry(end).or_insert(pair));
    }

    fn compare_sockets(&mut self, cluster: &Cluster<'_>, context: &str) {
        let ports = &cluster.service["spec"]["ports"];
        let has_new_ports = std::mem::replace(&mut self.ports, ports.clone()) != *ports;
        for (end, pair) in std::mem::take(&mut self.sockets) {
            let fate = |socket| match (0..3).find_map(|_| send(socket, &cluster.backends).ok()) {
                Some(now) if now == end => STAYS,
                Some(_) => MOVES,
                None => FAILS,
            };
            let [ours, mut theirs] = pair.each_ref().map(fate);
            // kube-proxy clears conntrack only after it has written its rules.
            let started = Instant::now();
            while [ours, theirs] == [MOVES, FAILS] && started.elapsed() < PATIENCE / 4 {
                theirs = fate(&pair[1]);
            }
            if ours == theirs {
                self.note(ours);
            } else {
                let excuse = excuse(cluster, &end, [ours, theirs], has_new_ports);

                self.note(excuse.unwrap_or_else(|| {
                    panic!("{context}: at {end:?}, {ours} by the route and {theirs} by kube-proxy, with {}", json!(cluster.slices()))
                }));
            }
            self.sockets.extend((ours == theirs && ours == STAYS).then_some((end, pair)));
        }
    }

    /// The server speaks first, to a client that has only been reading.
    fn compare_connections(&mut self, cluster: &Cluster<'_>, context: &str) {
        for (end, mut pair) in std::mem::take(&mut self.connections) {
            if !cluster.backends.iter().any(|backend| backend.name() == end.0) {
                // kube-proxy's client would wait for ever.
                let error = pair[0][0].read(&mut [0]).expect_err(context);
                assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{context}");
                self.note("a reader is reset when its backend goes");
                continue;
            }
            for (way, [client, server]) in ["the route", "kube-proxy"].iter().zip(&mut pair) {
                let pass = |mut from: &TcpStream, mut to: &TcpStream| {
                    from.write_all(b"!").and_then(|()| to.read_exact(&mut [0]))
                };
                let result = pass(server, client).and_then(|()| pass(client, server));
                result.unwrap_or_else(|error| {
                    panic!("{context}: a connection to {end:?} by {way}: {error}")
                });
            }
            self.note("a connection goes on");
            self.connections.insert(end, pair);
        }
    }

    fn note(&mut self, outcome: &'static str) {
        *self.seen.entry(outcome).or_default() += 1;
    }
}

fn excuse(
    cluster: &Cluster<'_>,
    (pod, _): &End,
    fates: [&str; 2],
    has_new_ports: bool,
) -> Option<&'static str> {
    let is_node_local = cluster.service["spec"]["internalTrafficPolicy"] == "Local";
    let serves = conditions(cluster).iter().any(|(_, conditions)| conditions["serving"] != false);

    Some(match fates {
        [_, STAYS] if is_node_local && !pod.ends_with("node-a") => {
            "differs: a socket leaves another node under a local policy"
        }
        [FAILS, STAYS] if !serves => "differs: a socket leaves a Service in which nothing serves",

        [STAYS, _] if is_ready_but_not_serving(cluster, pod) => {
            "differs: a socket stays with a ready pod that is not serving"
        }
        [STAYS, _] if has_new_ports => "differs: a socket stays while the slices follow the ports",
        _ => return None,
    })
}

fn is_ready_but_not_serving(cluster: &Cluster<'_>, pod: &str) -> bool {
    conditions(cluster).iter().any(|(name, conditions)| {
        name == pod && conditions["ready"] != false && conditions["serving"] == false
    })
}

/// Each entry's, after its pod's name.
fn conditions(cluster: &Cluster<'_>) -> Vec<(Value, Value)> {
    let slices = cluster.slices();
    let entries = slices.iter().flat_map(|slice| slice["endpoints"].as_array()).flatten();
    entries.map(|entry| (entry["targetRef"]["name"].clone(), entry["conditions"].clone())).collect()
}

/// One new socket for each end that any reaches. `None` stands for those that fail.
fn sample<T>(open: impl Fn() -> Result<(End, T), ()>) -> BTreeMap<Option<End>, Option<T>> {
    let (mut found, mut failures) = (BTreeMap::new(), 0);
    for _ in 0..NEW_SOCKETS {
        let (end, socket) = open().ok().unzip();
        failures += usize::from(end.is_none());
        found.insert(end, socket);
        if failures == 2 {
            break;
        }
    }
    found
}

fn ends_of<T>(sample: &BTreeMap<Option<End>, T>) -> BTreeSet<Option<End>> {
    sample.keys().cloned().collect()
}

fn pair<T>([ours, mut theirs]: [BTreeMap<Option<End>, Option<T>>; 2]) -> Vec<(End, [T; 2])> {
    let join = |(end, socket): (Option<End>, Option<T>)| {
        let other = theirs.remove(&end)??;
        Some((end?, [socket?, other]))
    };
    ours.into_iter().filter_map(join).collect()
}
