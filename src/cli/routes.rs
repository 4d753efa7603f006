//! `serviceroute routes`

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, anyhow};
use kube::{Client, Config};

use super::Exit;
use super::options::{DEFAULT_ADMIN_ADDR, socket_address};
use super::output::{BAD, Format, PLAIN, Table, dials, print_json, print_tables, producers};
use crate::{Key, Plan};

#[derive(clap::Args)]
pub struct Args {
    /// Show only the routes that this attachment consumes or produces
    #[arg(long, value_name = "NAMESPACE/NAME")]
    attachment: Option<Key>,
    /// The agent's admin address
    #[arg(long, env = "SERVICEROUTE_ADMIN_ADDR", default_value = DEFAULT_ADMIN_ADDR, value_name = "ADDR", value_parser = socket_address)]
    admin_addr: SocketAddr,
    /// The form of the output
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    output: Format,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let mut plan = fetch(args.admin_addr).await?;
    if let Some(attachment) = &args.attachment {
        for policy in &mut plan.policies {
            policy.routes.retain(|it| {
                it.consumer == *attachment
                    || it.producers.iter().any(|it| it.attachment == *attachment)
            });
            policy.unserved.retain(|unserved| unserved.consumer == *attachment);
        }
        plan.policies.retain(|policy| !policy.routes.is_empty() || !policy.unserved.is_empty());
    }
    match args.output {
        Format::Json => print_json(&plan),
        Format::Table => print_tables(
            &[table(&plan), super::plan::unserved(&plan)],
            "No routes on this node. `serviceroute explain` says why an attachment has none.",
        ),
    }?;
    Ok(Exit::Yes)
}

async fn fetch(address: SocketAddr) -> anyhow::Result<Plan> {
    let mut config = Config::new(format!("http://{address}").parse()?);
    (config.default_retry, config.read_timeout) = (false, Some(Duration::from_secs(30)));
    let request = http::Request::get("/routes").body(Vec::new())?;
    let text = Client::try_from(config)?.request_text(request).await.map_err(|error| match error {
        kube::Error::Api(status) => anyhow!("the agent is not ready: {}", status.message.trim().replace('\n', "; ")),
        _ => anyhow!("no agent answers at {address}; run this in the agent's pod with `kubectl exec`, or pass --admin-addr"),
    })?;
    serde_json::from_str(&text)
        .with_context(|| format!("what answers at {address} is not an agent's admin address"))
}

fn table(plan: &Plan) -> Table {
    let mut table = Table::new(&[
        "POLICY",
        "KIND",
        "CONSUMER",
        "DIALS",
        "PRODUCERS",
        "REQUESTS",
        "REPLIES",
        "DROPS",
        "INSTALLED",
    ]);
    for policy in &plan.policies {
        for route in &policy.routes {
            let installation = route.installation.as_ref();
            let why = installation.and_then(|it| it.why.as_ref());
            let (style, state) =
                why.map_or((PLAIN, "yes".into()), |why| (BAD, format!("no: {why}")));
            let crate::Packets { requests, replies, drops } =
                installation.and_then(|it| it.packets).unwrap_or_default();
            table.row(
                style,
                [
                    &policy.policy,
                    &route.kind,
                    &route.consumer,
                    &dials(route),
                    &producers(route),
                    &requests,
                    &replies,
                    &drops,
                    &state,
                ],
            );
        }
    }
    table
}
