/* Finds the route of a tuple, and the guards on addresses. */
#pragma once

#include "packet.h"

static __always_inline bool same_route_key(const volatile struct route_key *a,
                                           const struct route_key *b) {
    return a->origin == b->origin && a->port == b->port && a->protocol == b->protocol &&
           same_address((const struct address *)&a->address, &b->address);
}

/* Only a consumer's own node knows its routes. This one checks that some route leads to the
 * producer. */
static __always_inline bool assume_route(struct packet *packet) {
    packet->route = (struct route){
        .bucket = (__u64)packet->label.account << 32,
        .deadline = ~0ull,
        .producer = packet->label.subject,
        .service = packet->flow.dialled.service,
    };
    return true;
}

/* Loads the route of packet->flow.dialled.
 *
 * The kernel may hand a replaced entry's memory to another while it is being read. So the route is
 * copied, and the copy counts only if the entry still has its key afterwards. */
__noinline int load_route(void) {
    CURRENT_PACKET(false);
    const struct tuple *dialled = &packet->flow.dialled;
    if (dialled->hop & TUNNEL_CONSUMER_HOP)
        return assume_route(packet);
    struct route_key key = {
        .origin = dialled->hop,
        .address = dialled->service,
        .port = dialled->service_port,
        .protocol = dialled->protocol,
    };
    for (int attempt = 0; attempt < 2; attempt++) {
        struct route *route = bpf_map_lookup_elem(&routes, &key);
        if (!route)
            break;
        packet->route = *route;
        barrier();
        if (same_route_key(&route->key, &key)) {
            packet->route_id = packet->route.id;
            packet->consumer = packet->route.consumer;
            return true;
        }
    }
    return false;
}

static __always_inline const __u8 *guard_of(__u64 hop, const struct address *address, __u64 role) {
    struct guard guard = {.hop = hop, .address = *address, .role = role};
    return bpf_map_lookup_elem(&guards, &guard);
}

static __always_inline bool is_guarded(__u64 hop, const struct address *address, __u64 role) {
    return guard_of(hop, address, role);
}

static __always_inline __u32 account_of(const struct route *route) {
    return route->bucket >> 32;
}

static __always_inline bool is_entrance(__u64 producer, const struct tuple *tuple) {
    return is_guarded(producer, &tuple->service,
                      GUARD_ENTRANCE | tuple->protocol << 8 | (__u64)tuple->service_port << 16);
}
