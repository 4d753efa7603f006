/* What the `guards` map says of a hop's addresses and ports. */
#pragma once

#include "packet.h"

static __always_inline const __u8 *guard_of(__u64 hop, const struct address *address, __u64 role) {
    struct guard guard = {.hop = hop, .address = *address, .role = role};
    return FIND(guards, &guard);
}

static __always_inline bool is_guarded(__u64 hop, const struct address *address, __u64 role) {
    return guard_of(hop, address, role);
}

static __always_inline __u64 role_at(__u64 role, __u8 protocol, __be16 port) {
    return role | protocol << 8 | (__u64)port << 16;
}

static __always_inline bool is_entrance(__u64 producer, const struct tuple *tuple) {
    return is_guarded(producer, &tuple->service,
                      role_at(GUARD_ENTRANCE, tuple->protocol, tuple->service_port));
}

static __always_inline bool has_reserved(__u64 producer, __be16 port) {
    return is_guarded(producer, &(struct address){}, role_at(GUARD_RESERVED, IPPROTO_TCP, port));
}

static __always_inline bool is_reserved(const struct interface *interface, __u8 protocol,
                                        __be16 port) {
    return interface->standing & INTERFACE_RESERVES && protocol == IPPROTO_TCP &&
           has_reserved(interface->id, port);
}
