/* Generated from ../kernel/layout.rs by `just bpf`. */
#pragma once

#include <linux/types.h>

#define MAX_MEMBERS 16u
#define MAX_INTERFACES 65536u
#define MAX_FLOWS 524288u
#define MAX_FRAGMENTS 8192u
/* For each protocol. Past it, a consumer's new flows displace its own idlest. */
#define FLOWS_PER_CONSUMER 4096u
/* How long an open TCP connection may be silent before its port may go to someone else. */
#define CONNECTION_IDLE_NS 86400000000000u
/* The same for UDP, and for TCP that is unanswered or closed. */
#define FLOW_IDLE_NS 60000000000u
/* Marks a hop as a 48-bit grant rather than a local interface's ID. */
#define REMOTE_HOP 9223372036854775808u
#define GUARD_DIALLED 0u
#define GUARD_SERVED 1u
#define FLOW_ANSWERED 1u
#define FLOW_CONSUMER_DONE 2u
#define FLOW_PRODUCER_DONE 4u
#define FLOW_CLOSED 6u

enum outcome {
    /* Not ours: handed on untouched. */
    OUTCOME_PASSED,
    OUTCOME_REQUEST,
    OUTCOME_REPLY,
    /* Answered with an ICMP error. */
    OUTCOME_TOO_BIG,
    /* A later fragment or an ICMP error, which gets no answer. */
    OUTCOME_TOO_BIG_UNANSWERED,
    /* Another port or protocol on an address that the consumer has a route to. */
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
    OUTCOME_COUNT,
};

/* In network order. IPv4 addresses are held IPv4-mapped. */
struct address {
    __u32 words[4];
};
_Static_assert(sizeof(struct address) == 16, "differs from Rust");

struct interface {
    /* Random, and never given to another device. */
    __u32 id;
    __u32 mtu;
    /* For a port of a bridge, the ID that stands for that bridge in `devices`. Otherwise 0. */
    __u32 bridge;
    /* For the next agent, which may have other fabric interfaces. */
    __u32 is_fabric;
};
_Static_assert(sizeof(struct interface) == 16, "differs from Rust");

/* Ports are in network order throughout. */
struct route_key {
    /* The hop that requests come from. */
    __u64 origin;
    struct address address;
    __u16 port;
    __u8 protocol;
    __u8 padding[5];
};
_Static_assert(sizeof(struct route_key) == 32, "differs from Rust");

struct member {
    __u64 hop;
    struct address next_hop;
};
_Static_assert(sizeof(struct member) == 24, "differs from Rust");

struct route {
    struct route_key key;
    /* Stays the same for as long as the route's flows may. */
    __u64 id;
    /* The consumer whose quota the flows count against. */
    __u64 account;
    /* Nanoseconds on the boot clock. */
    __u64 deadline;
    struct address service;
    struct address own_sid;
    struct address peer_sid;
    __u32 member_count;
    /* The first so many members take new flows. The rest drain. */
    __u32 active_count;
    struct member members[MAX_MEMBERS];
};
_Static_assert(sizeof(struct route) == 496, "differs from Rust");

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
};
_Static_assert(sizeof(struct counters) == 24, "differs from Rust");

/* A flow as its producer sees it. */
struct flow_key {
    __u64 hop;
    struct address service;
    struct address client;
    __u16 service_port;
    __u16 client_port;
    __u8 protocol;
    __u8 padding[3];
};
_Static_assert(sizeof(struct flow_key) == 48, "differs from Rust");

struct flow {
    struct route_key route_key;
    __u64 route;
    __u64 account;
    __u64 last_seen;
    /* The port that the consumer sent from. */
    __u16 client_port;
    __u16 state;
    __u8 return_macs[12];
};
_Static_assert(sizeof(struct flow) == 72, "differs from Rust");

/* A flow as its consumer sees it. */
struct choice_key {
    __u64 route;
    __u64 hop;
    struct address client;
    __u16 client_port;
    __u8 padding[6];
};
_Static_assert(sizeof(struct choice_key) == 40, "differs from Rust");

struct choice {
    __u64 hop;
    /* The port that the producer sees. */
    __u16 client_port;
    __u8 padding[6];
};
_Static_assert(sizeof(struct choice) == 16, "differs from Rust");

struct slot_key {
    __u64 account;
    __u32 protocol;
    __u32 index;
};
_Static_assert(sizeof(struct slot_key) == 16, "differs from Rust");

struct fragment_key {
    __u64 hop;
    struct address source;
    struct address destination;
    __u32 id;
    __u32 protocol;
};
_Static_assert(sizeof(struct fragment_key) == 48, "differs from Rust");

struct fragment {
    struct flow_key flow_key;
    __u64 route;
    __u64 expiry;
    __u32 new_id;
    __u32 direction;
};
_Static_assert(sizeof(struct fragment) == 72, "differs from Rust");
