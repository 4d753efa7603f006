/* Takes over the flows of layout 2: each when its next packet comes, and the rest as the agent
 * asks. */
#pragma once

#include "open.h"

#define FORMER_ANSWERED 1
#define FORMER_CONSUMER_DONE 2
#define FORMER_PRODUCER_DONE 4

static __always_inline bool has_former_flows(void) {
    struct settings *state = only_entry(&settings);
    return state && state->has_former_flows;
}

static __always_inline __u64 workload_at(__u64 hop) {
    __u32 ifindex = ifindex_of(hop);
    struct interface *interface = bpf_map_lookup_elem(&interfaces, &ifindex);
    return interface ? interface->workload : 0;
}

/* Enters the former flow of trip->flow.served, if there is one. */
__noinline int adopt_flow(void) {
    RESUME_TRIP(false);
    struct flow *flow = &trip->flow;
    struct former_flow *former = bpf_map_lookup_elem(&former_flows, &flow->served);
    if (!former || bpf_map_lookup_elem(&flows, &flow->served))
        return false;
    __builtin_memset(&flow->route, 0, sizeof *flow - offsetof(struct flow, route));
    flow->dialled = flow->served;
    flow->dialled.hop = former->route_key.origin;
    flow->dialled.service = former->route_key.address;
    flow->dialled.client_port = former->client_port;
    flow->route = former->route;
    flow->last_seen = former->last_seen;
    __builtin_memcpy(&flow->return_to, former->return_macs, sizeof former->return_macs);
    flow->packets[TO_PRODUCER] = 1;
    flow->packets[TO_CONSUMER] = former->state & FORMER_ANSWERED;
    flow->ended[TO_PRODUCER] = former->state & FORMER_CONSUMER_DONE ? TCP_FIN : 0;
    flow->ended[TO_CONSUMER] = former->state & FORMER_PRODUCER_DONE ? TCP_FIN : 0;
    if (load_route()) {
        __u64 hop = flow->served.hop;
        flow->account = trip->route.consumer;
        flow->producer = is_remote(hop) ? trip->route.producer : workload_at(hop);
    }
    return flow_expiry(flow) > trip->now && insert_flow();
}

/* The same for trip->flow.dialled, whose route is loaded. Layout 2 has a connection's choice under
 * hop 0, and a UDP socket's under each producer's hop. */
__noinline int adopt_dialled_flow(__u64 hop) {
    RESUME_TRIP(false);
    struct flow *flow = &trip->flow;
    struct former_choice_key key = {
        .route = trip->route.id,
        .hop = hop,
        .client = flow->dialled.client,
        .client_port = flow->dialled.client_port,
    };
    struct former_choice *choice = bpf_map_lookup_elem(&former_choices, &key);
    if (!choice)
        return false;
    flow->served = flow->dialled;
    flow->served.hop = choice->hop;
    flow->served.service = trip->route.service;
    flow->served.client_port = choice->client_port;
    adopt_flow();
    return true;
}
