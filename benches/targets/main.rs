//! Every performance target, against its baseline from the same run.
//!
//! `cargo bench --bench targets -- [--quick] [GROUP]...`, as root. docs/performance.md has the method.

mod api_server;
mod cell;
mod chart;
mod churn;
mod encrypted;
mod events;
mod failover;
mod first_answer;
mod flows;
mod gateway;
mod kube_proxy;
mod large_cluster;
mod live;
mod lookups;
mod packets;
mod pods;
mod repairs;
mod replayed;
mod report;
mod site;
mod stalls;
mod writes;

use std::path::Path;
use std::process::{Command, ExitCode};

use clap::{Parser, ValueEnum};
use serde_json::Value;

use report::Report;

const BINARY: &str = env!("CARGO_BIN_EXE_serviceroute");

#[derive(Parser)]
struct Arguments {
    /// The groups to run [default: all]
    groups: Vec<Group>,
    /// Fewer samples, and by default only the groups that take seconds
    #[arg(long)]
    quick: bool,
    /// cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
    #[arg(long, hide = true)]
    child: Option<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Group {
    Small,
    Large,
    Stalls,
    Replayed,
    Writes,
    Pods,
    Cluster,
    Rolling,
    Agents,
    Flows,
    Failover,
    Repairs,
    Events,
    KubeProxy,
    Packets,
    Encrypted,
    Lookups,
}

fn main() -> ExitCode {
    let Arguments { mut groups, quick, child, .. } = Arguments::parse();
    if let Some(job) = child {
        match job.split_once(':').unwrap() {
            ("lookups", pods) => println!("{}", lookups::in_process(pods.parse().unwrap())),
            ("encrypted", "host") => println!("{}", encrypted::on_the_host()),
            ("encrypted", _) => println!("{}", encrypted::in_the_guest()),
            ("plan", format) => println!("{}", replayed::plan_from_a_file(format)),
            (_, name) => println!("{}", replayed::in_process(name)),
        }
        return ExitCode::SUCCESS;
    }
    // A slow disk under etcd would raise the floor, and so flatter us.
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("TMPDIR", "/dev/shm") };
    assert!(lab::can_isolate(), "the benchmarks need root");
    if groups.is_empty() {
        groups = if quick {
            vec![Group::Small, Group::Replayed]
        } else {
            Group::value_variants().into()
        };
    }
    let mut report = Report::new(quick);
    for group in groups {
        let run = match group {
            Group::Small => live::small,
            Group::Large => live::large,
            Group::Stalls => stalls::run,
            Group::Replayed => replayed::run,
            Group::Writes => writes::run,
            Group::Pods => pods::run,
            Group::Cluster => large_cluster::run,
            Group::Rolling => large_cluster::rolling_restart,
            Group::Agents => api_server::run,
            Group::Encrypted => encrypted::run,
            Group::Events => events::run,
            Group::Flows => flows::run,
            Group::Failover => failover::run,
            Group::Repairs => repairs::run,
            Group::KubeProxy => kube_proxy::run,
            Group::Packets => packets::run,
            Group::Lookups => lookups::run,
        };
        report.progress(&format!("group {group:?}"));
        // A lab takes its thread into namespaces of its own.
        if std::thread::scope(|scope| scope.spawn(|| run(&mut report)).join()).is_err() {
            report.row(
                &format!("The rest of group {group:?}"),
                "to run",
                "it failed".into(),
                Some(false),
            );
        }
    }
    report.finish(Path::new(env!("CARGO_TARGET_TMPDIR")))
}

/// Runs a job in a process of its own, so that its memory can be measured.
fn child(job: &str) -> Value {
    let mut command = Command::new(std::env::current_exe().unwrap());
    serde_json::from_str(&lab::run(command.args(["--child", job]).env_remove("TMPDIR"))).unwrap()
}
