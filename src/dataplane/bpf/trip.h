/* One packet's trip through a program, and the route that it follows.
 *
 * A packet comes from a hop and goes to a hop. A hop is a local interface's ID, or a grant that
 * stands for a peer on another node, so local and remote paths share all of their logic. */
#pragma once

#include "header.h"

enum direction { TO_PRODUCER, TO_CONSUMER };

/* Too large for the 512-byte stack, so it lives in a per-CPU map. */
struct trip {
    __u64 now, from;
    /* The outer addresses, if the packet came over the fabric. */
    struct address outer[2];
    struct header header, quoted;
    struct flow_key flow_key;
    struct flow flow;
    struct member producer;
    __u32 fragment_id;
    /* Its id is 0 until a route is found. */
    struct route route;
};

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(struct trip));
    __uint(max_entries, 1);
} trips SEC(".maps");

/* Returned by a step that found nothing wrong. It is never counted. */
#define CONTINUE OUTCOME_COUNT

static __always_inline bool is_remote(__u64 hop) {
    return hop & REMOTE_HOP;
}

/* 0 once the interface is gone. */
static __always_inline __u32 ifindex_of(__u32 interface_id) {
    __u32 *ifindex = bpf_map_lookup_elem(&devices, &interface_id);
    return ifindex ? *ifindex : 0;
}

static __always_inline bool same_route_key(const volatile struct route_key *a,
                                           const struct route_key *b) {
    return a->origin == b->origin && a->port == b->port && a->protocol == b->protocol &&
           same_address((const struct address *)&a->address, &b->address);
}

/* The kernel may hand a replaced entry's memory to another route while it is being read. So the
 * route is copied, and the copy counts only if the entry still has its key afterwards. */
static __noinline bool load_route(struct trip *trip, const struct route_key *key) {
    for (int attempt = 0; attempt < 2; attempt++) {
        struct route *route = bpf_map_lookup_elem(&routes, key);
        if (!route)
            break;
        trip->route = *route;
        barrier();
        if (same_route_key(&route->key, key))
            return true;
    }
    trip->route.id = 0;
    return false;
}

static __always_inline enum outcome check_route(const struct trip *trip) {
    const struct route *route = &trip->route;
    if (route->deadline <= trip->now)
        return OUTCOME_EXPIRED;
    if (is_remote(trip->from) && !(same_address(&trip->outer[SOURCE], &route->peer_sid) &&
                                   same_address(&trip->outer[DESTINATION], &route->own_sid)))
        return OUTCOME_BAD_GRANT;
    return CONTINUE;
}

/* Sets trip->producer to this hop, if it is still one of the route's. */
static __noinline bool keep_producer(struct trip *trip, __u64 hop) {
    for (__u32 i = 0; i < MAX_MEMBERS && i < trip->route.member_count; i++) {
        if (trip->route.members[i].hop == hop) {
            trip->producer = trip->route.members[i];
            return true;
        }
    }
    return false;
}

static __always_inline bool is_reachable(__u64 hop) {
    return is_remote(hop) || ifindex_of(hop);
}

/* Tries the active producers from a point that `seed` picks, and then the draining ones. */
static __noinline bool pick_producer(struct trip *trip, __u32 seed) {
    const struct route *route = &trip->route;
    for (__u32 i = 0; i < MAX_MEMBERS && i < route->member_count; i++) {
        __u32 position = i < route->active_count ? (seed + i) % route->active_count : i;
        trip->producer = route->members[position % MAX_MEMBERS];
        if (is_reachable(trip->producer.hop))
            return true;
    }
    return false;
}

static __always_inline bool is_guarded(__u64 hop, const struct address *address, __u64 role) {
    struct guard guard = {.hop = hop, .address = *address, .role = role};
    return bpf_map_lookup_elem(&guards, &guard);
}
