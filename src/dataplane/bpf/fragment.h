/* Later fragments carry no ports, so they follow the flow that their first fragment took. */
#pragma once

#include "flow.h"

#define FRAGMENT_LIFETIME_NS (30 * SECOND_NS)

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
 * and have their fragments reassembled together. A first fragment that was split comes here twice,
 * and keeps the ID. */
static __noinline void remember_fragment(struct trip *trip) {
    struct fragment_key key = fragment_key_of(trip);
    struct fragment *known = bpf_map_lookup_elem(&fragments, &key);
    bool is_known = known && known->expiry > trip->now + FRAGMENT_LIFETIME_NS - SECOND_NS &&
                    same_tuple(&known->served, &trip->flow.served);
    trip->fragment_id = is_known ? known->new_id : bpf_get_prandom_u32();
    struct fragment fragment = {
        .served = trip->flow.served,
        .route = trip->flow.route,
        .expiry = trip->now + FRAGMENT_LIFETIME_NS,
        .new_id = trip->fragment_id,
        .direction = trip->direction,
    };
    bpf_map_update_elem(&fragments, &key, &fragment, BPF_ANY);
}

static __noinline enum outcome load_fragments_flow(struct trip *trip) {
    struct fragment_key key = fragment_key_of(trip);
    struct fragment *fragment = bpf_map_lookup_elem(&fragments, &key);
    if (!fragment || fragment->expiry <= trip->now)
        return OUTCOME_PASSED;
    trip->fragment_id = fragment->new_id;
    trip->direction = fragment->direction;
    bool is_found = load_flow(trip, &fragment->served) && trip->flow.route == fragment->route;
    return is_found ? CONTINUE : OUTCOME_NO_FLOW;
}
