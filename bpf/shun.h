/* The producers on other nodes that have lately returned a request. New flows avoid them. */
#pragma once

#include "packet.h"

#define SHUNNED_NS SECOND_NS

/* Why a node could not deliver a request. The tunnel carries these numbers. */
enum cause {
    DELIVERABLE,
    /* Its agent knows no route to that producer, perhaps not yet. */
    UNKNOWN_PRODUCER,
    CRASHED_PRODUCER,
};

static __always_inline __u64 shun_key(const struct flow *flow) {
    return mix(mix_address(flow->producer, &flow->served.service),
               flow->served.service_port << 8 | flow->served.protocol);
}

/* Both are about the producer of packet->flow. */
static __always_inline void shun(const struct packet *packet, enum cause cause) {
    __u64 key = shun_key(&packet->flow);
    struct shun shun = {.until = packet->now + SHUNNED_NS, .cause = cause};
    bpf_map_update_elem(&shuns, &key, &shun, BPF_ANY);
}

static __always_inline enum cause why_shunned(const struct packet *packet) {
    __u64 key = shun_key(&packet->flow);
    struct shun *shun = bpf_map_lookup_elem(&shuns, &key);
    return shun && shun->until > packet->now ? shun->cause : DELIVERABLE;
}
