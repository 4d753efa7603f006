/* Later fragments carry no ports, so they follow the flow that their first fragment took. */
#pragma once

#include "flow.h"

#define FRAGMENT_LIFETIME_NS 30000000000ull

static __always_inline struct fragment_key fragment_key_of(const struct trip *trip) {
    return (struct fragment_key){
        .hop = trip->from,
        .source = trip->header.address[SOURCE],
        .destination = trip->header.address[DESTINATION],
        .id = trip->header.fragment_id,
        .protocol = trip->header.protocol,
    };
}

/* The datagram gets a random ID: tenants with the same address could otherwise pick the same one,
 * and have their fragments reassembled together. */
static __noinline void remember_fragment(struct trip *trip, enum direction direction) {
    if (trip->header.piece != FIRST_FRAGMENT)
        return;
    trip->fragment_id = bpf_get_prandom_u32();
    struct fragment_key key = fragment_key_of(trip);
    struct fragment fragment = {
        .flow_key = trip->flow_key,
        .route = trip->flow.route,
        .expiry = trip->now + FRAGMENT_LIFETIME_NS,
        .new_id = trip->fragment_id,
        .direction = direction,
    };
    bpf_map_update_elem(&fragments, &key, &fragment, BPF_ANY);
}

static __noinline enum outcome match_later_fragment(struct trip *trip, enum direction *direction) {
    struct fragment_key key = fragment_key_of(trip);
    struct fragment *fragment = bpf_map_lookup_elem(&fragments, &key);
    if (!fragment || fragment->expiry <= trip->now)
        return OUTCOME_PASSED;
    trip->flow_key = fragment->flow_key;
    trip->fragment_id = fragment->new_id;
    *direction = fragment->direction == TO_PRODUCER ? TO_PRODUCER : TO_CONSUMER;
    struct flow *flow = bpf_map_lookup_elem(&flows, &trip->flow_key);
    if (!flow || flow->route != fragment->route)
        return OUTCOME_NO_FLOW;
    trip->flow = *flow;
    return check_flow(trip);
}
