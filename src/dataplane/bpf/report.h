/* Ends a trip: counts it, tells an observer of it, and gives the verdict. */
#pragma once

#include "trip.h"

static __always_inline void tell_observer(const struct trip *trip, enum outcome outcome) {
    struct settings *state = only_entry(&settings);
    struct ring *totals = only_entry(&ring);
    if (!state || !totals || !state->is_observed)
        return;
    struct event event = {
        .time = trip->now,
        .tuple = trip->flow.dialled,
        .consumer = trip->consumer,
        .producer = trip->flow.producer,
        .outcome = outcome,
    };
    if (!trip->has_flow) {
        event.tuple = tuple_of(&trip->header, trip->from, DESTINATION);
        event.producer = 0;
    }
    if (bpf_ringbuf_output(&events, &event, sizeof event, 0))
        __sync_fetch_and_add(&totals->lost_events, 1);
}

__noinline int finish(__u32 outcome) {
    RESUME_TRIP(TCX_DROP);
    __u64 *total = bpf_map_lookup_elem(&outcomes, &outcome);
    if (total)
        *total += 1;
    if (outcome == OUTCOME_PASSED)
        return TCX_NEXT;

    bool is_carried =
        outcome == OUTCOME_REQUEST || outcome == OUTCOME_REPLY || outcome == OUTCOME_SPLIT;
    struct counters *route =
        trip->route_id ? bpf_map_lookup_elem(&counters, &trip->route_id) : NULL;
    if (route && outcome == OUTCOME_REQUEST)
        __sync_fetch_and_add(&route->requests, 1);
    else if (route && outcome == OUTCOME_REPLY)
        __sync_fetch_and_add(&route->replies, 1);
    else if (route && !is_carried)
        __sync_fetch_and_add(&route->drops, 1);
    if (route && trip->has_opened)
        __sync_fetch_and_add(&route->flows, 1);

    if (trip->has_opened)
        tell_observer(trip, OUTCOME_REQUEST);
    if (!is_carried && outcome != OUTCOME_PEER_CHECK)
        tell_observer(trip, outcome);
    return is_carried || trip->is_answered ? TCX_REDIRECT : TCX_DROP;
}
