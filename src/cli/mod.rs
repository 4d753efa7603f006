//! The command line. Each command has a file of its own.

mod admin;
mod cleanup;
mod cluster;
mod crds;
mod diff;
mod explain;
mod explain_pod;
#[cfg(test)]
mod flags_page;
mod gate;
mod lookup;
mod lookup_server;
mod mermaid;
mod observe;
mod options;
mod output;
mod plan;
mod routes;
mod run;
mod status;
mod token_file;
mod wait;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use output::{BAD, print};
use tokio::runtime::Builder;
use tracing_subscriber::EnvFilter;

/// Private routes from isolated workloads to shared services
#[derive(Parser)]
#[command(
    name = "serviceroute",
    version,
    after_help = "Exit status: 0 success, 1 a negative answer, 2 an error or bad usage."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster: options::Cluster,
}

#[derive(Subcommand)]
enum Command {
    /// Run the node agent
    Run(run::Args),
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Show whether every agent, tunnel and route is in order
    Status(status::Args),
    /// Stream flows as they open and close, and packets as they drop
    Observe(observe::Args),
    /// Show every verdict and route, from files or from the cluster
    Plan(plan::Args),
    /// Show what applying files to the cluster would do to routes and verdicts
    Diff(diff::Args),
    /// Show a pod's or an attachment's routes, why it lacks others, and who may reach it
    Explain(explain::Args),
    /// Wait until a route or a policy is in force on every node, or gone, or until a pod has its routes
    Wait(wait::Args),
    /// Show the routes of one node's agent, with packet counts
    Routes(routes::Args),
    /// Wait until this pod is confined, as its first init container
    Gate,
    /// Remove everything that the agent left on this node, which lifts confinement
    Cleanup(cleanup::Args),
    /// Say which workload and service an address or a pod belongs to
    Lookup(lookup::Args),
    /// Serve lookups over HTTP, without ever waiting on the API server
    LookupServer(lookup_server::Args),
    /// Print a completion script
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

/// How a command that did its work ends.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Yes,
    No,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// The binary's entry point. It is not part of the library's interface.
pub fn main() -> ExitCode {
    // SAFETY: this is the first thing that the process does.
    unsafe { cluster::spell_out_no_proxy() };
    let program = std::env::args_os().next().map(std::path::PathBuf::from).unwrap_or_default();
    let is_plugin = program.file_stem().is_some_and(|stem| stem == "kubectl-serviceroute");
    let command =
        if is_plugin { Cli::command().bin_name("kubectl serviceroute") } else { Cli::command() };
    let cli = Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());

    let mut runtime = match cli.command {
        // A second thread answers while the first decodes a long list.
        Command::LookupServer(_) => Builder::new_multi_thread(),
        _ => Builder::new_current_thread(),
    };
    let runtime = runtime.worker_threads(2).enable_all().build();
    let result = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(dispatch(cli));
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(Exit::Yes) => ExitCode::SUCCESS,
        Ok(Exit::No) => ExitCode::from(1),
        Err(error) => {
            anstream::eprintln!("{BAD}error:{BAD:#} {}", output::as_text(&format!("{error:#}")));
            ExitCode::from(2)
        }
    }
}

async fn dispatch(Cli { command, cluster }: Cli) -> anyhow::Result<Exit> {
    match &command {
        Command::Run(args) => start_logging(args.log_format, "info"),
        Command::LookupServer(args) => start_logging(args.log_format, "info"),
        _ => start_logging(LogFormat::Text, "warn"),
    }
    match command {
        Command::Run(args) => run::run(args, &cluster).await,
        Command::Crds(args) => crds::run(&args),
        Command::Plan(args) => plan::run(args, &cluster).await,
        Command::Diff(args) => diff::run(args, &cluster).await,
        Command::Explain(args) => explain::run(args, &cluster).await,
        Command::Wait(args) => wait::run(args, &cluster).await,
        Command::Routes(args) => routes::run(args, &cluster).await,
        Command::Status(args) => status::run(args, &cluster).await,
        Command::Observe(args) => observe::run(args, &cluster).await,
        Command::Gate => gate::run().await,
        Command::Cleanup(args) => cleanup::run(args, &cluster).await,
        Command::Lookup(args) => lookup::run(args, &cluster).await,
        Command::LookupServer(args) => lookup_server::run(args, &cluster).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "serviceroute", &mut script);
            print(&String::from_utf8(script)?).map(|()| Exit::Yes)
        }
    }
}

fn start_logging(format: LogFormat, level: &str) {
    // The libraries log every failed request, which the product reports once and by its cause.
    let default = || {
        EnvFilter::new(format!(
            "{level},kube_client=off,kube_runtime=warn,netlink_packet_route=error,aya=warn"
        ))
    };
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| default()))
        .with_writer(io::stderr)
        .with_target(false);
    match format {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => {
            logs.json().flatten_event(true).with_current_span(false).with_span_list(false).init()
        }
    }
}
