//! `serviceroute observe`, and the stream of events behind it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use lab::objects::Object;
use lab::{Agent, Family::V4, Lab, PATIENCE, Wire, dns, eventually};
use serde_json::{Value, json};

use crate::frames::Segment;
use crate::harness::scenarios;
use crate::site::{Site, Source};

scenarios! {
    [Root] =>
        observe_names_both_ends_of_a_flow_and_the_reason_for_a_drop,
        observe_tells_apart_tenants_with_one_address_and_names_a_stray_replys_producer,
        a_listener_that_stops_reading_loses_events_and_is_told_how_many;
}

/// What `observe` prints while `action` runs.
fn observe(lab: &Lab, agent: &Agent, flags: &str, action: impl FnOnce()) -> String {
    let mut command = lab.serviceroute();
    command.args(["observe", "--admin-addr", &agent.admin.address]).args(flags.split(' '));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let greeting = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(greeting.starts_with("Listening"), "{greeting}");
    action();
    assert!(eventually(|| child.try_wait().unwrap().ok_or("it still listens")).success());
    std::io::read_to_string(child.stdout.take().unwrap()).unwrap()
}

fn observe_names_both_ends_of_a_flow_and_the_reason_for_a_drop(lab: &Lab) {
    Site::each(lab, |site| {
        let _producer = site.producer(0, "resolver");
        let [other, web] = [site.consumer(1, "other"), site.consumer(1, "web")];
        site.settle();
        let (socket, wrong) = (web.udp(0, V4.frontend()), (V4.frontend().ip(), 22).into());
        let lines = observe(lab, &site.agents[1], "--count 2 -o json", || {
            (0..3).for_each(|_| drop(dns::ask(&socket, dns::WHOAMI, PATIENCE).unwrap()));
            web.connect(wrong, PATIENCE).unwrap_err();
        });
        let [opened, dropped] = [0, 1]
            .map(|line| Object(serde_json::from_str(lines.lines().nth(line).unwrap()).unwrap()));
        let route = if site.source == Source::Pods { "dns" } else { "blue/dns-udp-v4" };
        let expected = json!({
            "time": opened["time"], "verdict": "opened", "route": route, "consumer": "blue/web", "producer": "dns/resolver",
            "protocol": "udp", "source": socket.local_addr().unwrap(), "destination": V4.frontend(), "portSeen": opened["portSeen"].as_u64().unwrap(),
        });
        assert_eq!(*opened, expected);
        let fields = ["verdict", "reason", "consumer", "protocol", "destination"]
            .map(|field| &dropped[field]);
        assert_eq!(fields, ["dropped", "not_allowed", "blue/web", "tcp", "198.18.0.53:22"]);
        assert!(dropped["route"].is_string() && dropped["producer"].is_null());

        let workload =
            if site.source == Source::Pods { "--route dns" } else { "--attachment blue/web" };
        let line = observe(lab, &site.agents[1], &format!("--count 1 --drops {workload}"), || {
            web.ask(V4.frontend());
            if site.source != Source::Pods {
                other.try_ask(wrong).unwrap_err();
            }
            web.try_ask(wrong).unwrap_err();
        });
        assert!(
            line.contains("dropped not_allowed  blue/web ")
                && line.contains("-> 198.18.0.53:22/udp"),
            "{line}"
        );
    });
}

fn observe_tells_apart_tenants_with_one_address_and_names_a_stray_replys_producer(lab: &Lab) {
    let node = lab.node("node-a");
    let [blue, green] = [lab.tenant("blue", 1, V4), lab.tenant("green", 2, V4)];
    let resolver = lab.resolver(&node, "resolver", &[&blue, &green]);
    let consumers = [&blue, &green].map(|tenant| lab.consumer(&node, "web", tenant));
    let agent = lab.agent(&node).start();

    let sockets = consumers.each_ref().map(|web| web.udp(4000, blue.frontend));
    let client = sockets[0].local_addr().unwrap();
    assert_eq!(sockets[1].local_addr().unwrap(), client);
    let line = observe(lab, &agent, "--count 1 --attachment green/web", || {
        sockets.iter().for_each(|it| drop(dns::ask(it, dns::WHOAMI, PATIENCE).unwrap()));
    });
    let expected = format!("green/web {client} -> {}/udp dns/resolver", green.frontend);
    assert!(line.contains(&expected) && !line.contains("blue"), "{line}");

    let unasked = (client.ip(), 4001).into();
    let stray = Segment::Udp.frame([blue.service, unasked], b"");
    let [line, json] = ["--count 1", "--count 1 -o json"].map(|flags| {
        observe(lab, &agent, flags, || Wire::open(&resolver.netns, "eth0").send(&stray))
    });
    let expected = format!("dropped no_flow  dns/resolver {} -> {unasked}/udp\n", blue.service);
    assert!(line.ends_with(&expected), "{line}");
    let event: Value = serde_json::from_str(&json).unwrap();
    assert!(event["producer"] == "dns/resolver" && event["consumer"].is_null(), "{event}");
}

fn a_listener_that_stops_reading_loses_events_and_is_told_how_many(lab: &Lab) {
    const SENT: u64 = 200_000;
    let mut site = Site::new(lab, Source::Srv6);
    site.start(&[]);
    let web = site.consumer(0, "web");
    site.settle();
    let agent = &site.agents[0];
    let mut stream = TcpStream::connect(&agent.admin.address).unwrap();
    stream
        .write_all(b"GET /events HTTP/1.0\r\n\r\n")
        .and(stream.set_read_timeout(Some(PATIENCE)))
        .unwrap();
    stream.read_exact(&mut [0; 12]).unwrap();

    let (before, wire) = (agent.process.status("RssAnon"), Wire::open(&web.netns, "eth0"));
    let frame = Segment::Udp.frame(["10.0.0.2:4000".parse().unwrap(), V4.frontend()], b"");
    (0..SENT).for_each(|_| wire.send(&frame));
    let late = site.consumer(0, "late");
    agent.wait_for(&late.object);
    assert!(agent.process.status("RssAnon") < before + 4096);

    let mut lines = BufReader::new(stream)
        .lines()
        .map(Result::unwrap)
        .filter_map(|line| serde_json::from_str::<Value>(&line).ok());
    let (mut seen, mut lost) = (0, 0);
    while seen + lost < SENT {
        lines.next().unwrap()["lost"].as_u64().map_or_else(|| seen += 1, |count| lost += count);
    }
    assert!(seen > 0 && lost > 0 && seen + lost == SENT, "{seen} and {lost}");
}
