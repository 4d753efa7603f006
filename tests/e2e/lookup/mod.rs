//! The lookup server, with the API server's audit log as the record of what it asked.

mod matching;
mod outages;

use std::ops::Deref;

use lab::{Lab, LookupServer};
use serde_json::Value;

pub fn scenarios() -> Vec<libtest_mimic::Trial> {
    [matching::scenarios(), outages::scenarios()].into_iter().flatten().collect()
}

/// Refreshes at every use, so that a test need not wait minutes for a change.
const EAGER: [&str; 4] = [
    "--source=on-demand",
    "--refresh-after=1ms",
    "--retry-not-found-after=1ms",
    "--cache-time=500ms",
];

struct Server(LookupServer);

impl Deref for Server {
    type Target = lab::Http;

    fn deref(&self) -> &lab::Http {
        &self.0.http
    }
}

impl Server {
    fn start(lab: &Lab, flags: &[&str]) -> Self {
        let server = Self(lab.lookup_server(lab.control_plane.kubeconfig("lookup"), flags));
        server.wait_until_ready();
        server
    }

    /// The key is an address, with `?vpc=` or not, or `namespace/pod`.
    fn ask(&self, key: &str) -> Value {
        self.json(&format!("/v1/{}/{key}", if key.contains('/') { "pod" } else { "ip" }))
    }

    /// Waits until the key gives `Kind namespace/name`, or this state.
    #[track_caller]
    fn expect(&self, key: &str, expected: &str) -> Value {
        lab::eventually(|| match self.ask(key) {
            answer if summary(&answer) == expected => Ok(answer),
            answer => Err(format!("{key} gives {answer}, not {expected}")),
        })
    }
}

fn summary(answer: &Value) -> String {
    let text = |field| answer[field].as_str().unwrap_or_default();
    match text("state") {
        "Found" => format!("{} {}/{}", text("kind"), text("namespace"), text("name")),
        state => state.into(),
    }
}
