//! Who talked to what: the flow log, and the bytes in the metrics.

use std::io::{Read, Write};

use lab::{Family::V4, Family::V6, Lab, Wire, eventually, until};
use serde_json::{Value, json};

use super::{Egress, connect_named, far_away};
use crate::frames::Segment;
use crate::harness::scenarios;

scenarios! {
    [Root] => the_log_has_each_flows_names_and_bytes_and_counts_what_it_lacks;
}

fn the_log_has_each_flows_names_and_bytes_and_counts_what_it_lacks(lab: &Lab) {
    let egress = Egress::start(lab, &["--flow-log"]);
    let (sandboxes, listener) = (egress.sandboxes(), egress.listen());
    for ((pod, agent), family) in sandboxes.iter().zip(&egress.agents).zip([V4, V6]) {
        let find = |verdict: &str, destination: std::net::SocketAddr| -> Value {
            eventually(|| {
                let log = agent.process.log();
                let mut lines =
                    log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
                lines
                    .find(|it| {
                        it["verdict"] == verdict && it["destination"] == destination.to_string()
                    })
                    .ok_or(verdict)
            })
        };
        // One byte has gone each way by now.
        let (dialled, mut connection) =
            (far_away(family, 443), connect_named(pod, far_away(family, 443), &listener));
        connection
            .client
            .write_all(&[0; 999])
            .and_then(|()| connection.server.read_exact(&mut [0; 999]))
            .unwrap();
        connection
            .server
            .write_all(&[0; 4999])
            .and_then(|()| connection.client.read_exact(&mut [0; 4999]))
            .unwrap();
        let (source, seen) =
            (connection.client.local_addr().unwrap(), connection.server.peer_addr().unwrap());
        drop(connection);

        let closed = find("closed", dialled);
        let expected = json!({
            "time": closed["time"], "verdict": "closed", "route": "sandbox-egress", "consumer": pod.object().key(), "producer": "egress/gateway",
            "protocol": "tcp", "source": source, "destination": dialled, "portSeen": seen.port(),
            "bytesSent": 1000, "bytesReceived": 5000, "seconds": closed["seconds"],
        });
        assert!(closed == expected && closed["seconds"].as_f64() > Some(0.0), "{closed}");
        assert_eq!(find("opened", dialled)["portSeen"], seen.port());
        let bytes = |direction| {
            agent.metric(&format!(r#"serviceroute_namespace_bytes_total{{route="sandbox-egress",consumer_namespace="sandboxes",direction="{direction}"}}"#))
        };
        assert_eq!(["request", "reply"].map(bytes), [1000.0, 5000.0]);

        pod.try_ask(far_away(family, 123)).unwrap_err();
        let dropped = find("dropped", far_away(family, 123));
        assert!(
            dropped["reason"] == "confined" && dropped["consumer"] == pod.object().key(),
            "{dropped}"
        );
    }

    const FLOOD: usize = 50_000;
    let (pod, agent) = (&sandboxes[0], &egress.agents[0]);
    let (wire, frame) = (
        Wire::open(&pod.netns, "eth0"),
        Segment::Udp.frame([pod.backend(V4), far_away(V4, 999)], b""),
    );
    (0..FLOOD).for_each(|_| wire.send(&frame));
    let accounted = || {
        agent.process.log().matches(":999\"").count()
            + agent.metric("serviceroute_flow_log_dropped_total") as usize
    };
    until(accounted, |&count| count >= FLOOD);
    assert!(agent.metric("serviceroute_flow_log_dropped_total") > 0.0);
}
