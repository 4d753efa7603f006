//! How soon an agent ends what may not go on, and mends what is broken. The two ends are on different nodes.

use std::io::{ErrorKind, Read};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use lab::dns::{self, WHOAMI};
use lab::pods::route;
use lab::{Family::V4, Family::V6, Lab, PATIENCE, Pod, eventually};

use crate::BINARY;
use crate::report::{Report, Samples};

pub fn run(report: &mut Report) {
    let lab = Lab::start(BINARY);
    let nodes = ["node-a", "node-b"].map(|name| lab.pod_node(name));
    let producer = lab.pod(&nodes[0], "dns/resolver");
    // Queries go over IPv4, and connections that only read over IPv6.
    let _resolver = dns::Resolver::at_own_address(&producer, "resolver", producer.backend(V4));
    let listener = producer.listen(producer.backend(V6));
    lab.serve("dns/resolver", &[(&producer, "ready")]);
    let _agents = nodes.each_ref().map(|node| lab.pod_agent(node).as_shipped().start());

    let route = route("dns", "dns/resolver");
    let mut measure = |name: &str, fault: &dyn Fn(&Pod, [TcpStream; 2])| {
        let sample = |number| {
            lab.api.apply(&route);
            let web = lab.pod(&nodes[1], &format!("shop/web-{number}"));
            eventually(|| web.try_ask(V4.frontend()));
            let ends =
                [web.connect(V6.frontend(), PATIENCE).unwrap(), listener.accept().unwrap().0];
            // The agents' upkeep has a beat of its own.
            sleep(Duration::from_millis(fastrand::u64(..1000)));
            let started = Instant::now();
            fault(&web, ends);
            let seconds = started.elapsed().as_secs_f64();
            lab.api.delete(web.object());
            seconds
        };
        let seconds: Samples = (0..report.scaled(25)).map(sample).collect();
        let detail = format!("at worst; p50 {:.2} s", seconds.median());
        report.within(name, 2.0, seconds.percentile(100), "s", &detail);
    };

    measure("Both ends are reset after a route is deleted", &|_, ends| {
        lab.api.delete(&route);
        ends.iter().for_each(await_reset);
    });
    measure("A producer is reset after its consumer's sandbox goes", &|web, [_client, server]| {
        web.unplug();
        await_reset(&server);
    });
    measure("Queries are answered again after the tunnel's device is set down", &|web, _| {
        nodes[0].netns.ip("link set serviceroute0 down");
        eventually(|| dns::ask(&web.udp(0, V4.frontend()), WHOAMI, Duration::from_millis(20)));
    });
}

fn await_reset(mut end: &TcpStream) {
    end.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(end.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}
