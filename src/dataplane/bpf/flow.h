/* Flows: what lets a reply find its consumer, and keeps a connection with its producer.
 *
 * Each has three entries. `flows` is keyed by the tuple that the producer sees, `choices` by the
 * one that the consumer sent, and `slots` counts it against the consumer's quota. */
#pragma once

#include "trip.h"

#define PORT_ATTEMPTS 16
#define SLOT_ATTEMPTS 32
#define FIRST_REMAPPED_PORT 1024

static __always_inline bool is_open_connection(const struct flow *flow) {
    return flow->route_key.protocol == IPPROTO_TCP && (flow->state & FLOW_ANSWERED) &&
           (flow->state & FLOW_CLOSED) != FLOW_CLOSED;
}

static __always_inline __u64 flow_expiry(const struct flow *flow) {
    return flow->last_seen + (is_open_connection(flow) ? CONNECTION_IDLE_NS : FLOW_IDLE_NS);
}

static __always_inline void note_packet(struct flow *flow, const struct trip *trip,
                                        enum direction direction) {
    __u8 flags = trip->header.tcp_flags;
    __u16 state = direction == TO_CONSUMER ? FLOW_ANSWERED : 0;
    if (flags & TCP_RST)
        state |= FLOW_CLOSED;
    if (flags & TCP_FIN)
        state |= direction == TO_CONSUMER ? FLOW_PRODUCER_DONE : FLOW_CONSUMER_DONE;
    if (state & ~flow->state)
        flow->state |= state;
    flow->last_seen = trip->now;
}

/* A TCP connection has one choice, which names its producer. A UDP socket has one per producer. */
static __always_inline struct choice_key choice_key_of(const struct flow_key *key, __u64 route,
                                                       __be16 client_port) {
    return (struct choice_key){
        .route = route,
        .hop = key->protocol == IPPROTO_UDP ? key->hop : 0,
        .client = key->client,
        .client_port = client_port,
    };
}

static __noinline void forget_flow(const struct flow_key *key, const struct flow *flow) {
    struct choice_key choice_key = choice_key_of(key, flow->route, flow->client_port);
    struct choice *choice = bpf_map_lookup_elem(&choices, &choice_key);
    if (choice && choice->hop == key->hop && choice->client_port == key->client_port)
        bpf_map_delete_elem(&choices, &choice_key);
    bpf_map_delete_elem(&flows, key);
}

static __always_inline bool belongs_to(const struct flow *flow, const struct trip *trip,
                                       __be16 client_port) {
    return flow->route == trip->route.id && flow->client_port == client_port;
}

static __always_inline void start_flow_key(struct trip *trip, const struct address *client) {
    trip->flow_key = (struct flow_key){
        .service = trip->route.service,
        .client = *client,
        .service_port = trip->route.key.port,
        .protocol = trip->route.key.protocol,
    };
}

/* Finds the consumer's flow and completes trip->flow_key. For TCP, `hop` is ignored. */
static __noinline struct flow *find_flow(struct trip *trip, __u64 hop, __be16 client_port) {
    trip->flow_key.hop = hop;
    struct choice_key key = choice_key_of(&trip->flow_key, trip->route.id, client_port);
    struct choice *choice = bpf_map_lookup_elem(&choices, &key);
    if (!choice)
        return NULL;
    trip->flow_key.hop = choice->hop;
    trip->flow_key.client_port = choice->client_port;
    struct flow *flow = bpf_map_lookup_elem(&flows, &trip->flow_key);
    return flow && belongs_to(flow, trip, client_port) ? flow : NULL;
}

/* Makes room within the consumer's own quota, and returns the slot to use. Early attempts draw from
 * a small range, so a quiet consumer keeps reusing a few slots and needs no agent to clear them. */
static __noinline __u32 free_slot(const struct trip *trip) {
    struct slot_key slot = {.account = trip->route.account, .protocol = trip->flow_key.protocol};
    __u64 soonest = ~0ull;
    __u32 victim = 0, range = 16;
    for (int attempt = 0; attempt <= SLOT_ATTEMPTS; attempt++) {
        bool must_evict = attempt == SLOT_ATTEMPTS;
        slot.index = must_evict ? victim : bpf_get_prandom_u32() % range;
        range = range * 4 < FLOWS_PER_CONSUMER ? range * 4 : FLOWS_PER_CONSUMER;
        struct flow_key *key = bpf_map_lookup_elem(&slots, &slot);
        struct flow *flow = key ? bpf_map_lookup_elem(&flows, key) : NULL;
        if (!key || !flow || flow->account != slot.account)
            break;
        __u64 expiry = flow_expiry(flow);
        if (must_evict || expiry <= trip->now) {
            forget_flow(key, flow);
            break;
        }
        if (expiry < soonest) {
            soonest = expiry;
            victim = slot.index;
        }
    }
    return slot.index;
}

/* Takes the consumer's own port at the producer, or another only if someone else holds it. A flow
 * holds its port until it is idle even if its route is gone, so late replies reach no one. */
static __noinline bool take_port(struct trip *trip) {
    struct flow_key *key = &trip->flow_key;
    key->client_port = trip->flow.client_port;
    for (int attempt = 0; attempt < PORT_ATTEMPTS; attempt++) {
        struct flow *holder = bpf_map_lookup_elem(&flows, key);
        if (holder && belongs_to(holder, trip, trip->flow.client_port))
            return true;
        if (holder && flow_expiry(holder) <= trip->now)
            forget_flow(key, holder);
        if (!bpf_map_update_elem(&flows, key, &trip->flow, BPF_NOEXIST))
            return true;
        __u32 port = FIRST_REMAPPED_PORT + bpf_get_prandom_u32() % (65536 - FIRST_REMAPPED_PORT);
        key->client_port = bpf_htons(port);
    }
    return false;
}

/* Opens a flow to trip->producer and completes trip->flow_key. */
static __always_inline struct flow *open_flow(struct trip *trip, __be16 client_port) {
    struct flow_key *key = &trip->flow_key;
    key->hop = trip->producer.hop;
    trip->flow = (struct flow){
        .route_key = trip->route.key,
        .route = trip->route.id,
        .account = trip->route.account,
        .last_seen = trip->now,
        .client_port = client_port,
    };
    struct slot_key slot = {
        .account = trip->route.account, .protocol = key->protocol, .index = free_slot(trip)};
    if (!take_port(trip))
        return NULL;
    struct choice_key choice_key = choice_key_of(key, trip->route.id, client_port);
    struct choice choice = {.hop = key->hop, .client_port = key->client_port};
    if (bpf_map_update_elem(&slots, &slot, key, BPF_ANY) ||
        bpf_map_update_elem(&choices, &choice_key, &choice, BPF_ANY)) {
        bpf_map_delete_elem(&flows, key);
        return NULL;
    }
    return bpf_map_lookup_elem(&flows, key);
}

/* Checks trip->flow against its route as it is now. */
static __noinline enum outcome check_flow(struct trip *trip) {
    if (!load_route(trip, &trip->flow.route_key) || trip->route.id != trip->flow.route ||
        !keep_producer(trip, trip->flow_key.hop))
        return OUTCOME_WITHDRAWN;
    return check_route(trip);
}
