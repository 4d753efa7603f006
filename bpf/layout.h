/* Generated from src/dataplane/kernel/layout.rs by `just bpf`. */
#pragma once

#include <linux/types.h>

#define MAX_INTERFACES 65536u
#define MAX_SETS 65536u
/* In all sets together. */
#define MAX_MEMBERS 131072u
#define MAX_NODES 16384u
#define MAX_ENCLOSURES 8192u
/* With flows on one node. Those of any more are weighed by their consumers alone. */
#define MAX_TENANTS 16384u
/* Of a map that grows. */
#define FIRST_CAPACITY 1024u
#define BYSTANDER_PLACES 4096u
#define SLOTS_PER_BLOCK 8u
#define RANKS 4u
#define TUNNEL_KEYS 4u
/* How long an open TCP connection may be silent before its port may go to someone else. */
#define CONNECTION_IDLE_NS 86400000000000u
/* The same for UDP, and for TCP that is unanswered or closed. */
#define FLOW_IDLE_NS 60000000000u
/* A hop without any of these three marks is a local interface's ID. This one is a grant. */
#define FABRIC_HOP 9223372036854775808u
/* A producer's ID, at the other end of the tunnel. */
#define TUNNEL_PRODUCER_HOP 4611686018427387904u
/* Another node's consumers of one of this node's producers. */
#define TUNNEL_CONSUMER_HOP 2305843009213693952u
#define GUARD_DIALLED 0u
#define GUARD_SERVED 1u
/* Not a guard but its exception: an address that the hop may send requests from. */
#define GUARD_SOURCE 2u
/* Nor is this: where another node may open flows to the producer whose ID is the hop. The protocol */
/* and the port, in network order, take the next 8 and 16 bits. */
#define GUARD_ENTRANCE 3u
/* Nor this: a TCP port of the hop, placed likewise, that takes only connections that name their caller. */
#define GUARD_RESERVED 4u
/* A guard's value. */
#define GUARD_ARMED 1u
/* The routes at its address are still going in, so it drops without telling the consumer. */
#define GUARD_SILENT 2u
/* The destination is the member's own address and port, rather than the route's service. */
#define ROUTE_TO_MEMBER 1u
#define ROUTE_PICKS_EACH_DATAGRAM 2u
#define ROUTE_CHECKS_SOURCE 4u
/* Without a producer the packet is passed on, since the address is not ours alone. */
#define ROUTE_FALLS_THROUGH 8u
/* It is one piece of a rule for a prefix or a range, and its `service` starts with that rule's ID. */
#define ROUTE_IS_PIECE 16u
/* Its TCP connections begin with a PROXY protocol header. */
#define ROUTE_NAMES_CALLER 32u
/* The bits from this one up are the seconds for which a consumer keeps its producer. */
#define ROUTE_AFFINITY_SHIFT 8u
/* The low bits of an account tell a tenant's consumers apart. The rest stand for the tenant. */
#define ACCOUNT_CONSUMER_BITS 12u
/* The bit of a packet's mark that lets it through the fence. Neither kube-proxy nor the common CNIs test it. */
#define VOUCHED_MARK 4096u
/* All of the workload's guards are in, so whatever they let pass may cross the fence. */
#define INTERFACE_VOUCHED 1u
#define INTERFACE_CONFINED 2u
/* Its workload has a reserved port. */
#define INTERFACE_RESERVES 4u
/* No route has ever led from it or to it, so it has no guard and no flow. */
#define INTERFACE_UNCONCERNED 8u
/* A span's kind, if it is a prefix and has no ports. The others have their route's `bits`. */
#define SPAN_IPV4_PREFIX 254u
#define SPAN_IPV6_PREFIX 255u
/* The bits of a span ahead of its address. */
#define SPAN_HEAD_BITS 40u
/* Five TLVs of the longest names that Kubernetes allows. */
#define MAX_CALLER 896u
#define GATE_PORT 9u
#define GATE_IPV4 3221225480u
/* The low bits of a VXLAN network identifier. The rest are a key's tag. */
#define TUNNEL_KIND_BITS 2u
#define TUNNEL_REQUEST 0u
#define TUNNEL_REPLY 1u
#define TUNNEL_PING 2u
/* With a cause in place of the account, it is a request that comes back undelivered. */
#define TUNNEL_PONG 3u
/* The IDs of the WireGuard devices start here, below those that are drawn at random. */
#define FIRST_WIREGUARD_ID 1u
#define WIREGUARD_DEVICES 2u

