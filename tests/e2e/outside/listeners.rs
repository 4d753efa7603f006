//! Clients that never finish, and a process that is out of file descriptors.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use itertools::Itertools;
use lab::pods::route;
use lab::{Family::V4, Family::V6, Http, Lab, PATIENCE, Process, eventually, run, until};

use crate::harness::scenarios;

scenarios! {
    [] => unfinished_requests_cost_bounded_memory_and_time_and_probes_still_answer;
    [Root] => workloads_that_come_while_the_agent_is_out_of_file_descriptors_get_their_routes;
}

/// Returns the connections, which the server may have closed.
fn crowd(http: &Http, process: &Process, count: usize, request: &[u8]) -> Vec<TcpStream> {
    let before = process.status("VmHWM");
    let open = |_| {
        let mut stream = TcpStream::connect(&http.address).unwrap();
        stream
            .set_write_timeout(Some(Duration::from_secs(1)))
            .and(stream.set_read_timeout(Some(PATIENCE)))
            .unwrap();
        let _ = stream.write_all(request);
        stream
    };
    let streams = (0..count).map(open).collect_vec();
    for path in ["/healthz", "/readyz", "/metrics"] {
        assert_eq!(Http::new(&http.address).get(path).0, 200);
    }
    let growth = (process.status("VmHWM") - before) >> 10;
    assert!(growth < 64, "it grew by {growth} MiB");
    streams
}

fn unfinished_requests_cost_bounded_memory_and_time_and_probes_still_answer(lab: &Lab) {
    let agent = lab.dry_run("node-a").start();
    let server = lab.lookup_server(lab.control_plane.kubeconfig("lookup"), &[]);
    server.http.wait_until_ready();
    let head = |size| format!("GET /metrics HTTP/1.1\r\nx: {}", "x".repeat(size)).into_bytes();
    let body = format!(
        "POST /v1/resolve HTTP/1.1\r\ncontent-length: 4000001\r\n\r\n{}",
        " ".repeat(4_000_000)
    );

    drop(crowd(&agent.public, &agent.process, 700, &head(400_000)));
    let waiting = [
        crowd(&agent.public, &agent.process, 700, &head(15_000)),
        crowd(&server.http, &server.process, 140, body.as_bytes()),
    ];
    assert_eq!(Http::new(&server.http.address).post("/v1/resolve", "{}").0, 200);
    for mut stream in waiting.into_iter().flatten() {
        let error = stream.read_to_end(&mut Vec::new()).err().map(|it| it.kind());
        assert_ne!(error, Some(std::io::ErrorKind::WouldBlock), "a connection is held for ever");
    }
    assert_eq!(
        Http::new(&server.http.address)
            .post("/v1/resolve", &format!("{{}}{}", " ".repeat(4_000_000)))
            .0,
        200
    );
}

fn workloads_that_come_while_the_agent_is_out_of_file_descriptors_get_their_routes(lab: &Lab) {
    let (node, blue) = (lab.pod_node("node-a"), lab.tenant("blue", 1, V6));
    let (_resolver, backend) =
        (lab.resolver(&node, "resolver", &[&blue]), lab.pod(&node, "dns/backend").serving());
    lab.serve("dns/backend", &[(&backend, "ready")]);
    lab.api.apply(&route("dns", "dns/backend"));
    // Without an audit, only a retry can mend it.
    let agent =
        lab.agent(&node).flag("--workloads=attachments,pods").flag("--audit-interval=0s").start();
    let limit = |files: usize| {
        run(Command::new("prlimit")
            .arg(format!("--pid={}", agent.process.id()))
            .arg(format!("--nofile={files}:")))
    };

    limit(0);
    let (web, pod) = (lab.consumer(&node, "web", &blue), lab.pod(&node, "shop/web"));
    until(
        || agent.process.log(),
        |log| {
            let retries = log
                .lines()
                .filter(|it| it.contains("retrying") && it.contains("Too many open files"))
                .join("\n");
            retries.contains("policy blue/") && retries.contains("clusterserviceroute consumer ")
        },
    );
    limit(1024);
    eventually(|| web.try_ask(blue.frontend));
    eventually(|| pod.try_ask(V4.frontend()));
    assert_eq!(Http::new(&agent.public.address).get("/readyz").0, 200);
}
