//! A node under a resolver's load, with a new port for each query.

use std::net::UdpSocket;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use itertools::Itertools;
use lab::pods::route;
use lab::{Background, Family::V4, Family::V6, Lab, PATIENCE, Pod, dns};

use crate::BINARY;
use crate::report::{Report, mebibytes};

const RATE: f64 = 20_000.0;
const CLIENTS: usize = 200;
/// Queries that are under way together. They fit in the server's receive buffer.
const BATCH: usize = 50;
const SLOW_ANSWER: Duration = Duration::from_secs(5);

pub fn run(report: &mut Report) {
    let lab = Lab::start(BINARY);
    let node = lab.pod_node("node-a");
    let mut resolver = lab.pod(&node, "dns/resolver").serving();
    lab.serve("dns/resolver", &[(&resolver, "ready")]);
    lab.api.apply(&route("dns", "dns/resolver"));
    let busy =
        (0..CLIENTS).map(|number| lab.pod(&node, &format!("busy/web-{number}"))).collect_vec();
    let quiet = lab.pod(&node, "quiet/web");
    let agent = lab.pod_agent(&node).as_shipped().start();
    let mut idle = (0..100).map(|_| quiet.connect(V4.frontend(), PATIENCE).unwrap()).collect_vec();
    resolver.servers.clear();
    let [slow_server, server] = [V6, V4].map(|family| resolver.bind(resolver.backend(family)));
    let empty = mebibytes(agent.process.status("VmRSS"));

    // The quiet tenant and one of the busy clients each wait for slow answers all along.
    let waiting = [&quiet, &busy[0]].map(|pod| pod.netns.clone());
    let slow = Background::spawn(move |is_running| {
        let mut lost = 0;
        while is_running() {
            let open = waiting.iter().cycle().take(20).map(|netns| {
                let client = netns.enter(|| UdpSocket::bind("[::]:0")).unwrap();
                client.send_to(b"question", V6.frontend()).unwrap();
                (client, slow_server.recv_from(&mut [0; 16]).unwrap().1)
            });
            let open = open.collect_vec();
            sleep(SLOW_ANSWER);
            for (client, seen_as) in open {
                slow_server
                    .send_to(b"answer", seen_as)
                    .and(client.set_read_timeout(Some(SLOW_ANSWER)))
                    .unwrap();
                lost += usize::from(client.recv(&mut [0; 16]).is_err());
            }
        }
        lost
    });
    let (length, started) = (Duration::from_secs(report.scaled(300) as u64), Instant::now());
    let (sent, lost) =
        thread::scope(|scope| scope.spawn(|| load(&busy, &server, length)).join().unwrap());
    let (rate, slow_lost) = (sent as f64 / started.elapsed().as_secs_f64(), slow.finish());
    let cut = idle.iter_mut().map(dns::ask_over).filter(Result::is_err).count();
    report.row(
        &format!("New flows a second for {length:?}"),
        "20,000, and nothing lost",
        format!("{rate:.0}; lost {lost} of {sent} queries, {slow_lost} slow answers and {cut} idle connections"),
        Some(rate >= 0.999 * RATE && lost + slow_lost + cut == 0),
    );
    let flows = agent.metric(r#"serviceroute_map_entries{map="flows"}"#);
    report.at_most(
        &format!("Resident memory with {flows} flows, against none"),
        1.1,
        [mebibytes(agent.process.status("VmRSS")), empty],
        "MiB",
    );
}

/// The first client makes a quarter of the queries. Returns how many were sent, and how many lost.
fn load(clients: &[Pod], server: &UdpSocket, length: Duration) -> (usize, usize) {
    let (started, mut sent, mut lost, mut buffer) = (Instant::now(), 0, 0, [0; 64]);
    server.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    while started.elapsed() < length {
        let client =
            &clients[if fastrand::u8(..4) == 0 { 0 } else { fastrand::usize(..clients.len()) }];
        let sockets =
            client.netns.enter(|| [(); BATCH].map(|()| UdpSocket::bind("0.0.0.0:0").unwrap()));
        for socket in &sockets {
            socket
                .send_to(&buffer, V4.frontend())
                .and(socket.set_read_timeout(Some(Duration::from_secs(1))))
                .unwrap();
        }
        for _ in 0..BATCH {
            let _ =
                server.recv_from(&mut buffer).and_then(|(_, from)| server.send_to(&buffer, from));
        }
        lost += sockets.iter().filter(|socket| socket.recv(&mut buffer).is_err()).count();
        sent += BATCH;
        sleep(Duration::from_secs_f64(sent as f64 / RATE).saturating_sub(started.elapsed()));
    }
    (sent, lost)
}
