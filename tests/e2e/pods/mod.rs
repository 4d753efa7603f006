//! Routes for ordinary pods, on nodes whose runtime is the lab. `cluster` has the real one.

mod binding;
mod identity;
mod lists;
mod platforms;
mod routing;
mod tunnel;
mod waiting;
mod watches;

use lab::nri::{Plugin, Runtime, Sandbox};
use lab::{Agent, Lab, Node};

pub fn scenarios() -> Vec<libtest_mimic::Trial> {
    [
        platforms::scenarios,
        binding::scenarios,
        identity::scenarios,
        lists::scenarios,
        watches::scenarios,
        waiting::scenarios,
        routing::scenarios,
        tunnel::scenarios,
    ]
    .into_iter()
    .flat_map(|it| it())
    .collect()
}

/// An agent that is connected to a runtime with these sandboxes.
pub fn with_runtime(lab: &Lab, node: &Node, running: &[&Sandbox]) -> (Agent, Plugin, Runtime) {
    let runtime = Runtime::listen(lab.path("nri.sock"));
    let agent = lab.pod_agent(node).env("SERVICEROUTE_NRI_SOCKET", &runtime.socket).spawn();
    let plugin = runtime.accept(running);
    agent.public.wait_until_ready();
    (agent, plugin, runtime)
}