enum outcome {
    /* Not ours: handed on untouched. */
    OUTCOME_PASSED,
    OUTCOME_REQUEST,
    OUTCOME_REPLY,
    /* Answered with an ICMP error. */
    OUTCOME_TOO_BIG,
    /* A later fragment or an ICMP error, which gets no answer. */
    OUTCOME_TOO_BIG_UNANSWERED,
    /* To an address that is ours for this consumer, but on no route of its. */
    OUTCOME_NOT_ALLOWED,
    /* From a service's address, or about it, but part of no flow. */
    OUTCOME_NO_FLOW,
    /* Its flow has lost its route or its producer. */
    OUTCOME_WITHDRAWN,
    /* Its route's deadline has passed. */
    OUTCOME_EXPIRED,
    /* Wrapped, but not as a route here expects. */
    OUTCOME_BAD_GRANT,
    OUTCOME_NO_INTERFACE,
    OUTCOME_FLOWS_FULL,
    /* The kernel could not rewrite or redirect it. */
    OUTCOME_FAILED,
    /* No producer of its route takes new flows. */
    OUTCOME_NO_PRODUCER,
    /* From an address that is not the consumer's. */
    OUTCOME_BAD_SOURCE,
    /* From the tunnel, without the cluster's token. */
    OUTCOME_BAD_TOKEN,
    OUTCOME_RATE_LIMITED,
    /* Cut in two, and each piece is counted again. */
    OUTCOME_SPLIT,
    /* One node asking whether another is alive, or the answer. */
    OUTCOME_PEER_CHECK,
    /* For the tunnel, but from a pod, from no known node, or in the clear from a node that has a key. */
    OUTCOME_BAD_SENDER,
    /* Another node could not deliver it, so it is offered to the other producers. */
    OUTCOME_RETURNED,
    /* From a confined pod, and neither on a route nor an answer. */
    OUTCOME_CONFINED,
    /* A confined pod's gate asking whether it is, and being told so. */
    OUTCOME_GATE,
    OUTCOME_COUNT,
};

/* In network order. IPv4 addresses are held IPv4-mapped. */
struct address {
    __u32 words[4];
};
_Static_assert(sizeof(struct address) == 16, "differs from Rust");

/* What the cluster's secret comes to. Times are nanoseconds on the boot clock throughout. */
struct tunnel_key {
    __u64 mask;
    __u64 send_from;
    __u64 accept_until;
    __u32 tag;
    __u32 padding;
};
_Static_assert(sizeof(struct tunnel_key) == 32, "differs from Rust");

struct settings {
    /* The ID of the fabric interface to send on. */
    __u32 uplink;
    /* The ID of the VXLAN device. */
    __u32 tunnel;
    /* Only the last release's programs read this, and `padding`. */
    __u32 tunnel_mtu;
    __u32 max_flows;
    __u32 max_consumer_flows;
    /* The programs of another layout still have the traffic. */
    __u32 is_dormant;
    __u32 padding;
    /* Someone reads `events`. */
    __u32 is_observed;
    struct tunnel_key keys[TUNNEL_KEYS];
};
_Static_assert(sizeof(struct settings) == 160, "differs from Rust");

struct interface {
    /* Random, and never given to another device. */
    __u32 id;
    __u32 mtu;
    /* For a port of a bridge, the ID that stands for that bridge in `devices`. Otherwise 0. */
    __u32 bridge;
    /* A workload's, as opposed to the fabric's or the tunnel. */
    __u8 is_workloads;
    __u8 standing;
    /* A veth into another namespace, which takes packets directly and of any size. */
    __u16 has_peer;
    /* The workload that was last bound to it. */
    __u64 workload;
};
_Static_assert(sizeof(struct interface) == 24, "differs from Rust");

/* What the programs know of an interface that is confined or has a reserved port. */
struct enclosure {
    /* Until then, a datagram that comes in may answer one that the pod sent before it was confined. */
    __u64 wary_until;
    __u32 account;
    __u8 mac[6];
    __u8 padding[6];
};
_Static_assert(sizeof(struct enclosure) == 24, "differs from Rust");

