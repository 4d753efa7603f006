/* What a program knows of the packet in hand.
 *
 * A packet comes from a hop and goes to a hop. A hop is a local interface's ID, or stands for a
 * peer on another node, so local and remote paths share all of their logic. */
#pragma once

#include "rewrite.h"

#define SECOND_NS 1000000000ull

enum direction { TO_PRODUCER, TO_CONSUMER };

/* What a request has to do with a PROXY protocol header. The tunnel carries these numbers. */
enum naming {
    UNNAMED,
    /* It can start no connection but one that begins with the header. */
    NAMED,
    /* It holds the consumer's bytes, so it must not be what starts a connection. The header may
       still be on its way, or is known to have come. */
    NAMED_OPENING,
    NAMED_OPEN,
};

#define SUBJECT_BITS 61
#define SUBJECT_MASK ((1ull << SUBJECT_BITS) - 1)

/* What the tunnel carries beside a packet. */
struct label {
    /* The flow's producer, or the node that answers a ping. */
    __u64 subject;
    /* Whose quota the flow counts against. */
    __u32 account;
    __u16 kind, naming;
};

/* Too large for the 512-byte stack, so it lives in a per-CPU map. */
struct packet {
    /* These are cleared for each packet, so that nothing of the last one's can be reported. */
    struct {
        __u64 now, from, consumer, route_id;
        /* For a packet from the tunnel. */
        struct label label;
        __u32 direction, naming;
        /* Of the consumer's or the producer's own payload. */
        __u32 bytes;
        bool has_flow, has_opened, is_answered;
        /* It comes back from a node that could not deliver it. */
        bool is_returned;
        /* It has become a PROXY protocol header, or one has just been sent ahead of it. */
        bool is_header, is_behind_header;
        /* It is part of a connection that another has opened to an enclosed pod. */
        bool is_answer;
        /* Its flow has carried one like it before, so more are likely. */
        bool is_settled;
        bool has_seen_socket;
        /* By `rewrite`, as an ordinary packet is. */
        bool is_rewritten;
    };
    /* As it was before anything else was read. */
    __u64 epoch;
    /* The outer addresses, if the packet came from another node. */
    struct address outer[2];
    /* For a flow with an end on another node: that end's SID or node, and this end's SID. */
    struct address peer, own_sid;
    /* The node at the tunnel's other end. */
    struct peer remote;
    /* The workload's that the packet came in on, and the one that it goes out on. */
    struct interface interface, next;
    struct header header, quoted;
    /* A copy, or a flow that is about to be opened. */
    struct flow flow;
    /* The key that a flow is looked up by. */
    struct tuple tuple;
    struct rewrite rewrite;
    struct route_key key;
    struct route route;
    struct member member;
    struct node node;
    /* The producer, if that is on this node. */
    struct workload workload;
    /* The best flow to displace so far. On the stack, 6.12's verifier would follow each of its
     * values. */
    struct victim {
        __u32 index, score;
    } victim;
    __u32 fragment_id;
    __u8 scratch[512] __attribute__((aligned(8)));
};

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(struct packet));
    __uint(max_entries, 1);
} packets SEC(".maps");

/* A function that is not static is verified once, rather than for each way of reaching it. Older
 * kernels cannot pass it this struct, so it starts with this. Calls may go eight deep. */
#define CURRENT_PACKET(failure)                                                                    \
    struct packet *packet = only_entry(&packets);                                                  \
    if (!packet)                                                                                   \
    return failure

/* Returned by a step that found nothing wrong. It is never counted. */
#define CONTINUE OUTCOME_COUNT

static __always_inline struct packet *start_packet(void) {
    CURRENT_PACKET(NULL);
    __builtin_memset(packet, 0, offsetof(struct packet, outer));
    packet->now = bpf_ktime_get_boot_ns();
    return packet;
}

static __always_inline bool is_remote(__u64 hop) {
    return hop & (FABRIC_HOP | TUNNEL_PRODUCER_HOP | TUNNEL_CONSUMER_HOP);
}

static __always_inline bool is_tunnelled(__u64 hop) {
    return hop & (TUNNEL_PRODUCER_HOP | TUNNEL_CONSUMER_HOP);
}

/* Another has opened it to an enclosed pod, by any way but ours. */
static __always_inline bool is_inbound(const struct flow *flow) {
    return !flow->route && !is_remote(flow->dialled.hop);
}

/* 0 once the interface is gone. */
static __always_inline __u32 ifindex_of(__u32 interface_id) {
    __u32 *ifindex = bpf_map_lookup_elem(&devices, &interface_id);
    return ifindex ? *ifindex : 0;
}

static __always_inline bool is_unspecified(const struct address *address) {
    return !(address->words[0] | address->words[1] | address->words[2] | address->words[3]);
}

static __always_inline __u64 mix(__u64 hash, __u64 value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 32;
}

static __always_inline __u64 mix_address(__u64 hash, const struct address *address) {
    hash = mix(hash, (__u64)address->words[0] << 32 | address->words[1]);
    return mix(hash, (__u64)address->words[2] << 32 | address->words[3]);
}

/* The same for every packet of a flow, so that a retransmitted SYN chooses as the first did. */
static __always_inline __u64 seed_of(const struct tuple *dialled) {
    return mix(mix_address(dialled->hop, &dialled->client), dialled->client_port);
}

/* Whether one more of something may happen, at `rate` a second and in bursts of as many. */
static __noinline bool is_within_rate(__u64 bucket, __u32 rate, __u64 now) {
    __u64 *caught_up = bpf_map_lookup_elem(&rate_limits, &bucket);
    __u64 next = (caught_up && *caught_up > now ? *caught_up : now) + SECOND_NS / rate;
    if (next > now + SECOND_NS)
        return false;
    if (caught_up)
        *caught_up = next;
    else
        bpf_map_update_elem(&rate_limits, &bucket, &next, BPF_ANY);
    return true;
}
