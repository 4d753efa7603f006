//! The one definition of every map's keys and values. `bpf/layout.h` is generated from this file.
//!
//! `Pod` refuses a struct with implicit padding, so C and Rust cannot lay one out differently.

use std::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

/// Names the directory of pinned maps. Raise it whenever their layout or meaning changes.
pub const VERSION: u32 = 2;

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
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[doc = $field_doc])* pub $field: $type,)* }

            // SAFETY: `bytemuck::Pod` has checked that any bytes are a valid value.
            unsafe impl aya::Pod for $name {}
        )*

        #[cfg(test)]
        pub(super) fn header() -> super::header::Header {
            let mut header = super::header::Header::default();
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
    const MAX_MEMBERS: usize = crate::cell::PRODUCERS_PER_NODE;
    const MAX_INTERFACES: u32 = 65_536;
    const MAX_FLOWS: u32 = 524_288;
    const MAX_FRAGMENTS: u32 = 8_192;
    /// For each protocol. Past it, a consumer's new flows displace its own idlest.
    const FLOWS_PER_CONSUMER: u32 = 4_096;
    /// How long an open TCP connection may be silent before its port may go to someone else.
    const CONNECTION_IDLE_NS: u64 = 24 * 3_600 * 1_000_000_000;
    /// The same for UDP, and for TCP that is unanswered or closed.
    const FLOW_IDLE_NS: u64 = 60 * 1_000_000_000;
    /// Marks a hop as a 48-bit grant rather than a local interface's ID.
    const REMOTE_HOP: u64 = 1 << 63;
    const GUARD_DIALLED: u64 = 0;
    const GUARD_SERVED: u64 = 1;
    const FLOW_ANSWERED: u16 = 1;
    const FLOW_CONSUMER_DONE: u16 = 2;
    const FLOW_PRODUCER_DONE: u16 = 4;
    const FLOW_CLOSED: u16 = FLOW_CONSUMER_DONE | FLOW_PRODUCER_DONE;

    enum Outcome {
        /// Not ours: handed on untouched.
        Passed,
        Request,
        Reply,
        /// Answered with an ICMP error.
        TooBig,
        /// A later fragment or an ICMP error, which gets no answer.
        TooBigUnanswered,
        /// Another port or protocol on an address that the consumer has a route to.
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
    }

    /// In network order. IPv4 addresses are held IPv4-mapped.
    struct Address {
        words: [u32; 4],
    }

    struct Interface {
        /// Random, and never given to another device.
        id: u32,
        mtu: u32,
        /// For a port of a bridge, the ID that stands for that bridge in `devices`. Otherwise 0.
        bridge: u32,
        /// For the next agent, which may have other fabric interfaces.
        is_fabric: u32,
    }

    /// Ports are in network order throughout.
    struct RouteKey {
        /// The hop that requests come from.
        origin: u64,
        address: Address,
        port: u16,
        protocol: u8,
        padding: [u8; 5],
    }

    struct Member {
        hop: u64,
        next_hop: Address,
    }

    struct Route {
        key: RouteKey,
        /// Stays the same for as long as the route's flows may.
        id: u64,
        /// The consumer whose quota the flows count against.
        account: u64,
        /// Nanoseconds on the boot clock.
        deadline: u64,
        service: Address,
        own_sid: Address,
        peer_sid: Address,
        member_count: u32,
        /// The first so many members take new flows. The rest drain.
        active_count: u32,
        members: [Member; MAX_MEMBERS],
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
    }

    /// A flow as its producer sees it.
    struct FlowKey {
        hop: u64,
        service: Address,
        client: Address,
        service_port: u16,
        client_port: u16,
        protocol: u8,
        padding: [u8; 3],
    }

    struct Flow {
        route_key: RouteKey,
        route: u64,
        account: u64,
        last_seen: u64,
        /// The port that the consumer sent from.
        client_port: u16,
        state: u16,
        return_macs: [u8; 12],
    }

    /// A flow as its consumer sees it.
    struct ChoiceKey {
        route: u64,
        hop: u64,
        client: Address,
        client_port: u16,
        padding: [u8; 6],
    }

    struct Choice {
        hop: u64,
        /// The port that the producer sees.
        client_port: u16,
        padding: [u8; 6],
    }

    struct SlotKey {
        account: u64,
        protocol: u32,
        index: u32,
    }

    struct FragmentKey {
        hop: u64,
        source: Address,
        destination: Address,
        id: u32,
        protocol: u32,
    }

    struct Fragment {
        flow_key: FlowKey,
        route: u64,
        expiry: u64,
        new_id: u32,
        direction: u32,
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
