//! What several files of scenarios look at.

use std::process::Command;

use lab::objects::Object;
use lab::{Agent, Lab, until};
use serde_json::Value;

use crate::site::Site;

pub fn packets(agent: &Agent, outcome: &str) -> f64 {
    agent.metric(&format!(r#"serviceroute_packets_total{{outcome="{outcome}"}}"#))
}

pub fn accepted(lab: &Lab, policy: &Object) -> Value {
    let conditions = lab.api.get(policy)["status"]["conditions"].take();
    let mut conditions = conditions.as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == "Accepted").cloned().unwrap_or_default()
}

/// Audits run twice a second, so this outlasts every agent's wait for its turn to write.
pub fn let_writes_settle(agents: &[Agent]) {
    let audits = || agents[0].metric("serviceroute_audits_total");
    let before = audits();
    until(audits, |&now| now >= before + 6.0);
}

/// The exit status, and everything printed.
pub fn outcome(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[track_caller]
pub fn expect(site: &Site<'_>, arguments: &str, status: i32, words: &str) {
    until(|| outcome(&mut site.command(arguments)), |it| it.0 == status && it.1.contains(words));
}
