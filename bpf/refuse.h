/* Tells a sender why its packet was not carried. */
#pragma once

#include "answer.h"
#include "send.h"

#define REFUSALS_PER_SECOND 1000

/* Tells one of this node's consumers at once that it has no route, rather than let it time out. */
static __always_inline void refuse(struct __sk_buff *skb, struct packet *packet) {
    const struct header *header = &packet->header;
    if (is_remote(packet->from) || packet->direction != TO_PRODUCER || !has_ports(header) ||
        header->tcp_flags & TCP_RST ||
        !is_within_rate(packet->from, REFUSALS_PER_SECOND, packet->now))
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
