/* A flow's life: what lets a reply find its consumer, and keeps a connection with its producer. */
#pragma once

#include "account.h"
#include "observer.h"

/* A UDP flow with more answers than this is a stream rather than a query. */
#define MAX_ANSWERS 8
/* How far ahead of what its receiver has acknowledged a reset is believed. */
#define RESET_WINDOW (1u << 20)

/* A connection outlives its producer's place in the set, so a flow into the tunnel remembers the
 * node. */
static __always_inline __u64 *producers_node(struct flow *flow) {
    return (__u64 *)&flow->return_to.words[2];
}

/* Tells the socket of a UDP flow from a later one with its port. It is 0 until that is known, and
 * never changes for a workload with a network stack of its own. */
static __always_inline __u32 *consumers_socket(struct flow *flow) {
    return &flow->acknowledged[TO_PRODUCER];
}

/* In a flow within the node, this follows the MACs. It is 0 unless the socket has moved to another
 * flow. */
static __always_inline __u32 *is_abandoned(struct flow *flow) {
    return &flow->return_to.words[3];
}

static __always_inline bool was_reset(const struct flow *flow) {
    return (flow->ended[0] | flow->ended[1]) & TCP_RST;
}

static __always_inline bool is_closed(const struct flow *flow) {
    return (flow->ended[0] & flow->ended[1] & TCP_FIN) | was_reset(flow);
}

static __always_inline bool is_open_connection(const struct flow *flow) {
    return flow->served.protocol == IPPROTO_TCP && flow->packets[TO_CONSUMER] && !is_closed(flow);
}

/* Whether it has done its job, and is kept only for stragglers. */
static __always_inline bool is_spent(const struct flow *flow) {
    __u8 answers = flow->packets[TO_CONSUMER];
    if (flow->served.protocol == IPPROTO_TCP)
        return is_closed(flow);
    return answers >= flow->packets[TO_PRODUCER] && answers <= MAX_ANSWERS;
}

static __always_inline __u64 flow_expiry(const struct flow *flow) {
    return flow->last_seen + (is_open_connection(flow) ? CONNECTION_IDLE_NS : FLOW_IDLE_NS);
}

static __always_inline void note_progress(struct flow *flow, enum direction direction,
                                          __u8 tcp_flags, __u32 acknowledgment) {
    if (flow->packets[direction] < 255)
        flow->packets[direction]++;
    if ((tcp_flags & (TCP_ACK | TCP_RST)) == TCP_ACK)
        flow->acknowledged[direction] = acknowledgment;
}

/* A reset counts only if its receiver could believe it, and only until the ends go on talking. */
static __always_inline void note_packet(struct flow *flow, const struct header *header,
                                        enum direction direction) {
    note_progress(flow, direction, header->tcp_flags, header->acknowledgment);
    if (header->tcp_flags & TCP_RST) {
        if (header->sequence - flow->acknowledged[!direction] < RESET_WINDOW)
            flow->ended[direction] |= TCP_RST;
        return;
    }
    flow->ended[direction] = (flow->ended[direction] | header->tcp_flags) & TCP_FIN;
    if (flow->ended[!direction] & TCP_RST)
        flow->ended[!direction] &= ~TCP_RST;
}

/* Another node may forget a consumer's flow, and give its tuple to one with the same address. */
static __always_inline void move_flow(struct flow *flow, __u32 account) {
    __u32 former = flow->account;
    if (former != account &&
        __sync_val_compare_and_swap(&flow->account, former, account) == former) {
        count_flow(account);
        discount_flow(former);
    }
}

/* Leaves the flow only its late replies. */
static __always_inline void forget_choice(const struct flow *flow) {
    struct tuple *chosen = bpf_map_lookup_elem(&choices, &flow->dialled);
    if (chosen && same_tuple(chosen, &flow->served))
        bpf_map_delete_elem(&choices, &flow->dialled);
}

/* Deletes the flow, unless a packet has renewed it since the caller judged it by `last_seen`. */
static __noinline bool forget_flow(struct flow *flow, __u64 last_seen) {
    if (!last_seen || __sync_val_compare_and_swap(&flow->last_seen, last_seen, 0) != last_seen)
        return false;
    struct details *kept = FIND(details, &flow->served);
    if (kept) {
        tell_of_end(flow, kept, last_seen);
        DELETE(details, &flow->served);
    }
    forget_choice(flow);
    discount_flow(flow->account);
    bpf_map_delete_elem(&flows, &flow->served);
    return true;
}

/* Renewing a flow keeps its memory from being handed to another, and the comparison shows that this
 * has not happened yet. */
static __always_inline struct flow *renew_flow(const struct tuple *served, __u64 now) {
    struct flow *flow = bpf_map_lookup_elem(&flows, served);
    __u64 last_seen = flow ? flow->last_seen : 0;
    return flow && last_seen && __sync_val_compare_and_swap(&flow->last_seen, last_seen, now) &&
                   same_tuple(&flow->served, served)
               ? flow
               : NULL;
}

/* Renews the flow of a served tuple and copies it to packet->flow. */
static __noinline struct flow *load_flow(struct packet *packet, const struct tuple *served) {
    struct flow *flow = renew_flow(served, packet->now);
    if (!flow)
        return NULL;
    packet->flow = *flow;
    packet->has_flow = true;
    return flow;
}

/* The same for a dialled tuple: the flow that its last request took. */
static __always_inline struct flow *load_dialled_flow(struct packet *packet,
                                                      const struct tuple *dialled) {
    struct tuple *served = bpf_map_lookup_elem(&choices, dialled);
    struct flow *flow = served ? load_flow(packet, served) : NULL;
    if (flow && same_tuple(&packet->flow.dialled, dialled))
        return flow;
    packet->flow.dialled = *dialled;
    packet->has_flow = false;
    return NULL;
}
