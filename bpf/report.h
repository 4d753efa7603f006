/* Ends the work on a packet: counts it, tells an observer of it, and gives the verdict. */
#pragma once

#include "packet.h"

static __always_inline void tell_observer(const struct packet *packet, enum outcome outcome) {
    struct settings *state = only_entry(&settings);
    struct ring *totals = only_entry(&ring);
    if (!state || !totals || !state->is_observed)
        return;
    struct event event = {
        .time = packet->now,
        .tuple = packet->flow.dialled,
        .consumer = packet->consumer,
        .producer = packet->flow.producer,
        .outcome = outcome,
    };
    if (!packet->has_flow) {
        event.tuple = tuple_of(&packet->header, packet->from, DESTINATION);
        event.producer = 0;
    }
    if (bpf_ringbuf_output(&events, &event, sizeof event, 0))
        __sync_fetch_and_add(&totals->lost_events, 1);
}

__noinline int finish(__u32 outcome) {
    CURRENT_PACKET(TCX_DROP);
    __u64 *total = bpf_map_lookup_elem(&outcomes, &outcome);
    if (total)
        *total += 1;
    if (outcome == OUTCOME_PASSED)
        return TCX_NEXT;

    bool is_carried =
        outcome == OUTCOME_REQUEST || outcome == OUTCOME_REPLY || outcome == OUTCOME_SPLIT;
    struct counters *route =
        packet->route_id ? bpf_map_lookup_elem(&counters, &packet->route_id) : NULL;
    if (route && outcome == OUTCOME_REQUEST)
        __sync_fetch_and_add(&route->requests, 1);
    else if (route && outcome == OUTCOME_REPLY)
        __sync_fetch_and_add(&route->replies, 1);
    else if (route && !is_carried)
        __sync_fetch_and_add(&route->drops, 1);
    if (route && packet->has_opened)
        __sync_fetch_and_add(&route->flows, 1);

    if (packet->has_opened)
        tell_observer(packet, OUTCOME_REQUEST);
    if (!is_carried && outcome != OUTCOME_PEER_CHECK && outcome != OUTCOME_RETURNED)
        tell_observer(packet, outcome);
    return is_carried || packet->is_answered ? TCX_REDIRECT : TCX_DROP;
}
