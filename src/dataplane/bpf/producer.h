/* Picks a producer for a new flow, and checks that an open flow may keep the one it has. */
#pragma once

#include "trip.h"

#define PICK_ATTEMPTS 16
/* A prime, so that the attempts visit different members, and not only neighbours. */
#define PICK_STRIDE 16411

enum standing {
    OUT_OF_REACH,
    /* Its node is silent or its port is closed, so any other producer is better. */
    DOUBTFUL,
    IN_REACH,
};

/* Copied and checked for the same reason as a route. */
static __always_inline bool load_workload(struct trip *trip, __u64 id) {
    volatile struct workload *workload = bpf_map_lookup_elem(&workloads, &id);
    if (!workload)
        return false;
    trip->workload = *(struct workload *)workload;
    barrier();
    return workload->id == id;
}

static __always_inline bool load_own_sid(struct trip *trip, __u64 id) {
    struct workload *workload = bpf_map_lookup_elem(&workloads, &id);
    trip->own_sid = workload ? workload->sid : (struct address){};
    return !is_unspecified(&trip->own_sid) && !is_unspecified(&trip->peer);
}

static __always_inline bool load_member(struct trip *trip, __u64 set, __u64 workload) {
    struct member_key key = {.set = set, .workload = workload};
    struct member *member = set ? bpf_map_lookup_elem(&members, &key) : NULL;
    trip->member = member ? *member : (struct member){};
    return member || !set;
}

/* The hop of this member of the set as it is now, or 0. It also sets up the way there. `grant` is
 * the hop if that way is the fabric. */
__noinline long reach(__u64 set, __u64 producer, __u64 grant) {
    RESUME_TRIP(0);
    if (!load_member(trip, set, producer))
        return 0;
    if (!trip->member.node) {
        if (!load_workload(trip, producer) || !ifindex_of(trip->workload.interface))
            return 0;
        trip->own_sid = trip->workload.sid;
        trip->peer = trip->route.consumer_sid;
        return trip->workload.interface;
    }
    if (grant & FABRIC_HOP) {
        trip->peer = trip->member.address;
        return load_own_sid(trip, trip->route.consumer) ? grant : 0;
    }
    struct node *node = bpf_map_lookup_elem(&nodes, &trip->member.node);
    if (!node)
        return 0;
    trip->peer = node->address;
    return TUNNEL_PRODUCER_HOP | producer;
}

/* Whether the producer of trip->flow still belongs, and is where it was. */
static __always_inline bool keep_producer(const struct trip *trip) {
    __u64 hop = trip->flow.served.hop;
    return (__u64)reach(trip->route.pool, trip->flow.producer, hop) == hop;
}

/* Kubernetes takes a second or more to notice that a server has crashed, and the socket table none.
 */
static __always_inline bool is_listening(struct __sk_buff *skb, const struct trip *trip) {
    struct bpf_sock_tuple tuple = {};
    __u32 size = trip->header.is_ipv4 ? sizeof tuple.ipv4 : sizeof tuple.ipv6;
    if (trip->header.is_ipv4) {
        tuple.ipv4.daddr = trip->member.address.words[3];
        tuple.ipv4.dport = trip->member.port;
    } else {
        __builtin_memcpy(tuple.ipv6.daddr, &trip->member.address, sizeof tuple.ipv6.daddr);
        tuple.ipv6.dport = trip->member.port;
    }
    __u32 namespace = trip->workload.namespace;
    struct bpf_sock *socket = trip->flow.dialled.protocol == IPPROTO_TCP
                                  ? bpf_sk_lookup_tcp(skb, &tuple, size, namespace, 0)
                                  : bpf_sk_lookup_udp(skb, &tuple, size, namespace, 0);
    if (!socket)
        return false;
    bpf_sk_release(socket);
    return true;
}

/* Of the producer that was last reached. */
__noinline int is_doubtful(struct __sk_buff *skb) {
    RESUME_TRIP(false);
    if (!(trip->route.flags & ROUTE_TO_MEMBER))
        return false;
    if (!trip->member.node)
        return !is_listening(skb, trip);
    struct node *node = bpf_map_lookup_elem(&nodes, &trip->member.node);
    return node && node->silent_until > trip->now;
}