/* One of this node's workloads. */
struct workload {
    __u64 id;
    __u32 interface;
    /* The ID of the namespace that holds its sockets. */
    __u32 namespace;
    struct address sid;
    /* For IPv6 and for IPv4. Where it has none, the next hop is the packet's destination. */
    struct address next_hops[2];
    __u8 mac[6];
    /* By family: the next hop is known to be the veth's other end, which has that MAC. */
    __u8 is_direct[2];
};
_Static_assert(sizeof(struct workload) == 72, "differs from Rust");

struct node {
    struct address address;
    /* When it last answered a ping. */
    __u64 answered;
    /* Until then, new flows avoid it. */
    __u64 silent_until;
};
_Static_assert(sizeof(struct node) == 32, "differs from Rust");

/* How packets get to another node. */
struct way {
    /* The first bytes of this node's public key and of the other's. */
    __u64 own_key;
    __u64 key;
    /* The ID of a WireGuard device, or 0 for VXLAN. */
    __u32 device;
    /* The largest packet that fits inside. */
    __u32 mtu;
};
_Static_assert(sizeof(struct way) == 24, "differs from Rust");

/* A node, by the address at which the tunnel reaches it. */
struct peer {
    struct address address;
    /* This node's, if it is known. */
    struct address own_address;
    struct way way;
    /* It is used until `switch_at`, which gives the other node time to learn of `way`. */
    struct way former_way;
    __u64 switch_at;
    /* Its VXLAN packets are taken until then. */
    __u64 clear_until;
};
_Static_assert(sizeof(struct peer) == 96, "differs from Rust");

/* A producer on another node that has returned a request. */
struct shun {
    __u64 until;
    __u64 cause;
};
_Static_assert(sizeof(struct shun) == 16, "differs from Rust");

/* Ports are in network order throughout. */
struct route_key {
    /* The hop that requests come from. */
    __u64 origin;
    struct address address;
    __u16 port;
    __u8 protocol;
    /* 0 for one address and one port. Otherwise one more than the length of the address's prefix. */
    __u8 bits;
    __u16 last_port;
    __u16 padding;
};
_Static_assert(sizeof(struct route_key) == 32, "differs from Rust");

/* A prefix, or an aligned block of ports under one. It leads to the key of a route. */
struct span {
    /* How many bits of the rest count. */
    __u32 length;
    __u32 origin;
    __u8 kind;
    __u8 address[16];
    __u8 protocol;
    __u16 port;
};
_Static_assert(sizeof(struct span) == 28, "differs from Rust");

/* The TLVs of a route's PROXY protocol header. */
struct caller {
    /* Stays the same while TLVs are only added. */
    __u32 stamp;
    __u32 length;
    __u8 bytes[MAX_CALLER];
};
_Static_assert(sizeof(struct caller) == 904, "differs from Rust");

struct route {
    struct route_key key;
    /* Stays the same for as long as the route's flows may. */
    __u64 id;
    __u64 consumer;
    __u64 deadline;
    /* The set that new flows pick from, unless `producer` is given. */
    __u64 picks;
    /* The set of those that may keep their flows. With 0, any of this node's will do. */
    __u64 pool;
    __u64 producer;
    /* The hop that stands for `producer`, if that is across the fabric. */
    __u64 grant;
    /* Routes with the same bucket share one limit on new flows. Its high half is their account. */
    __u64 bucket;
    /* How many new flows a second that is, or 0 for any number. */
    __u32 rate;
    __u32 flags;
    struct address service;
    /* The consumer's, if that is across the fabric. */
    struct address consumer_sid;
};
_Static_assert(sizeof(struct route) == 136, "differs from Rust");

/* How many members of each rank take new flows. */
struct set {
    __u32 counts[RANKS];
};
_Static_assert(sizeof(struct set) == 16, "differs from Rust");

/* A place among a set's members of one rank. */
struct pick_key {
    __u64 set;
    __u32 rank;
    __u32 index;
};
_Static_assert(sizeof(struct pick_key) == 16, "differs from Rust");

struct member_key {
    __u64 set;
    __u64 workload;
};
_Static_assert(sizeof(struct member_key) == 16, "differs from Rust");

struct member {
    /* 0 for this node. */
    __u64 node;
    /* A pod's own address, or an attachment's SID. */
    struct address address;
    __u16 port;
    /* `RANKS` for one that takes no new flows. */
    __u16 rank;
    /* It keeps its UDP sockets. */
    __u32 is_serving;
};
_Static_assert(sizeof(struct member) == 32, "differs from Rust");

