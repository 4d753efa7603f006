//! Routes, the sets of producers that they lead to, and how workloads are reached.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Grant, Key, Name, NodeId, SetId, Target, TenantId, WorkloadId};

/// New flows go to the members of the lowest rank that has one in reach.
pub const RANKS: usize = 4;

/// A transport protocol.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

/// How a path crosses from one node to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Transport {
    /// Over the platform's fabric, with SIDs from its BGP objects
    #[default]
    Srv6,
    /// Through a tunnel between the Nodes' InternalIPs
    Vxlan,
}

/// One route on this node, however many objects grant it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouteId {
    pub consumer: WorkloadId,
    pub target: Target,
    /// For the producer's half of a path from another node.
    pub inbound: Option<Grant>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Route {
    /// Whose share it and its flows count against.
    pub tenant: TenantId,
    /// The consumer's packets to the address never reach the node's routing table.
    pub is_guarded: bool,
    pub access: Option<Access>,
    /// The producers on this node that answer from the service's address.
    pub hosts: Vec<Host>,
    /// A producer on this node to which other nodes may open flows at the target, through the tunnel.
    pub entrance: Option<WorkloadId>,
    /// The target's port of the consumer itself takes only connections that name their caller.
    pub is_reservation: bool,
}

impl Route {
    /// It guards its address, and leads nowhere.
    pub fn refusal(tenant: TenantId) -> Self {
        Self {
            tenant,
            is_guarded: true,
            access: None,
            hosts: Vec::new(),
            entrance: None,
            is_reservation: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Access {
    /// Open flows end when this or `service` changes.
    pub consumer_uid: Name,
    pub service: Service,
    pub pick: Pick,
    /// At a `Service::Address`, an open flow keeps its producer for as long as that is in this set. A
    /// `Service::Member` keeps its connections for as long as it exists.
    pub pool: SetId,
    pub valid_until: Option<Timestamp>,
    pub rate_limit: Option<RateLimit>,
    /// New flows go to the producer of the last, unless that began longer ago than this.
    pub affinity: Option<Duration>,
    /// The range that the target was cut from. Open flows go on however it is cut.
    pub rule: Option<Target>,
    /// Each TCP connection begins with a PROXY protocol header that says this.
    pub caller: Option<Box<Caller>>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Caller {
    pub pod: Key,
    pub uid: Name,
    pub route: Key,
    pub service_account: Option<Name>,
}

/// What a producer sees as the destination.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Service {
    Address(IpAddr),
    /// Its own address and port. The number tells one service from another.
    Member(u64),
}

/// Where new flows go.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Pick {
    Nobody,
    Among {
        set: SetId,
        for_each_datagram: bool,
    },
    /// A producer with this SID.
    AcrossFabric(WorkloadId, Grant, Ipv6Addr),
    ThroughTunnel(WorkloadId, NodeId),
    /// A producer on this node, for a consumer with this SID.
    FromFabric(WorkloadId, Ipv6Addr),
}

/// Routes with the same `bucket` draw on one allowance.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct RateLimit {
    pub bucket: u64,
    pub flows_per_second: NonZeroU32,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Host {
    pub workload: WorkloadId,
    pub address: IpAddr,
    /// The address is also its own, so not all traffic from it is ours.
    pub is_own: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Member {
    pub workload: WorkloadId,
    /// `None` is this node.
    pub node: Option<NodeId>,
    /// A pod's own address and port, or an attachment's SID.
    pub address: Option<SocketAddr>,
    /// Below `RANKS`. Without one it only keeps the flows that it has.
    pub rank: Option<u8>,
    /// It keeps the UDP sockets that it has.
    pub is_serving: bool,
}

/// How to reach one of this node's workloads.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Binding {
    pub place: Place,
    pub addresses: Box<[IpAddr]>,
    pub sid: Option<Ipv6Addr>,
    /// Its requests must come from one of `addresses`.
    pub checks_source: bool,
    /// Another ID that it produces under: a static pod's mirror has a UID of its own.
    pub alias: Option<WorkloadId>,
    /// Only a pod has one.
    pub enclosure: Option<Enclosure>,
}

/// What a pod may send and take by other ways than routes.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Enclosure {
    pub tenant: TenantId,
    /// While that is not known, it stays as it is.
    pub is_confined: Option<bool>,
    pub has_reservations: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Place {
    Interface(Name),
    /// Another workload names the interface too, so this one gets nothing through it.
    Contested(Name),
    /// The file of a pod's network namespace, as the runtime gave it.
    Sandbox(PathBuf),
    /// Whichever veth leads to the pod's addresses, unless it is newer than this, when the pod is
    /// last known to have had them.
    Unreported(Option<Timestamp>),
    /// Likewise, but only the veth that it has had. A terminating pod gets no new sandbox, so a new
    /// veth with its address is another's.
    Ending,
}

impl Place {
    pub fn is_pod(&self) -> bool {
        matches!(self, Self::Sandbox(_)) || self.is_unreported()
    }

    pub fn is_unreported(&self) -> bool {
        matches!(self, Self::Unreported(_) | Self::Ending)
    }
}
