//! The one definition of every map's keys and values. `bpf/layout.h` is generated from this file.
//!
//! `Pod` refuses a struct with implicit padding, so C and Rust cannot lay one out differently.

use std::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

/// Names the directory of pinned maps. Raise it whenever their layout or meaning changes.
pub const VERSION: u32 = 4;

macro_rules! layout {
    (
        $($(#[doc = $const_doc:literal])* const $constant:ident: $const_type:ty = $value:expr;)*
        enum Outcome { $($(#[doc = $variant_doc:literal])* $variant:ident,)* }
        $($(#[doc = $doc:literal])* struct $name:ident {
            $($(#[doc = $field_doc:literal])* $field:ident: $type:ty,)*
        })*
    ) => {
        $($(#[doc = $const_doc])* #[allow(dead_code, reason = "some are for the C side alone")]
        pub const $constant: $const_type = $value;)*

        /// What became of a packet.
        #[derive(Clone, Copy, Debug, PartialEq, strum::EnumIter, strum::IntoStaticStr)]
        #[strum(serialize_all = "snake_case")]
        pub enum Outcome { $($(#[doc = $variant_doc])* $variant,)* }

        $(
            $(#[doc = $doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[doc = $field_doc])* pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    Self::zeroed()
                }
            }

            // SAFETY: `bytemuck::Pod` has checked that any bytes are a valid value.
            unsafe impl aya::Pod for $name {}
        )*

        #[cfg(test)]
        pub(super) fn header() -> super::c_header::Header {
            let mut header = super::c_header::Header::default();
            $(header.constant(&[$($const_doc),*], stringify!($constant), $constant as u64);)*
            header.outcomes(&[$((&[$($variant_doc),*], Outcome::$variant.into())),*]);
            $(header.structure(&[$($doc),*], stringify!($name), size_of::<$name>(), &[
                $((&[$($field_doc),*], stringify!($field), stringify!($type))),*
            ]);)*
            header
        }
    };
}

layout! {
const MAX_INTERFACES: u32 = 65_536;
const MAX_SETS: u32 = 65_536;
/// In all sets together.
const MAX_MEMBERS: u32 = 131_072;
const MAX_NODES: u32 = 16_384;
const MAX_ENCLOSURES: u32 = 8_192;
/// With flows on one node. Those of any more are weighed by their consumers alone.
const MAX_TENANTS: u32 = 16_384;
/// Of a map that grows.
const FIRST_CAPACITY: u32 = 1_024;
const BYSTANDER_PLACES: u32 = 4_096;
const SLOTS_PER_BLOCK: usize = 8;
const RANKS: usize = crate::model::RANKS;
const TUNNEL_KEYS: usize = 4;
/// How long an open TCP connection may be silent before its port may go to someone else.
const CONNECTION_IDLE_NS: u64 = 24 * 3_600 * 1_000_000_000;
/// The same for UDP, and for TCP that is unanswered or closed.
const FLOW_IDLE_NS: u64 = 60 * 1_000_000_000;

/// A hop without any of these three marks is a local interface's ID. This one is a grant.
const FABRIC_HOP: u64 = 1 << 63;
/// A producer's ID, at the other end of the tunnel.
const TUNNEL_PRODUCER_HOP: u64 = 1 << 62;
/// Another node's consumers of one of this node's producers.
const TUNNEL_CONSUMER_HOP: u64 = 1 << 61;

const GUARD_DIALLED: u64 = 0;
const GUARD_SERVED: u64 = 1;
/// Not a guard but its exception: an address that the hop may send requests from.
const GUARD_SOURCE: u64 = 2;
/// Nor is this: where another node may open flows to the producer whose ID is the hop. The protocol
/// and the port, in network order, take the next 8 and 16 bits.
const GUARD_ENTRANCE: u64 = 3;
/// Nor this: a TCP port of the hop, placed likewise, that takes only connections that name their caller.
const GUARD_RESERVED: u64 = 4;
/// A guard's value.
const GUARD_ARMED: u8 = 1;
/// The routes at its address are still going in, so it drops without telling the consumer.
const GUARD_SILENT: u8 = 2;

/// The destination is the member's own address and port, rather than the route's service.
const ROUTE_TO_MEMBER: u32 = 1;
const ROUTE_PICKS_EACH_DATAGRAM: u32 = 2;
const ROUTE_CHECKS_SOURCE: u32 = 4;
/// Without a producer the packet is passed on, since the address is not ours alone.
const ROUTE_FALLS_THROUGH: u32 = 8;
/// It is one piece of a rule for a prefix or a range, and its `service` starts with that rule's ID.
const ROUTE_IS_PIECE: u32 = 16;
/// Its TCP connections begin with a PROXY protocol header.
const ROUTE_NAMES_CALLER: u32 = 32;
/// The bits from this one up are the seconds for which a consumer keeps its producer.
const ROUTE_AFFINITY_SHIFT: u32 = 8;
/// The low bits of an account tell a tenant's consumers apart. The rest stand for the tenant.
const ACCOUNT_CONSUMER_BITS: u32 = 12;
/// The bit of a packet's mark that lets it through the fence. Neither kube-proxy nor the common CNIs test it.
const VOUCHED_MARK: u32 = 0x1000;

/// All of the workload's guards are in, so whatever they let pass may cross the fence.
const INTERFACE_VOUCHED: u8 = 1;
const INTERFACE_CONFINED: u8 = 2;
/// Its workload has a reserved port.
const INTERFACE_RESERVES: u8 = 4;
/// No route has ever led from it or to it, so it has no guard and no flow.
const INTERFACE_UNCONCERNED: u8 = 8;
/// A span's kind, if it is a prefix and has no ports. The others have their route's `bits`.
const SPAN_IPV4_PREFIX: u8 = 254;
const SPAN_IPV6_PREFIX: u8 = 255;
/// The bits of a span ahead of its address.
const SPAN_HEAD_BITS: u32 = 40;
/// Five TLVs of the longest names that Kubernetes allows.
const MAX_CALLER: usize = 896;
const GATE_PORT: u16 = crate::model::gate::PORT;
const GATE_IPV4: u32 = crate::model::gate::IPV4.to_bits();

/// The low bits of a VXLAN network identifier. The rest are a key's tag.
const TUNNEL_KIND_BITS: u32 = 2;
const TUNNEL_REQUEST: u32 = 0;
const TUNNEL_REPLY: u32 = 1;
const TUNNEL_PING: u32 = 2;
/// With a cause in place of the account, it is a request that comes back undelivered.
const TUNNEL_PONG: u32 = 3;
/// The IDs of the WireGuard devices start here, below those that are drawn at random.
const FIRST_WIREGUARD_ID: u32 = 1;
const WIREGUARD_DEVICES: usize = 2;

enum Outcome {
    /// Not ours: handed on untouched.
    Passed,
    Request,
    Reply,
    /// Answered with an ICMP error.
    TooBig,
    /// A later fragment or an ICMP error, which gets no answer.
    TooBigUnanswered,
    /// To an address that is ours for this consumer, but on no route of its.
    NotAllowed,
    /// From a service's address, or about it, but part of no flow.
    NoFlow,
    /// Its flow has lost its route or its producer.
    Withdrawn,
    /// Its route's deadline has passed.
    Expired,
    /// Wrapped, but not as a route here expects.
    BadGrant,
    NoInterface,
    FlowsFull,
    /// The kernel could not rewrite or redirect it.
    Failed,
    /// No producer of its route takes new flows.
    NoProducer,
    /// From an address that is not the consumer's.
    BadSource,
    /// From the tunnel, without the cluster's token.
    BadToken,
    RateLimited,
    /// Cut in two, and each piece is counted again.
    Split,
    /// One node asking whether another is alive, or the answer.
    PeerCheck,
    /// For the tunnel, but from a pod, from no known node, or in the clear from a node that has a key.
    BadSender,
    /// Another node could not deliver it, so it is offered to the other producers.
    Returned,
    /// From a confined pod, and neither on a route nor an answer.
    Confined,
    /// A confined pod's gate asking whether it is, and being told so.
    Gate,
}

/// In network order. IPv4 addresses are held IPv4-mapped.
struct Address {
    words: [u32; 4],
}

/// What the cluster's secret comes to. Times are nanoseconds on the boot clock throughout.
struct TunnelKey {
    mask: u64,
    send_from: u64,
    accept_until: u64,
    tag: u32,
    padding: u32,
}

struct Settings {
    /// The ID of the fabric interface to send on.
    uplink: u32,
    /// The ID of the VXLAN device.
    tunnel: u32,
    /// Only the last release's programs read this, and `padding`.
    tunnel_mtu: u32,
    max_flows: u32,
    max_consumer_flows: u32,
    /// The programs of another layout still have the traffic.
    is_dormant: u32,
    padding: u32,
    /// Someone reads `events`.
    is_observed: u32,
    keys: [TunnelKey; TUNNEL_KEYS],
}

struct Interface {
    /// Random, and never given to another device.
    id: u32,
    mtu: u32,
    /// For a port of a bridge, the ID that stands for that bridge in `devices`. Otherwise 0.
    bridge: u32,
    /// A workload's, as opposed to the fabric's or the tunnel.
    is_workloads: u8,
    standing: u8,
    /// A veth into another namespace, which takes packets directly and of any size.
    has_peer: u16,
    /// The workload that was last bound to it.
    workload: u64,
}

/// What the programs know of an interface that is confined or has a reserved port.
struct Enclosure {
    /// Until then, a datagram that comes in may answer one that the pod sent before it was confined.
    wary_until: u64,
    account: u32,
    mac: [u8; 6],
    padding: [u8; 6],
}

/// One of this node's workloads.
struct Workload {
    id: u64,
    interface: u32,
    /// The ID of the namespace that holds its sockets.
    namespace: u32,
    sid: Address,
    /// For IPv6 and for IPv4. Where it has none, the next hop is the packet's destination.
    next_hops: [Address; 2],
    mac: [u8; 6],
    /// By family: the next hop is known to be the veth's other end, which has that MAC.
    is_direct: [u8; 2],
}

struct Node {
    address: Address,
    /// When it last answered a ping.
    answered: u64,
    /// Until then, new flows avoid it.
    silent_until: u64,
}

/// How packets get to another node.
struct Way {
    /// The first bytes of this node's public key and of the other's.
    own_key: u64,
    key: u64,
    /// The ID of a WireGuard device, or 0 for VXLAN.
    device: u32,
    /// The largest packet that fits inside.
    mtu: u32,
}

/// A node, by the address at which the tunnel reaches it.
struct Peer {
    address: Address,
    /// This node's, if it is known.
    own_address: Address,
    way: Way,
    /// It is used until `switch_at`, which gives the other node time to learn of `way`.
    former_way: Way,
    switch_at: u64,
    /// Its VXLAN packets are taken until then.
    clear_until: u64,
}

/// A producer on another node that has returned a request.
struct Shun {
    until: u64,
    cause: u64,
}

/// Ports are in network order throughout.
struct RouteKey {
    /// The hop that requests come from.
    origin: u64,
    address: Address,
    port: u16,
    protocol: u8,
    /// 0 for one address and one port. Otherwise one more than the length of the address's prefix.
    bits: u8,
    last_port: u16,
    padding: u16,
}

/// A prefix, or an aligned block of ports under one. It leads to the key of a route.
struct Span {
    /// How many bits of the rest count.
    length: u32,
    origin: u32,
    kind: u8,
    address: [u8; 16],
    protocol: u8,
    port: u16,
}

/// The TLVs of a route's PROXY protocol header.
struct Caller {
    /// Stays the same while TLVs are only added.
    stamp: u32,
    length: u32,
    bytes: [u8; MAX_CALLER],
}

struct Route {
    key: RouteKey,
    /// Stays the same for as long as the route's flows may.
    id: u64,
    consumer: u64,
    deadline: u64,
    /// The set that new flows pick from, unless `producer` is given.
    picks: u64,
    /// The set of those that may keep their flows. With 0, any of this node's will do.
    pool: u64,
    producer: u64,
    /// The hop that stands for `producer`, if that is across the fabric.
    grant: u64,
    /// Routes with the same bucket share one limit on new flows. Its high half is their account.
    bucket: u64,
    /// How many new flows a second that is, or 0 for any number.
    rate: u32,
    flags: u32,
    service: Address,
    /// The consumer's, if that is across the fabric.
    consumer_sid: Address,
}

/// How many members of each rank take new flows.
struct Set {
    counts: [u32; RANKS],
}

/// A place among a set's members of one rank.
struct PickKey {
    set: u64,
    rank: u32,
    index: u32,
}

struct MemberKey {
    set: u64,
    workload: u64,
}

struct Member {
    /// 0 for this node.
    node: u64,
    /// A pod's own address, or an attachment's SID.
    address: Address,
    port: u16,
    /// `RANKS` for one that takes no new flows.
    rank: u16,
    /// It keeps its UDP sockets.
    is_serving: u32,
}

/// The producer of a route's last new flow, and when that was.
struct Affinity {
    producer: u64,
    used: u64,
}

struct PortKey {
    interface: u32,
    port: u16,
    protocol: u8,
    is_ipv4: u8,
}

/// An address that a hop dials or serves, where stray packets are dropped.
struct Guard {
    hop: u64,
    address: Address,
    role: u64,
}

struct Counters {
    requests: u64,
    replies: u64,
    drops: u64,
    flows: u64,
    /// Of payload, by direction.
    bytes: [u64; 2],
}

/// A flow as one of its two ends sees it.
struct Tuple {
    hop: u64,
    service: Address,
    client: Address,
    service_port: u16,
    client_port: u16,
    protocol: u8,
    padding: [u8; 3],
}

/// With its key, it just fills one of the kernel's 256-byte allocations. Each pair of fields is
/// by direction, so that the two directions never write the same one.
struct Flow {
    dialled: Tuple,
    served: Tuple,
    /// 0 for a consumer behind the tunnel, and for an inbound flow. See `inbound.h`.
    route: u64,
    /// For an inbound flow, until when the pod may answer.
    producer: u64,
    /// 0 once it is being deleted.
    last_seen: u64,
    /// The MAC addresses for a local consumer, or the node of one behind the tunnel. In a flow into
    /// the tunnel, the ID of the producer's node follows the consumer's own MAC.
    return_to: Address,
    /// Whose quota it counts against.
    account: u32,
    /// The last acknowledgment number, by which a reset is judged.
    acknowledged: [u32; 2],
    /// Counted up to 255.
    packets: [u8; 2],
    /// The TCP flags FIN and RST.
    ended: [u8; 2],
}

/// More of a local consumer's flow, kept only if it names its caller or someone observes.
struct Details {
    opened: u64,
    consumer: u64,
    /// Of payload since it was last reported, by direction.
    bytes: [u64; 2],
    /// One word, so that it changes as a whole. See `handshake.h`.
    handshake: u64,
    /// Of the `Caller` when the handshake began.
    stamp: u32,
    caller_length: u16,
    is_reported: u16,
}

/// A place on the ring that room for new flows is found on.
struct Slot {
    is_locked: u64,
    served: Tuple,
}

/// Slots share a map entry, because each entry that a map could hold costs memory from the start.
struct Block {
    slots: [Slot; SLOTS_PER_BLOCK],
}

struct Ring {
    size: u32,
    hand: u32,
    /// The sweeper's own hand.
    swept: u32,
    flows: u32,
    padding: u32,
    lost_events: u32,
}

struct FragmentKey {
    hop: u64,
    source: Address,
    destination: Address,
    id: u32,
    protocol: u32,
}

struct Fragment {
    served: Tuple,
    route: u64,
    expiry: u64,
    new_id: u32,
    direction: u32,
}

/// A flow that opened, with the outcome `Request`, or that closed, with `Reply`, or a packet that was dropped.
struct Event {
    time: u64,
    /// Its hop is where the consumer is, or else where the packet came from.
    tuple: Tuple,
    /// Each of these is 0 where it is not known.
    consumer: u64,
    producer: u64,
    bytes: [u64; 2],
    duration: u64,
    outcome: u32,
    /// The client's port as the producer sees it.
    seen_port: u16,
    padding: u16,
}

}

impl From<Ipv6Addr> for Address {
    fn from(address: Ipv6Addr) -> Self {
        bytemuck::cast(address.octets())
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().into(),
            IpAddr::V6(address) => address.into(),
        }
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(address)).to_canonical()
    }
}
