//! A catch-all route with the header, and HAProxy behind it.

use std::process::Command;

use lab::objects::Object;
use lab::pods::route;
use lab::{Family::V4, Lab, PATIENCE, Pod, Process, eventually};
use serde_json::json;

/// Confines the namespace `sandboxes`, and leads all of its connections to this pod.
pub fn apply_routes(lab: &Lab, gateway: &Pod) {
    let label = "serviceroute.dev/confined";
    lab.serve("dns/gateway", &[(gateway, "ready")]);
    let route = route("egress", "dns/gateway")
        .set("/spec/from/namespaceSelector/matchLabels", json!({label: "true"}))
        .set("/spec/addresses", ["0.0.0.0/0", "::/0"])
        .set("/spec/ports", json!([{"port": 1, "endPort": 65535, "servicePort": "tcp"}]))
        .set("/spec/to/proxyProtocol", true);
    lab.api.apply_all([Object::new("v1", "Namespace", "sandboxes").label(label, "true"), route]);
}

/// It answers each request itself.
pub fn start_proxy(lab: &Lab, pod: &Pod, expects_header: bool) -> Process {
    let (file, option) =
        (lab.path("haproxy.conf"), if expects_header { "accept-proxy" } else { "" });
    let config = format!(
        "global\n nbthread 1\nfrontend only\n mode http\n timeout client 1m\n bind {} {option}\n http-request return status 204\n",
        pod.backend(V4)
    );
    std::fs::write(&file, config).unwrap();
    let process = pod.netns.enter(|| {
        Process::spawn(
            Command::new("haproxy").args(["-db", "-f"]).arg(file),
            lab.path("haproxy.log"),
        )
    });
    eventually(|| pod.connect(pod.backend(V4), PATIENCE));
    process
}