/* The producer of a route's last new flow, and when that was. */
struct affinity {
    __u64 producer;
    __u64 used;
};
_Static_assert(sizeof(struct affinity) == 16, "differs from Rust");

struct port_key {
    __u32 interface;
    __u16 port;
    __u8 protocol;
    __u8 is_ipv4;
};
_Static_assert(sizeof(struct port_key) == 8, "differs from Rust");

/* An address that a hop dials or serves, where stray packets are dropped. */
struct guard {
    __u64 hop;
    struct address address;
    __u64 role;
};
_Static_assert(sizeof(struct guard) == 32, "differs from Rust");

struct counters {
    __u64 requests;
    __u64 replies;
    __u64 drops;
    __u64 flows;
    /* Of payload, by direction. */
    __u64 bytes[2];
};
_Static_assert(sizeof(struct counters) == 48, "differs from Rust");

/* A flow as one of its two ends sees it. */
struct tuple {
    __u64 hop;
    struct address service;
    struct address client;
    __u16 service_port;
    __u16 client_port;
    __u8 protocol;
    __u8 padding[3];
};
_Static_assert(sizeof(struct tuple) == 48, "differs from Rust");

/* With its key, it just fills one of the kernel's 256-byte allocations. Each pair of fields is */
/* by direction, so that the two directions never write the same one. */
struct flow {
    struct tuple dialled;
    struct tuple served;
    /* 0 for a consumer behind the tunnel, and for an inbound flow. See `inbound.h`. */
    __u64 route;
    /* For an inbound flow, until when the pod may answer. */
    __u64 producer;
    /* 0 once it is being deleted. */
    __u64 last_seen;
    /* The MAC addresses for a local consumer, or the node of one behind the tunnel. In a flow into */
    /* the tunnel, the ID of the producer's node follows the consumer's own MAC. */
    struct address return_to;
    /* Whose quota it counts against. */
    __u32 account;
    /* The last acknowledgment number, by which a reset is judged. */
    __u32 acknowledged[2];
    /* Counted up to 255. */
    __u8 packets[2];
    /* The TCP flags FIN and RST. */
    __u8 ended[2];
};
_Static_assert(sizeof(struct flow) == 152, "differs from Rust");

/* More of a local consumer's flow, kept only if it names its caller or someone observes. */
struct details {
    __u64 opened;
    __u64 consumer;
    /* Of payload since it was last reported, by direction. */
    __u64 bytes[2];
    /* One word, so that it changes as a whole. See `handshake.h`. */
    __u64 handshake;
    /* Of the `Caller` when the handshake began. */
    __u32 stamp;
    __u16 caller_length;
    __u16 is_reported;
};
_Static_assert(sizeof(struct details) == 48, "differs from Rust");

/* A place on the ring that room for new flows is found on. */
struct slot {
    __u64 is_locked;
    struct tuple served;
};
_Static_assert(sizeof(struct slot) == 56, "differs from Rust");

/* Slots share a map entry, because each entry that a map could hold costs memory from the start. */
struct block {
    struct slot slots[SLOTS_PER_BLOCK];
};
_Static_assert(sizeof(struct block) == 448, "differs from Rust");

struct ring {
    __u32 size;
    __u32 hand;
    /* The sweeper's own hand. */
    __u32 swept;
    __u32 flows;
    __u32 padding;
    __u32 lost_events;
};
_Static_assert(sizeof(struct ring) == 24, "differs from Rust");

struct fragment_key {
    __u64 hop;
    struct address source;
    struct address destination;
    __u32 id;
    __u32 protocol;
};
_Static_assert(sizeof(struct fragment_key) == 48, "differs from Rust");

struct fragment {
    struct tuple served;
    __u64 route;
    __u64 expiry;
    __u32 new_id;
    __u32 direction;
};
_Static_assert(sizeof(struct fragment) == 72, "differs from Rust");

/* A flow that opened, with the outcome `Request`, or that closed, with `Reply`, or a packet that was dropped. */
struct event {
    __u64 time;
    /* Its hop is where the consumer is, or else where the packet came from. */
    struct tuple tuple;
    /* Each of these is 0 where it is not known. */
    __u64 consumer;
    __u64 producer;
    __u64 bytes[2];
    __u64 duration;
    __u32 outcome;
    /* The client's port as the producer sees it. */
    __u16 seen_port;
    __u16 padding;
};
_Static_assert(sizeof(struct event) == 104, "differs from Rust");
