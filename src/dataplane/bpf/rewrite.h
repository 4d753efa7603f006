/* Changes header fields and keeps every checksum right. Each returns nonzero on failure. */
#pragma once

#include "header.h"

/* `pseudo` is BPF_F_PSEUDO_HDR for a packet's own header and 0 for one that ICMP quotes. */
static __noinline long set_address(struct __sk_buff *skb, struct header *header, enum side side,
                                   struct address *new, __u32 pseudo) {
    struct address *old = side == SOURCE ? &header->address[SOURCE] : &header->address[DESTINATION];
    if (same_address(old, new))
        return 0;
    __u32 change = bpf_csum_diff(old->words, sizeof *old, new->words, sizeof *new, 0);
    long error;
    if (header->is_ipv4) {
        __u32 at = header->offset + offsetof(struct iphdr, saddr) + side * 4;
        error = bpf_skb_store_bytes(skb, at, &new->words[3], 4, 0)
                    ?: bpf_l3_csum_replace(skb, header->offset + offsetof(struct iphdr, check), 0,
                                           change, 0);
    } else {
        __u32 at = header->offset + offsetof(struct ipv6hdr, saddr) + side * 16;
        error = bpf_skb_store_bytes(skb, at, new, 16, pseudo ? BPF_F_RECOMPUTE_CSUM : 0);
    }
    if (error || !header->checksum_offset || !header->checksums_addresses)
        return error;
    return bpf_l4_csum_replace(skb, header->checksum_offset, 0, change,
                               header->checksum_flags | pseudo);
}

static __noinline long set_port(struct __sk_buff *skb, struct header *header, enum side side,
                                __be16 new) {
    __be16 old = side == SOURCE ? header->port[SOURCE] : header->port[DESTINATION];
    if (old == new)
        return 0;
    return bpf_skb_store_bytes(skb, header->transport_offset + side * 2, &new, sizeof new, 0)
               ?: bpf_l4_csum_replace(skb, header->checksum_offset, old, new,
                                      header->checksum_flags | sizeof new);
}

static __always_inline long set_fragment_id(struct __sk_buff *skb, struct header *header,
                                            __u32 new) {
    if (!header->is_ipv4)
        return bpf_skb_store_bytes(skb, header->fragment_id_offset, &new, 4, BPF_F_RECOMPUTE_CSUM);
    __u16 id = new;
    return bpf_skb_store_bytes(skb, header->fragment_id_offset, &id, sizeof id, 0)
               ?: bpf_l3_csum_replace(skb, header->offset + offsetof(struct iphdr, check),
                                      header->fragment_id, id, sizeof id);
}