/* Makes this the producer of trip->flow. */
static __always_inline bool choose(struct trip *trip, __u64 set, __u64 producer) {
    struct flow *flow = &trip->flow;
    flow->producer = producer;
    flow->served = flow->dialled;
    flow->served.hop = reach(set, producer, trip->route.grant);
    flow->served.service = trip->route.service;
    if (trip->route.flags & ROUTE_TO_MEMBER) {
        flow->served.service = trip->member.address;
        flow->served.service_port = trip->member.port;
    }
    /* An answer to its own address would never leave the workload. */
    if (flow->served.hop == flow->dialled.hop)
        flow->served.client = flow->dialled.service;
    return flow->served.hop;
}

__noinline int try_pick(struct __sk_buff *skb, __u32 rank, __u32 index) {
    RESUME_TRIP(OUT_OF_REACH);
    struct pick_key key = {.set = trip->route.picks, .rank = rank, .index = index};
    __u64 *producer = bpf_map_lookup_elem(&picks, &key);
    if (!producer || !choose(trip, key.set, *producer))
        return OUT_OF_REACH;
    return is_doubtful(skb) ? DOUBTFUL : IN_REACH;
}

/* Leaves the first member of the best standing in trip->flow, and returns that standing. */
__noinline int pick_in_rank(struct __sk_buff *skb, __u32 rank, __u32 count, __u32 seed) {
    __u32 doubtful = count;
    for (__u32 i = 0; i < PICK_ATTEMPTS && i < count; i++) {
        __u32 index = (seed % count + i * PICK_STRIDE) % count;
        enum standing standing = try_pick(skb, rank, index);
        if (standing == IN_REACH)
            return IN_REACH;
        if (standing == DOUBTFUL && doubtful == count)
            doubtful = index;
    }
    return doubtful == count ? OUT_OF_REACH : try_pick(skb, rank, doubtful);
}

/* Sets the producer and the served tuple of trip->flow. */
__noinline int pick_producer(struct __sk_buff *skb) {
    RESUME_TRIP(OUTCOME_FAILED);
    const struct route *route = &trip->route;
    if (route->producer)
        return choose(trip, route->pool, route->producer) ? CONTINUE : OUTCOME_NO_INTERFACE;

    struct set *set = bpf_map_lookup_elem(&sets, &route->picks);
    if (!set)
        return OUTCOME_NO_PRODUCER;
    __u32 seed =
        route->flags & ROUTE_PICKS_EACH_DATAGRAM && trip->flow.dialled.protocol == IPPROTO_UDP
            ? bpf_get_prandom_u32()
            : seed_of(&trip->flow.dialled);
    enum outcome outcome = OUTCOME_NO_PRODUCER;
    __u64 last_resort = 0;
#pragma unroll
    for (__u32 rank = 0; rank < RANKS; rank++) {
        if (!set->counts[rank])
            continue;
        enum standing standing = pick_in_rank(skb, rank, set->counts[rank], seed);
        if (standing == IN_REACH)
            return CONTINUE;
        if (standing == DOUBTFUL && !last_resort)
            last_resort = trip->flow.producer;
        /* A producer is on its way, so the client is left to try again. */
        outcome = OUTCOME_NO_INTERFACE;
    }
    return last_resort && choose(trip, route->picks, last_resort) ? CONTINUE : outcome;
}

/* Whether a UDP socket's next datagram may go where its last did. It may be a new query, which must
 * not go to a producer that is on its way out. */
static __always_inline bool is_still_preferred(struct __sk_buff *skb, const struct trip *trip) {
    const struct route *route = &trip->route;
    if (route->producer)
        return route->producer == trip->flow.producer;
    struct set *set = bpf_map_lookup_elem(&sets, &route->picks);
    if (!set || route->picks != route->pool || trip->member.rank >= RANKS)
        return false;
#pragma unroll
    for (__u32 rank = 0; rank < RANKS; rank++) {
        if (rank < trip->member.rank && set->counts[rank])
            return false;
    }
    return !is_doubtful(skb);
}
