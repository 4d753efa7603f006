/* Finds the route of a tuple. */
#pragma once

#include "span.h"

static __always_inline bool same_route_key(const volatile struct route_key *a,
                                           const struct route_key *b) {
    return a->origin == b->origin && a->port == b->port && a->protocol == b->protocol &&
           a->bits == b->bits && a->last_port == b->last_port &&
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

/* Loads the route under packet->key.
 *
 * The kernel may hand a replaced entry's memory to another while it is being read. So the route is
 * copied, and the copy counts only if the entry still has its key afterwards. */
static __noinline bool copy_route(struct packet *packet) {
    for (int attempt = 0; attempt < 2; attempt++) {
        struct route *route = FIND(routes, &packet->key);
        if (!route)
            break;
        packet->route = *route;
        barrier();
        if (same_route_key(&route->key, &packet->key)) {
            packet->route_id = packet->route.id;
            packet->consumer = packet->route.consumer;
            return true;
        }
    }
    return false;
}

/* Loads the route of packet->flow.dialled. */
__noinline int load_route(void) {
    CURRENT_PACKET(false);
    const struct tuple *dialled = &packet->flow.dialled;
    if (dialled->hop & TUNNEL_CONSUMER_HOP)
        return assume_route(packet);
    packet->key = (struct route_key){
        .origin = dialled->hop,
        .address = dialled->service,
        .port = dialled->service_port,
        .protocol = dialled->protocol,
    };
    return copy_route(packet) || (!is_remote(dialled->hop) && find_span() && copy_route(packet));
}

/* What a flow knows its route by. It stays the same however the route's range is cut. */
static __always_inline __u64 rule_of(const struct route *route) {
    return route->flags & ROUTE_IS_PIECE ? *(const __u64 *)&route->service : route->id;
}

static __always_inline __u32 account_of(const struct route *route) {
    return route->bucket >> 32;
}
