/* A node that cannot deliver a datagram or a SYN sends it back. The consumer's node then offers it
 * to the other producers, so nothing is lost while there is one. */
#pragma once

#include "flow.h"
#include "refuse.h"
#include "shun.h"
#include "translate.h"

/* On a request that comes in from its consumer for the second time. */
#define RETURNED_MARK 0x3056

static __always_inline bool is_returnable(const struct packet *packet) {
    return packet->from & TUNNEL_CONSUMER_HOP && has_ports(&packet->header) &&
           !is_under_way(&packet->header);
}

static __always_inline void return_request(struct __sk_buff *skb, struct packet *packet,
                                           enum cause cause) {
    packet->is_answered = is_within_rate(mix(packet->from, packet->label.account),
                                         REFUSALS_PER_SECOND, packet->now) &&
                          send_tunnelled(skb, TUNNEL_PONG, packet->label.subject, cause);
}

/* Makes a returned request what its consumer sent, and has it come in from there again. */
__noinline int take_back(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_FAILED);
    struct flow *flow = &packet->flow;
    struct tuple served = tuple_of(&packet->header, packet->from, DESTINATION);
    if (!has_ports(&packet->header) || !load_flow(packet, &served))
        return OUTCOME_NO_FLOW;
    shun(packet, packet->label.account);
    __u8 macs[2 * ETH_ALEN] = {};
    __builtin_memcpy(macs + ETH_ALEN, &flow->return_to, ETH_ALEN);
    flow->served = flow->dialled;
    skb->mark = RETURNED_MARK;
    /* The rest of a fragmented datagram has been dropped there. */
    packet->is_answered =
        packet->header.piece == WHOLE && !translate(skb) &&
        !bpf_skb_store_bytes(skb, 0, macs, sizeof macs, 0) &&
        bpf_redirect(ifindex_of(flow->dialled.hop), BPF_F_INGRESS) == TCX_REDIRECT;
    return OUTCOME_RETURNED;
}

/* What becomes of a returned request that has been given a producer again. */
static __always_inline enum outcome check_second_offer(const struct packet *packet) {
    enum cause cause = why_shunned(packet);
    return !cause                      ? CONTINUE
           : cause == CRASHED_PRODUCER ? OUTCOME_NO_PRODUCER
                                       : OUTCOME_NO_INTERFACE;
}
