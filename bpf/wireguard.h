/* The tunnel's format inside WireGuard: an IPv6 header whose addresses each start with a node's
 * public key, by which the device finds the peer and checks the sender. Their other halves hold the
 * label. No stack ever sees that header, so it needs no addresses, routes or firewall rules. */
#pragma once

#include "outer.h"
#include "packet.h"

static __always_inline struct address address_of(__u64 key, __u64 rest) {
    __u64 halves[2] = {key, bpf_cpu_to_be64(rest)};
    return *(struct address *)halves;
}

static __always_inline __u64 half_of(const struct address *address, int half) {
    return ((const __u64 *)address)[half];
}

/* Returns the ifindex to send the packet on, or 0. */
static __always_inline __u32 enter_wireguard(struct __sk_buff *skb, const struct packet *packet,
                                             const struct label *label) {
    const struct way *way = &packet->remote.way;
    struct outer outer __attribute__((aligned(8))) = {
        .source = address_of(way->own_key, (__u64)label->naming << 32 | label->account),
        .destination = address_of(way->key, (__u64)label->kind << SUBJECT_BITS | label->subject),
    };
    /* The kernel can be told of a tunnel only once for each buffer, and the sweeper reuses its own.
     */
    bool must_tell = skb->gso_size || skb->protocol != bpf_htons(ETH_P_IPV6);
    return push_outer(skb, &outer, packet->header.is_ipv4,
                      must_tell ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 : 0)
               ? 0
               : ifindex_of(way->device);
}

/* Makes the packet within a frame, and fills in packet->label and the sender in packet->outer. */
static __always_inline bool leave_wireguard(struct __sk_buff *skb, struct packet *packet) {
    struct outer outer __attribute__((aligned(8)));
    if (skb->protocol != bpf_htons(ETH_P_IPV6) || bpf_skb_change_head(skb, ETH_HLEN, 0) ||
        bpf_skb_load_bytes(skb, ETH_HLEN, &outer, sizeof outer))
        return false;
    __u64 key = half_of(&outer.source, 0), rest = bpf_be64_to_cpu(half_of(&outer.destination, 1));
    packet->label = (struct label){
        .subject = rest & SUBJECT_MASK,
        .account = bpf_be64_to_cpu(half_of(&outer.source, 1)),
        .naming = bpf_be64_to_cpu(half_of(&outer.source, 1)) >> 32,
        .kind = rest >> SUBJECT_BITS,
    };
    return COPY_ENTRY(&packet->outer[SOURCE], FIND(peer_keys, &key)) &&
           !pull_outer(skb, outer.next == IPPROTO_IPIP);
}
