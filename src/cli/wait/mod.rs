//! `serviceroute wait`

mod pod;
mod policy;
mod route;
mod watched;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use anstyle::Style;
use anyhow::{bail, ensure};
use tokio::time::Instant;

use super::Exit;
use super::options::{
    AgentNamespace, Cluster, DEFAULT_ADMIN_ADDR, Fabric, duration, namespace, qualify,
    socket_address, strip_kind,
};
use super::output::{BAD, DOUBTFUL, GOOD, PLAIN, Table, cut_short, print_tables};
use crate::api::Workloads;
use crate::model::Key;
use crate::model::key::is_subdomain;
use watched::Watched;

#[derive(clap::Args)]
pub struct Args {
    /// A ClusterServiceRoute, a Pod, or a ServiceRoutePolicy that has a consumerVPCRef
    #[arg(value_name = "csvcroute/NAME|pod/NAME|NAMESPACE/POLICY")]
    subject: String,
    /// What to wait for
    #[arg(long = "for", default_value = "installed", value_name = "STATE")]
    goal: Goal,
    /// Exit 1 if it selects nothing, instead of warning
    #[arg(long)]
    require_routes: bool,
    /// How long to wait
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = duration)]
    timeout: Duration,
    /// The namespace of a pod, or of a bare policy name
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    /// For a pod on this node, its agent's admin address
    #[arg(long, env = "SERVICEROUTE_ADMIN_ADDR", default_value = DEFAULT_ADMIN_ADDR, value_name = "ADDR", value_parser = socket_address)]
    admin_addr: SocketAddr,
    #[command(flatten)]
    fabric: Fabric,
    #[command(flatten)]
    agents: AgentNamespace,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Goal {
    /// Every node that needs it has it, and it carries traffic
    Installed,
    /// It is deleted, and every node has withdrawn it
    Delete,
}

enum Progress {
    Done {
        nodes: usize,
        selects_nothing: bool,
    },
    /// Waiting cannot help.
    Refused(Vec<String>),
    Waiting(Vec<String>),
}

/// The states of the whole cluster since the subject became as it is. An agent that reports any of
/// them has the subject right, even while other objects keep changing.
#[derive(Default)]
struct History {
    version: Option<u64>,
    stamps: HashSet<String>,
}

impl History {
    fn note(&mut self, version: Option<u64>, stamp: String) {
        if std::mem::replace(&mut self.version, version) != version {
            self.stamps.clear();
        }
        self.stamps.insert(stamp);
    }
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let client = cluster.connect().await?;
    let home = args.namespace.as_deref().unwrap_or(client.default_namespace());
    if let Some(name) = strip_kind(&args.subject, &["pod"]) {
        ensure!(
            args.goal == Goal::Installed,
            "--for delete is for routes and policies, not for a pod"
        );
        let key = qualify(name, home)?;
        return report_pod(&key, &args, pod::wait(client, &key, &args).await?);
    }
    let (workloads, key) = match strip_kind(&args.subject, &["csvcroute", "clusterserviceroute"]) {
        Some(name) => {
            ensure!(
                is_subdomain(name),
                "{name:?}: expected a name in lower-case letters, digits, '-' and '.'"
            );
            (Workloads::Pods, Key::new("", name))
        }
        None => (Workloads::Attachments, qualify(&args.subject, home)?),
    };
    let (mut cluster, mut history) =
        (Watched::start(client, workloads, &key, &args), History::default());
    let deadline = Instant::now() + args.timeout;
    // Even a timeout of zero gets its one look at the cluster.
    let first_look = deadline.max(Instant::now() + Duration::from_secs(10));
    let progress = loop {
        cluster.follow().await;
        if let Err(cause) = cluster.readiness() {
            if Instant::now() >= first_look {
                bail!("cannot read the cluster: {cause}");
            }
            continue;
        }
        let progress = match (workloads, args.goal) {
            (Workloads::Pods, goal) => route::check(&cluster, &key, goal, &mut history),
            (_, Goal::Installed) => policy::check_installed(&cluster, &key),
            (_, Goal::Delete) => policy::check_withdrawn(&cluster, &key, &mut history),
        }?;
        if !matches!(progress, Progress::Waiting(_)) || Instant::now() >= deadline {
            break progress;
        }
    };
    report(&key, &args, progress)
}

impl Progress {
    fn of(missing: Vec<String>, nodes: usize, selects_nothing: bool) -> Self {
        if missing.is_empty() {
            Self::Done { nodes, selects_nothing }
        } else {
            Self::Waiting(missing)
        }
    }
}

fn report_pod(key: &Key, args: &Args, progress: Progress) -> anyhow::Result<Exit> {
    match progress {
        Progress::Done { selects_nothing: true, .. } => {
            let (answer, style) =
                if args.require_routes { (Exit::No, BAD) } else { (Exit::Yes, GOOD) };
            print(
                answer,
                style,
                &format!("no route selects {key}, and its node gives it none"),
                Vec::new(),
            )
        }
        Progress::Done { .. } => {
            print(Exit::Yes, GOOD, &format!("{key} has its routes, and no others"), Vec::new())
        }
        Progress::Refused(causes) => {
            print(Exit::No, BAD, &format!("{key} gets no routes:"), causes)
        }
        waiting @ Progress::Waiting(_) => report(key, args, waiting),
    }
}

fn report(key: &Key, args: &Args, progress: Progress) -> anyhow::Result<Exit> {
    let (answer, style, headline, details) = match progress {
        Progress::Done { nodes, .. } if args.goal == Goal::Delete => {
            (Exit::Yes, GOOD, format!("{key} is withdrawn on every node ({nodes})"), Vec::new())
        }
        Progress::Done { selects_nothing: true, .. } => {
            let text = format!(
                "{key} selects nothing, so it gives no routes; `serviceroute explain` on a workload says why"
            );
            match args.require_routes {
                true => (Exit::No, BAD, text, Vec::new()),
                false => (Exit::Yes, DOUBTFUL, format!("warning: {text}"), Vec::new()),
            }
        }
        Progress::Done { nodes, .. } => (
            Exit::Yes,
            GOOD,
            format!("{key} is installed on every node that needs it ({nodes})"),
            Vec::new(),
        ),
        Progress::Refused(causes) => {
            (Exit::No, BAD, format!("{key} does not serve all its consumers:"), causes)
        }
        Progress::Waiting(nodes) => (Exit::No, BAD, format!("timed out waiting for {key}:"), nodes),
    };
    print(answer, style, &headline, details)
}

fn print(answer: Exit, style: Style, headline: &str, details: Vec<String>) -> anyhow::Result<Exit> {
    let mut lines = Table::new(&[]);
    lines.row(style, [&headline]);
    cut_short(details).for_each(|detail| lines.row(PLAIN, [&format!("  {detail}")]));
    print_tables(&[lines], "").map(|()| answer)
}
