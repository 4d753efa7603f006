//! A program that uses every public item of the last release. `.ci/install-release` compiles it
//! against that release, so it cannot drift.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serviceroute::lookup::{
    Answer, Identity, Kind, Lookups, NameRule, ParseRuleError, Query, Settings, Source, StartError,
    Workload,
};
use serviceroute::{
    Installation, Key, ManifestError, Packets, ParseKeyError, Plan, PlannedProducer, PlannedRoute,
    PolicyPlan, Protocol, Reason, RouteKind, Snapshot, Unserved, UnservedReason,
};

/// Compiles only if the type has these traits.
macro_rules! implements {
    ($($type:ty),+: $($bound:tt)+) => {{
        fn check<T: $($bound)+>() {}
        $(check::<$type>();)+
    }};
}

/// Compiles only if the type has these fields, of these types.
macro_rules! fields {
    ($type:ty { $($field:ident: $of:ty),+ $(,)? }) => {
        $(let _: fn($type) -> $of = |it| it.$field;)+
    };
}

const _: fn() = || {
    implements!(Plan, PolicyPlan, PlannedRoute, PlannedProducer, Installation, Packets, Unserved, Answer, Identity, Workload:
        Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync);
    implements!(Reason, RouteKind, UnservedReason, Protocol, Kind: Copy + Debug + Display + Eq + Serialize + DeserializeOwned);
    implements!(Reason, RouteKind, UnservedReason, Protocol, Key, Query: Clone + Eq + Hash);
    implements!(Key, RouteKind, Protocol: Ord);
    implements!(Key: Debug + Display + Serialize + DeserializeOwned + Send + Sync);
    implements!(Source: Copy + Debug + Display + Eq + std::str::FromStr);
    implements!(Snapshot, Settings, Packets: Clone + Default + Send + Sync);
    implements!(Lookups, NameRule: Clone + Send + Sync);
    implements!(ManifestError, ParseKeyError, ParseRuleError, StartError: Error + Send + Sync + 'static);

    fields!(Plan { policies: Vec<PolicyPlan> });
    fields!(PolicyPlan {
        policy: Key, accepted: bool, reason: Reason, message: String, conflicts_with: Vec<Key>,
        routes: Vec<PlannedRoute>, unserved: Vec<Unserved>,
    });
    fields!(PlannedRoute {
        node: String, kind: RouteKind, consumer: Key, frontend: IpAddr, service: IpAddr, protocol: Protocol, port: u16,
        producers: Vec<PlannedProducer>, peer_sid: Option<Ipv6Addr>, valid_until: Option<Timestamp>,
        installation: Option<Installation>,
    });
    fields!(PlannedProducer { attachment: Key, draining: bool });
    fields!(Installation { installed: bool, why: Option<String>, packets: Option<Packets> });
    fields!(Packets { requests: u64, replies: u64, drops: u64 });
    fields!(Unserved { consumer: Key, reason: UnservedReason });
    fields!(Workload { kind: String, name: String });
    fields!(Identity {
        kind: Kind, namespace: Option<String>, name: String, display_name: Option<String>,
        labels: Option<BTreeMap<String, String>>, node: Option<String>, workload: Option<Workload>, service: Option<Key>,
    });
    fields!(Settings {
        source: Source, pod_name_rule: NameRule, service_entry_name_rule: NameRule,
        ignored_service_entry_namespaces: Vec<String>, dns_server: Option<SocketAddr>, batch_timeout: Duration,
        deleted_grace: Duration, refresh_after: Duration, retry_not_found_after: Duration, cache_time: Duration,
        waiting_cache_time: Option<Duration>, cache_size: u64, read_queue: usize,
    });

    use Reason::*;
    let _ = [
        EndpointNotFound,
        EndpointDeleting,
        InvalidConsumerVpc,
        InvalidAuthorization,
        Invalid,
        ConflictingPolicies,
        Accepted,
    ];
    let _ = [
        RouteKind::Local,
        RouteKind::LocalSet,
        RouteKind::RemoteConsumer,
        RouteKind::RemoteProducer,
    ];
    let _ = [UnservedReason::NoProducer, UnservedReason::SidUnavailable];
    let _ = [Kind::ServiceEntry, Kind::Node, Kind::Service, Kind::Pod, Kind::VpcAttachment];
    let _ = [Source::Watch, Source::OnDemand];
    // A program may match these two without a wildcard.
    let _ = |(Protocol::Tcp | Protocol::Udp): Protocol| ();
    let _ = |(Answer::Found(_) | Answer::NotFound | Answer::Unknown): Answer| ();

    let _ = async |client: kube::Client, address: IpAddr| -> Result<_, Box<dyn Error>> {
        let _: Result<NameRule, ParseRuleError> = "${pod.metadata.name}".parse();
        let lookups: Result<Lookups, StartError> = Lookups::start(client, Settings::default());
        let lookups = lookups?;
        let queries = [
            Query::Address(address),
            Query::TenantAddress(String::new(), address),
            Query::Pod("a/b".parse()?),
        ];
        let answers: (Answer, Vec<Answer>) =
            (lookups.get(&queries[0]), lookups.resolve(&queries).await);
        Ok::<(_, bool, String), _>((answers, lookups.is_ready(), lookups.metrics()))
    };
};

#[test]
fn a_program_of_the_last_release_plans_a_cell() -> Result<(), ManifestError> {
    let mut snapshot =
        Snapshot::new().with_default_namespace("shop").with_bgp_namespace("galactic-system");
    snapshot.add_path(Path::new("examples/dns-cell.yaml"))?;
    snapshot.add_manifests("nothing", &b""[..])?;
    let plan = snapshot.plan(Timestamp::UNIX_EPOCH);
    assert!(
        plan.policies.iter().any(|it| it.policy.namespace() == "shop" && !it.routes.is_empty())
    );
    assert_eq!(Key::new("shop", "dns").name(), "dns");
    Ok(())
}
