/* Session affinity: a consumer's new flows go to the producer of its last. */
#pragma once

#include "producer.h"

/* Sets the producer and the served tuple of packet->flow. */
static __always_inline enum outcome assign_producer(struct __sk_buff *skb, struct packet *packet) {
    const struct route *route = &packet->route;
    __u64 timeout = (route->flags >> ROUTE_AFFINITY_SHIFT) * SECOND_NS;
    if (!timeout)
        return pick_producer(skb, seed_of(&packet->flow.dialled));

    struct affinity *known = FIND(affinities, &route->id);
    struct affinity last = known ? *known : (struct affinity){};
    bool stays = last.used + timeout > packet->now && choose(packet, route->picks, last.producer) &&
                 is_wanted(packet) && !is_doubtful(skb);
    /* Flows that start at once have the same seed, and so the same producer. */
    enum outcome outcome = stays ? CONTINUE : pick_producer(skb, mix(route->id, last.used));
    if (outcome != CONTINUE)
        return outcome;
    last = (struct affinity){.producer = packet->flow.producer, .used = packet->now};
    if (known)
        *known = last;
    else
        STORE(affinities, &route->id, &last, BPF_NOEXIST);
    return CONTINUE;
}
