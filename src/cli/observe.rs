//! `serviceroute observe`

use std::io::{ErrorKind, Write};
use std::num::NonZeroU64;

use anyhow::{Context, bail, ensure};
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt};
use http_body_util::BodyExt;

use super::Exit;
use super::admin::{self, Admin, Destination};
use super::options::Cluster;
use super::output::{BAD, DOUBTFUL, Format, GOOD, as_text};
use crate::model::Key;
use crate::model::event::{Event, Filter, Line, Totals};
use crate::model::key::is_subdomain;
use crate::offline::Plan;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    admin: Admin,
    /// Only this attachment's
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "pod")]
    attachment: Option<Key>,
    /// Only those of this ClusterServiceRoute, or of this NAMESPACE/POLICY
    #[arg(long, value_name = "NAME", value_parser = route_name)]
    route: Option<String>,
    /// Only packets that are dropped
    #[arg(long)]
    drops: bool,
    /// Stop after so many events
    #[arg(long, value_name = "COUNT")]
    count: Option<NonZeroU64>,
    /// The form of the output
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    output: Format,
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let agent = args.admin.find(cluster).await?;
    if let Some(route) = &args.route {
        check_route(&agent, route).await?;
    }
    let filter = Filter {
        pod: agent.pod.clone(),
        attachment: args.attachment,
        route: args.route,
        drops: args.drops,
    };
    let body = agent.get(&format!("/events?{}", filter.to_query())).await?;
    anstream::eprintln!("Listening for new flows and dropped packets.");
    let mut lines =
        body.into_data_stream().map_err(std::io::Error::other).into_async_read().lines();
    let mut count = 0;
    while args.count.is_none_or(|wanted| count < wanted.get()) {
        let Some(Ok(json)) = lines.next().await else {
            bail!("the connection to the agent ended; is it restarting?")
        };
        let line: Line =
            serde_json::from_str(&json).context("the agent sent what is not an event")?;
        count += u64::from(matches!(line, Line::Event(_)));
        let text = match args.output {
            Format::Json => json,
            Format::Table => describe(&line),
        };
        match writeln!(anstream::stdout(), "{text}") {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            result => result?,
        }
    }
    Ok(Exit::Yes)
}

async fn check_route(agent: &Destination, name: &str) -> anyhow::Result<()> {
    let plan: Plan = serde_json::from_slice(&admin::read(agent.get("/routes").await?).await?)?;
    let exists = plan.policies.iter().any(|policy| policy.policy.to_string() == name)
        || plan.cluster_service_routes.iter().any(|route| route.route == name);
    ensure!(
        exists,
        "the agent knows no route {name}; `kubectl get csvcroute` and `kubectl get svcroute -A` list them"
    );
    Ok(())
}

fn describe(line: &Line) -> String {
    let Event {
        time,
        verdict,
        reason,
        route,
        consumer,
        producer,
        protocol,
        source,
        destination,
        totals,
        ..
    } = match line {
        Line::Event(event) => &**event,
        Line::Lost { time, lost } => {
            return format!("{time:.3}  {DOUBTFUL}{lost} events were lost{DOUBTFUL:#}");
        }
    };
    let around = |before, text: &Option<String>, after| {
        text.as_ref().map(|text| format!("{before}{}{after}", as_text(text))).unwrap_or_default()
    };
    let style = if reason.is_some() { BAD } else { GOOD };
    let protocol = around("/", &protocol.map(|protocol| protocol.to_string()), "");
    let is_stray_reply = reason.as_deref() == Some("no_flow") && consumer.is_none();
    let (sender, receiver) =
        if is_stray_reply { (producer, consumer) } else { (consumer, producer) };
    let (reason, sender) = (around(" ", reason, ""), around("", sender, " "));
    let (receiver, route) = (around(" ", receiver, ""), around("  route ", route, ""));
    let totals = totals.map(|Totals { bytes_sent, bytes_received, seconds }| {
        format!("sent {bytes_sent} B, received {bytes_received} B in {seconds:.3} s")
    });
    let totals = around("  ", &totals, "");
    format!(
        "{time:.3}  {style}{verdict}{reason}{style:#}  {sender}{source} -> {destination}{protocol}{receiver}{route}{totals}"
    )
}

fn route_name(text: &str) -> Result<String, &'static str> {
    let is_valid = is_subdomain(text) || text.parse::<Key>().is_ok();
    is_valid
        .then(|| text.into())
        .ok_or("expected a route's name such as dns, or a policy's such as blue/dns")
}
