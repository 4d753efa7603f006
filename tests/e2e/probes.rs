//! What several files of scenarios look at.

use lab::objects::Object;
use lab::{Agent, Lab, until};
use serde_json::Value;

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
