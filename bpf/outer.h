/* Puts an IPv6 header around a packet, and takes it off again. */
#pragma once

#include "rewrite.h"

#define OUTER_LENGTH ((int)sizeof(struct ipv6hdr))
#define OUTER_HOP_LIMIT 64

/* Newer than some distributions' headers. The last is also newer than the minimum kernel. */
#define DECAP_L3_IPV4 (1ull << 7)
#define DECAP_L3_IPV6 (1ull << 8)
#define DECAP_IPXIP6 (1ull << 12)

struct outer {
    __be32 version_and_label;
    __be16 length;
    __u8 next, hop_limit;
    struct address source, destination;
};

/* `outer` has its label and addresses. `flags` tell the kernel that it has a tunnel to segment and
 * checksum. */
static __always_inline long push_outer(struct __sk_buff *skb, struct outer *outer, bool is_ipv4,
                                       __u64 flags) {
    __u32 length = skb->len - ETH_HLEN;
    if (length > 0xffff)
        return -1;
    outer->version_and_label |= bpf_htonl(6u << 28);
    outer->length = bpf_htons(length);
    outer->next = is_ipv4 ? IPPROTO_IPIP : IPPROTO_IPV6;
    outer->hop_limit = OUTER_HOP_LIMIT;
    flags |= BPF_F_ADJ_ROOM_FIXED_GSO;
    return bpf_skb_adjust_room(skb, OUTER_LENGTH, BPF_ADJ_ROOM_MAC, flags) ?:
           bpf_skb_store_bytes(skb, ETH_HLEN, outer, sizeof *outer, BPF_F_RECOMPUTE_CSUM) ?:
           set_ethertype(skb, false);
}

static __always_inline long pull_outer(struct __sk_buff *skb, bool is_ipv4) {
    __u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO | (is_ipv4 ? DECAP_L3_IPV4 : DECAP_L3_IPV6);
    /* Where the kernel has it, the extra flag lets a tap take a large batch unsegmented. */
    if (bpf_skb_adjust_room(skb, -OUTER_LENGTH, BPF_ADJ_ROOM_MAC, flags | DECAP_IPXIP6) &&
        bpf_skb_adjust_room(skb, -OUTER_LENGTH, BPF_ADJ_ROOM_MAC, flags))
        return -1;
    return set_ethertype(skb, is_ipv4);
}
