/* Finds the route for a prefix or a range of ports. The agent cuts the ranges under each prefix so
 * that none overlap. */
#pragma once

#include "guard.h"

#define ADDRESS_BITS 128
#define PORT_AND_PROTOCOL_BITS 24

static __always_inline const struct route_key *span_of(const struct tuple *dialled, __u8 kind,
                                                       const struct address *address, __u32 bits) {
    struct span span = {
        .length = SPAN_HEAD_BITS + bits,
        .origin = dialled->hop,
        .kind = kind,
        .protocol = dialled->protocol,
        .port = dialled->service_port,
    };
    __builtin_memcpy(span.address, address, sizeof span.address);
    return bpf_map_lookup_elem(&spans, &span);
}

/* Loads packet->key if a range under this prefix has the dialled port. */
static __always_inline bool load_range(struct packet *packet, __u8 bits,
                                       const struct address *prefix) {
    const struct route_key *key =
        span_of(&packet->flow.dialled, bits, prefix, ADDRESS_BITS + PORT_AND_PROTOCOL_BITS);
    if (!key)
        return false;
    packet->key = *key;
    /* A deleted entry's memory may have gone to another. */
    return packet->key.origin == packet->flow.dialled.hop;
}

#define NO_PREFIX (-1)
#define FOUND (-2)

/* Tries the longest prefix of at most so many bits. If that lacks the port, returns the next length
 * to try. */
__noinline int try_prefix(__u32 longest) {
    CURRENT_PACKET(NO_PREFIX);
    const struct tuple *dialled = &packet->flow.dialled;
    __u8 kind = is_ipv4_mapped(&dialled->service) ? SPAN_IPV4_PREFIX : SPAN_IPV6_PREFIX;
    const struct route_key *prefix = span_of(dialled, kind, &dialled->service, longest);
    if (!prefix)
        return NO_PREFIX;
    __u8 bits = prefix->bits;
    return load_range(packet, bits, &prefix->address) ? FOUND : bits < 2 ? NO_PREFIX : bits - 2;
}

/* Loads packet->key for packet->flow.dialled. A single address owns all its ports. */
__noinline int find_span(void) {
    CURRENT_PACKET(false);
    const struct tuple *dialled = &packet->flow.dialled;
    if (load_range(packet, ADDRESS_BITS + 1, &dialled->service))
        return true;
    int next = ADDRESS_BITS;
    for (int tries = 0; tries < ADDRESS_BITS && next >= 0; tries++)
        next = try_prefix(next);
    return next == FOUND && !is_guarded(dialled->hop, &dialled->service, GUARD_DIALLED);
}
