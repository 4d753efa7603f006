/* Later fragments carry no ports, so they follow the flow that their first fragment took. */
#pragma once

#include "flow.h"

#define FRAGMENT_LIFETIME_NS (30 * SECOND_NS)

static __always_inline struct fragment_key fragment_key_of(const struct packet *packet) {
    return (struct fragment_key){
        .hop = packet->from,
        .source = packet->header.address[SOURCE],
        .destination = packet->header.address[DESTINATION],
        .id = packet->header.fragment_id,
        .protocol = packet->header.protocol,
    };
}

/* The datagram gets a random ID: tenants with the same address could otherwise pick the same one,
 * and have their fragments reassembled together. A first fragment that was split comes here twice,
 * and keeps the ID. */
static __noinline void remember_fragment(struct packet *packet) {
    struct fragment_key key = fragment_key_of(packet);
    struct fragment *known = bpf_map_lookup_elem(&fragments, &key);
    bool is_known = known && known->expiry > packet->now + FRAGMENT_LIFETIME_NS - SECOND_NS &&
                    same_tuple(&known->served, &packet->flow.served);
    packet->fragment_id = is_known ? known->new_id : bpf_get_prandom_u32();
    struct fragment fragment = {
        .served = packet->flow.served,
        .route = packet->flow.route,
        .expiry = packet->now + FRAGMENT_LIFETIME_NS,
        .new_id = packet->fragment_id,
        .direction = packet->direction,
    };
    bpf_map_update_elem(&fragments, &key, &fragment, BPF_ANY);
}

static __noinline enum outcome load_fragments_flow(struct packet *packet) {
    struct fragment_key key = fragment_key_of(packet);
    struct fragment *fragment = bpf_map_lookup_elem(&fragments, &key);
    if (!fragment || fragment->expiry <= packet->now)
        return OUTCOME_PASSED;
    packet->fragment_id = fragment->new_id;
    packet->direction = fragment->direction;
    bool is_found = load_flow(packet, &fragment->served) && packet->flow.route == fragment->route;
    return is_found ? CONTINUE : OUTCOME_NO_FLOW;
}
