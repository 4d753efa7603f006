/* The wire format between nodes: an outer IPv6 header from the sender's SID to the peer's, with the
 * grant in the 48 bits of the destination that a SID leaves zero. Consecutive releases share it. */
#pragma once

#include "outer.h"
#include "packet.h"

static __always_inline __u64 grant_in(const struct address *sid) {
    return (__u64)(bpf_ntohl(sid->words[2]) & 0xffff) << 32 | bpf_ntohl(sid->words[3]);
}

static __always_inline bool has_sid_function(const struct address *sid) {
    return bpf_ntohl(sid->words[2]) >> 28 == 0xE;
}

/* The platform's own SRv6 traffic carries no grant, and so is never taken for ours. */
static __always_inline bool is_wrapped(const struct header *header) {
    const struct address *source = &header->address[SOURCE],
                         *destination = &header->address[DESTINATION];
    return (header->protocol == IPPROTO_IPV6 || header->protocol == IPPROTO_IPIP) &&
           has_sid_function(source) && !grant_in(source) && has_sid_function(destination) &&
           grant_in(destination);
}

static __noinline long wrap(struct __sk_buff *skb, const struct packet *packet, __u64 hop,
                            __u64 flags) {
    struct outer outer = {
        /* The label lets the fabric spread flows over its links without reordering any. */
        .version_and_label = bpf_htonl((hop ^ packet->flow.served.client_port) & 0xfffff),
        .source = packet->own_sid,
        .destination = packet->peer,
    };
    outer.destination.words[2] |= bpf_htonl(hop >> 32 & 0xffff);
    outer.destination.words[3] = bpf_htonl((__u32)hop);
    return push_outer(skb, &outer, packet->header.is_ipv4, flags);
}

/* Notes who sent the packet, for check_sender to judge. */
static __always_inline void note_sender(struct packet *packet, const struct address *granting,
                                        const struct address *sender,
                                        const struct address *receiver) {
    packet->from = FABRIC_HOP | grant_in(granting);
    packet->outer[SOURCE] = *sender;
    packet->outer[DESTINATION] = *receiver;
    for (int side = SOURCE; side <= DESTINATION; side++) {
        packet->outer[side].words[2] &= bpf_htonl(0xffff0000);
        packet->outer[side].words[3] = 0;
    }
}

/* Whether a packet from the fabric came between the SIDs that its flow has. */
static __always_inline enum outcome check_sender(const struct packet *packet) {
    bool is_genuine = !(packet->from & FABRIC_HOP) ||
                      (same_address(&packet->outer[SOURCE], &packet->peer) &&
                       same_address(&packet->outer[DESTINATION], &packet->own_sid));
    return is_genuine ? CONTINUE : OUTCOME_BAD_GRANT;
}

static __always_inline long unwrap(struct __sk_buff *skb, struct packet *packet) {
    const struct header *header = &packet->header;
    if (header->transport_offset != ETH_HLEN + OUTER_LENGTH)
        return -1;
    note_sender(packet, &header->address[DESTINATION], &header->address[SOURCE],
                &header->address[DESTINATION]);
    return pull_outer(skb, header->protocol == IPPROTO_IPIP);
}
