/* A workload that no route concerns. Its ordinary packets cost one look into an array. */
#pragma once

#include "glance.h"
#include "vxlan.h"

static __always_inline bool is_bystander(const struct __sk_buff *skb) {
    __u32 ifindex = skb->ifindex, place = ifindex % BYSTANDER_PLACES;
    __u32 *holder = bpf_map_lookup_elem(&bystanders, &place);
    return holder && *holder == ifindex;
}

/* Whether it is sure not to pose as a tunnel's packet. */
static __always_inline bool is_harmless(const struct glance *seen) {
    return seen->ends.protocol == IPPROTO_TCP ||
           (seen->ends.port[DESTINATION] != bpf_htons(TUNNEL_PORT) && seen->has_first_byte &&
            seen->first_byte != VXLAN_HAS_NETWORK_ID >> 24);
}
