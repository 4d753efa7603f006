/* Tells whoever observes of flows that open and close, and of packets that are dropped. */
#pragma once

#include "packet.h"

/* For each hop, so that one workload's flood crowds out no other's events. */
#define DROPS_TOLD_PER_SECOND 2000

static __always_inline bool is_observed(void) {
    struct settings *state = only_entry(&settings);
    return state && state->is_observed;
}

/* Room in the buffer, or NULL for an event that is counted as lost. */
static __always_inline struct event *new_event(bool is_within_limit) {
    struct ring *totals = only_entry(&ring);
    struct event *event = is_within_limit ? bpf_ringbuf_reserve(&events, sizeof *event, 0) : NULL;
    if (event)
        __builtin_memset(event, 0, sizeof *event);
    else if (totals)
        __sync_fetch_and_add(&totals->lost_events, 1);
    return event;
}

static __always_inline void tell_of_packet(const struct packet *packet, enum outcome outcome) {
    if (!is_observed())
        return;
    struct event *event =
        new_event(outcome == OUTCOME_REQUEST ||
                  is_within_rate(~packet->from, DROPS_TOLD_PER_SECOND, packet->now));
    if (!event)
        return;
    event->time = packet->now;
    event->consumer = packet->consumer;
    event->outcome = outcome;
    if (packet->has_flow && !is_inbound(&packet->flow)) {
        event->tuple = packet->flow.dialled;
        event->producer = packet->flow.producer;
        event->seen_port = packet->flow.served.client_port;
    } else {
        event->tuple = tuple_of(&packet->header, packet->from, DESTINATION);
    }
    bpf_ringbuf_submit(event, 0);
}

/* A flow that carries more after it seemed to have closed is told of again, with the rest. */
static __noinline void tell_of_end(const struct flow *flow, struct details *details, __u64 ended) {
    if ((details->is_reported && !details->bytes[TO_PRODUCER] && !details->bytes[TO_CONSUMER]) ||
        !is_observed())
        return;
    details->is_reported = true;
    struct event *event = new_event(true);
    if (!event)
        return;
    event->time = ended;
    event->tuple = flow->dialled;
    event->consumer = details->consumer;
    event->producer = flow->producer;
    event->bytes[TO_PRODUCER] = __sync_lock_test_and_set(&details->bytes[TO_PRODUCER], 0);
    event->bytes[TO_CONSUMER] = __sync_lock_test_and_set(&details->bytes[TO_CONSUMER], 0);
    event->duration = ended > details->opened ? ended - details->opened : 0;
    event->outcome = OUTCOME_REPLY;
    event->seen_port = flow->served.client_port;
    bpf_ringbuf_submit(event, 0);
}
