//! Writes every event to standard output as a line of JSON, on a thread that a slow reader may hold up.

use std::io::{self, BufWriter, Write};

use prometheus_client::metrics::counter::Counter;

use super::Agent;
use crate::metrics::register;
use crate::model::event::Filter;

pub fn start(agent: &Agent) -> anyhow::Result<()> {
    let (lines, dropped) = agent.update(|state, _| {
        let dropped: Counter = register(
            &mut state.registry,
            "serviceroute_flow_log_dropped",
            "Events that the flow log lacks",
        );
        (state.observers.listen(Filter::default(), dropped.clone()), dropped)
    });
    let mut lines = lines.map_err(anyhow::Error::msg)?;
    let write = move || {
        let (mut output, mut batch) = (BufWriter::new(io::stdout()), Vec::new());
        while lines.blocking_recv_many(&mut batch, 256) > 0 {
            let written = batch
                .iter()
                .try_for_each(|line| writeln!(output, "{}", serde_json::to_string(&**line)?));
            if written.and_then(|()| output.flush()).is_err() {
                dropped.inc_by(batch.len() as u64);
            }
            batch.clear();
        }
    };
    std::thread::Builder::new().name("flow log".into()).spawn(write)?;
    Ok(())
}
