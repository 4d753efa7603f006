/* Ends the work on a packet: counts it, tells an observer of it, and gives the verdict. */
#pragma once

#include "flow.h"

static __always_inline void count_outcome(__u32 outcome) {
    __u64 *total = bpf_map_lookup_elem(&outcomes, &outcome);
    if (total)
        *total += 1;
}

/* A route gets its counters with its first packet. */
static __always_inline struct counters *counters_of(const __u64 *route) {
    struct counters *counters = *route ? FIND(counters, route) : NULL;
    if (counters || !*route)
        return counters;
    STORE(counters, route, &(struct counters){}, BPF_NOEXIST);
    return FIND(counters, route);
}

static __always_inline void count_bytes(const struct packet *packet, struct counters *route) {
    enum direction direction = packet->direction == TO_CONSUMER;
    if (route && packet->bytes)
        __sync_fetch_and_add(&route->bytes[direction], packet->bytes);
    struct details *kept = route && is_observed() ? FIND(details, &packet->flow.served) : NULL;
    if (!kept)
        return;
    __sync_fetch_and_add(&kept->bytes[direction], packet->bytes);
    struct flow *flow = packet->header.tcp_flags & (TCP_FIN | TCP_RST)
                            ? bpf_map_lookup_elem(&flows, &packet->flow.served)
                            : NULL;
    if (flow && is_closed(flow))
        tell_of_end(&packet->flow, kept, packet->now);
}

__noinline int finish(__u32 outcome) {
    CURRENT_PACKET(TCX_DROP);
    count_outcome(outcome);
    if (outcome == OUTCOME_PASSED)
        return TCX_NEXT;

    bool is_carried =
        outcome == OUTCOME_REQUEST || outcome == OUTCOME_REPLY || outcome == OUTCOME_SPLIT;
    struct counters *route = counters_of(&packet->route_id);
    if (route && outcome == OUTCOME_REQUEST)
        __sync_fetch_and_add(&route->requests, 1);
    else if (route && outcome == OUTCOME_REPLY)
        __sync_fetch_and_add(&route->replies, 1);
    else if (route && !is_carried)
        __sync_fetch_and_add(&route->drops, 1);
    if (route && packet->has_opened)
        __sync_fetch_and_add(&route->flows, 1);

    if (packet->has_opened)
        tell_of_packet(packet, OUTCOME_REQUEST);
    if (outcome == OUTCOME_REQUEST || outcome == OUTCOME_REPLY)
        count_bytes(packet, route);
    if (!is_carried && outcome != OUTCOME_PEER_CHECK && outcome != OUTCOME_RETURNED &&
        outcome != OUTCOME_GATE)
        tell_of_packet(packet, outcome);
    return is_carried || packet->is_answered ? TCX_REDIRECT : TCX_DROP;
}
