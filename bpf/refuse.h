/* Tells a sender why its packet was not carried. */
#pragma once

#include "answer.h"
#include "send.h"

#define REFUSALS_PER_SECOND 1000

/* Tells a sender at once that its packet leads nowhere, rather than let it time out. Either end of
 * a connection is told, but of a datagram only a consumer on this node. Across the fabric, each
 * node tells its own end. */
static __always_inline void refuse(struct __sk_buff *skb, struct packet *packet) {
    const struct header *header = &packet->header;
    bool is_told = header->protocol == IPPROTO_TCP
                       ? !(packet->from & FABRIC_HOP) && !(header->tcp_flags & TCP_RST)
                       : !is_remote(packet->from) && packet->direction == TO_PRODUCER;
    /* A producer is shared, so each of its consumers has an allowance of its own. */
    __u64 bucket =
        packet->direction == TO_CONSUMER ? mix(packet->from, packet->flow.account) : packet->from;
    if (!is_told || !has_ports(header) || !is_within_rate(bucket, REFUSALS_PER_SECOND, packet->now))
        return;
    int error = header->protocol == IPPROTO_TCP ? become_reset(skb) : become_error(skb, false, 0);
    packet->is_answered = !error && send_back(skb);
}

/* Only a packet with ports gets an answer: its sender could match nothing else to a socket. */
static __always_inline enum outcome refuse_too_big(struct __sk_buff *skb, struct packet *packet,
                                                   __u32 mtu) {
    packet->is_answered =
        has_ports(&packet->header) && !become_error(skb, false, mtu) && send_back(skb);
    return packet->is_answered ? OUTCOME_TOO_BIG : OUTCOME_TOO_BIG_UNANSWERED;
}
