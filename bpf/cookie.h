/* Keeps from consumers the SYN cookies of a gateway whose sockets this node cannot see.
 *
 * Whoever knows a cookie can open a connection with any segment, and so without the header. Where
 * the sockets show, `check_naming` stops that segment. Elsewhere the cookie must stay unknown. One
 * has room for a window scale only in a timestamp, so an answer that has the first without the
 * second is no cookie. */
#pragma once

#include "guard.h"
#include "options.h"
#include "producer.h"

static __always_inline bool is_unseen_gateway(struct __sk_buff *skb, const struct packet *packet) {
    const struct tuple *served = &packet->flow.served;
    return !is_remote(served->hop) && !packet->has_seen_socket &&
           has_reserved(served->hop, served->service_port) &&
           !socket_state(skb, served, packet->workload.namespace, served->client_port);
}

/* For a SYN, and for its answer. The consumer takes a withheld one for lost, and tries again. */
__noinline int withhold_cookie(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct header *header = &packet->header;
    if (!is_unseen_gateway(skb, packet))
        return CONTINUE;
    if (packet->direction == TO_PRODUCER)
        return disable_option(skb, header, OPTION_TIMESTAMPS) ? OUTCOME_FAILED : CONTINUE;
    return find_option(skb, header, OPTION_WINDOW_SCALE) &&
                   !find_option(skb, header, OPTION_TIMESTAMPS)
               ? CONTINUE
               : OUTCOME_NO_FLOW;
}
