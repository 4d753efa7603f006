//! `serviceroute lookup`

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::ensure;

use super::Exit;
use super::options::{Cluster, duration, ip_address, namespace, qualify, socket_address};
use super::output::{BAD, DOUBTFUL, Format, PLAIN, Table, print_json, print_tables};
use crate::lookup::http::vpc_identity;
use crate::lookup::settings::{POD_NAME_RULE, SERVICE_ENTRY_NAME_RULE};
use crate::lookup::{Answer, Lookups, NameRule, Query, Settings, Source};

#[derive(clap::Args)]
pub struct Args {
    /// What to look up
    #[arg(required = true, value_name = "ADDRESS|NAMESPACE/POD")]
    keys: Vec<String>,
    /// Take the addresses for a tenant's, in the VPC with this status.vpc
    #[arg(long, value_name = "IDENTITY", value_parser = vpc_identity)]
    vpc: Option<String>,
    /// The namespace of pods that are given by name alone
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    /// How long to wait for the API server, in all
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = duration)]
    timeout: Duration,
    /// The format to print
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    output: Format,
    #[command(flatten)]
    matching: Matching,
}

/// The flags that `lookup-server` has too.
#[derive(clap::Args)]
pub struct Matching {
    /// Gives a pod its displayName
    #[arg(long, env = "SERVICEROUTE_POD_NAME_RULE", default_value = POD_NAME_RULE, value_name = "RULE")]
    pod_name_rule: NameRule,
    /// Gives a ServiceEntry its displayName
    #[arg(long, env = "SERVICEROUTE_SERVICE_ENTRY_NAME_RULE", default_value = SERVICE_ENTRY_NAME_RULE, value_name = "RULE")]
    service_entry_name_rule: NameRule,
    /// A namespace whose ServiceEntries never match; repeatable, or separated by commas
    #[arg(long, env = "SERVICEROUTE_IGNORE_SERVICE_ENTRY_NAMESPACE", value_delimiter = ',', value_name = "NAME", value_parser = namespace)]
    ignore_service_entry_namespace: Vec<String>,
    /// The DNS server for ServiceEntries' hosts [default: the system's]
    #[arg(long, env = "SERVICEROUTE_DNS_SERVER", value_name = "ADDR", value_parser = socket_address)]
    dns_server: Option<SocketAddr>,
}

impl From<Matching> for Settings {
    fn from(flags: Matching) -> Self {
        Self {
            pod_name_rule: flags.pod_name_rule,
            service_entry_name_rule: flags.service_entry_name_rule,
            ignored_service_entry_namespaces: flags.ignore_service_entry_namespace,
            dns_server: flags.dns_server,
            ..Self::default()
        }
    }
}

pub async fn run(args: Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let client = cluster.connect().await?;
    let namespace = args.namespace.as_deref().unwrap_or(client.default_namespace());
    let queries = args.keys.iter().map(|key| query(key, args.vpc.as_deref(), namespace));
    let queries = queries.collect::<anyhow::Result<Vec<_>>>()?;
    let settings = Settings {
        source: Source::OnDemand,
        batch_timeout: args.timeout,
        read_queue: queries.len(),
        ..args.matching.into()
    };
    let answers = Lookups::start(client, settings)?.resolve(&queries).await;
    match args.output {
        Format::Json => print_json(&answers)?,
        Format::Table => print_tables(&[table(&args.keys, &answers)], "")?,
    }
    ensure!(
        !answers.contains(&Answer::Unknown),
        "some answers are unknown, since a read failed or outlasted --timeout"
    );
    Ok(if answers.contains(&Answer::NotFound) { Exit::No } else { Exit::Yes })
}

fn query(key: &str, vpc: Option<&str>, namespace: &str) -> anyhow::Result<Query> {
    let is_meant_as_address =
        key.contains(':') || key.chars().all(|c| c.is_ascii_digit() || c == '.');
    if !is_meant_as_address {
        return qualify(key, namespace).map(Query::Pod);
    }
    let address = ip_address(key).map_err(|expected| anyhow::anyhow!("{key:?}: {expected}"))?;
    Ok(vpc.map_or(Query::Address(address), |vpc| Query::TenantAddress(vpc.into(), address)))
}

fn table(keys: &[String], answers: &[Answer]) -> Table {
    let mut table =
        Table::new(&["KEY", "STATE", "KIND", "OBJECT", "WORKLOAD", "SERVICE", "DISPLAY NAME"]);
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    for (key, answer) in keys.iter().zip(answers) {
        match answer {
            Answer::NotFound => table.row(DOUBTFUL, [key, &"NotFound"]),
            Answer::Unknown => table.row(BAD, [key, &"Unknown"]),
            Answer::Found(identity) => {
                let object = crate::model::Key::new(
                    identity.namespace.as_deref().unwrap_or_default(),
                    &identity.name,
                );
                let workload = or_dash(
                    identity
                        .workload
                        .as_ref()
                        .map(|owner| format!("{}/{}", owner.kind, owner.name)),
                );
                let service = or_dash(identity.service.as_ref().map(ToString::to_string));
                table.row(
                    PLAIN,
                    [
                        key,
                        &"Found",
                        &identity.kind,
                        &object,
                        &workload,
                        &service,
                        &or_dash(identity.display_name.clone()),
                    ],
                );
            }
        }
    }
    table
}
