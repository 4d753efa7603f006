/* Puts a PROXY protocol header in front of a connection's first byte, on the consumer's node.
 *
 * The SYN's sequence number is lowered by the header's length. Once the producer has acknowledged
 * the header, nothing is rewritten again. Until then, only the one handshake that both halves were
 * seen of goes on, and none of the consumer's bytes below its own first. */
#pragma once

#include "caller.h"
#include "flow.h"

/* On a segment that comes in from its consumer for the second time, behind the header. */
#define BEHIND_HEADER_MARK 0x3058
#define AHEAD_AT_MOST (1u << 30)
/* After this long, no SYN cookie from the handshake or before it is good any more. */
#define COOKIE_LIFETIME_NS (150 * SECOND_NS)

enum phase { ENDED, SYN_SENT, ANSWERED, DELIVERED };

/* Both ends' first bytes, the producer's by its low 30 bits, and the phase. */
static __always_inline __u64 handshake_of(__u32 consumers_first, __u32 producers_first,
                                          enum phase phase) {
    return (__u64)consumers_first << 32 | producers_first << 2 | phase;
}

static __always_inline enum phase phase_of(__u64 handshake) {
    return handshake & 3;
}

static __always_inline __u32 consumers_first(__u64 handshake) {
    return handshake >> 32;
}

static __always_inline __u32 past_producers_first(__u64 handshake, __u32 number) {
    return (number - ((__u32)handshake >> 2)) % AHEAD_AT_MOST;
}

static __always_inline bool may_meet_cookie(const struct details *kept, __u64 now) {
    return kept->opened + COOKIE_LIFETIME_NS > now;
}

static __always_inline bool names_caller(const struct packet *packet) {
    return packet->route.flags & ROUTE_NAMES_CALLER && packet->header.protocol == IPPROTO_TCP;
}

static __always_inline enum outcome begin_handshake(struct __sk_buff *skb, struct packet *packet,
                                                    struct details *kept) {
    struct header *header = &packet->header;
    struct caller *caller = FIND(callers, &packet->route.id);
    if (!caller)
        return OUTCOME_NO_INTERFACE;
    kept->handshake = ENDED;
    kept->stamp = caller->stamp;
    kept->caller_length = caller->length;
    kept->opened = packet->now;
    __u32 length = fixed_length(header) + kept->caller_length;
    /* One that comes back from another node has been lowered once. */
    __u32 lowered = header->sequence - (packet->is_returned ? 0 : length);
    __sync_lock_test_and_set(&kept->handshake, handshake_of(lowered + length + 1, 0, SYN_SENT));
    bool has_failed = payload_length(skb, header)
                          ? become_segment(skb, lowered, header->tcp_flags, 0, 0)
                          : set_number(skb, header, SEQUENCE, lowered);
    return has_failed ? OUTCOME_FAILED : CONTINUE;
}

/* Sends the header instead of a bare ACK, and ahead of anything else. */
static __always_inline enum outcome send_header(struct __sk_buff *skb, struct packet *packet,
                                                const struct details *kept, __u64 handshake) {
    struct header *header = &packet->header;
    if ((header->tcp_flags & (TCP_SYN | TCP_ACK)) != TCP_ACK ||
        header->sequence - consumers_first(handshake) >= AHEAD_AT_MOST)
        return OUTCOME_NO_FLOW;
    /* The producer then sends its first bytes again if need be, and those alone prove that its
     * acknowledgment is of this handshake. */
    if (set_number(skb, header, ACKNOWLEDGMENT,
                   header->acknowledgment -
                       past_producers_first(handshake, header->acknowledgment)))
        return OUTCOME_FAILED;
    if (packet->is_behind_header) {
        packet->naming = NAMED_OPENING;
        return CONTINUE;
    }
    if (payload_length(skb, header) || header->tcp_flags & TCP_FIN) {
        skb->mark = BEHIND_HEADER_MARK;
        bpf_clone_redirect(skb, skb->ifindex, BPF_F_INGRESS);
        skb->mark = 0;
    }
    __u32 sequence = consumers_first(handshake) - fixed_length(header) - kept->caller_length;
    packet->is_header = true;
    return become_segment(skb, sequence, TCP_ACK | TCP_PSH, kept->stamp, kept->caller_length)
               ? OUTCOME_WITHDRAWN
               : CONTINUE;
}

__noinline int name_request(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct header *header = &packet->header;
    struct details *kept = FIND(details, &packet->flow.served);
    if (header->piece != WHOLE || !kept)
        return header->piece == WHOLE ? OUTCOME_WITHDRAWN : OUTCOME_NO_FLOW;
    packet->naming = NAMED;
    if (is_syn(header))
        return begin_handshake(skb, packet, kept);
    __u64 handshake = *(volatile __u64 *)&kept->handshake;
    /* A reset from either end is final. What follows it could start a connection with a SYN cookie.
     */
    if (header->tcp_flags & TCP_RST) {
        if (phase_of(handshake) != SYN_SENT)
            __sync_val_compare_and_swap(&kept->handshake, handshake, ENDED);
        return CONTINUE;
    }
    switch (phase_of(handshake)) {
    case DELIVERED:
        packet->naming = may_meet_cookie(kept, packet->now) ? NAMED_OPEN : NAMED;
        return CONTINUE;
    case ANSWERED:
        return send_header(skb, packet, kept, handshake);
    case SYN_SENT:
        return OUTCOME_NO_FLOW;
    default:
        return OUTCOME_WITHDRAWN;
    }
}

/* Follows the handshake, and keeps the consumer from seeing an acknowledgment of less than its SYN.
 */
__noinline int name_reply(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_FAILED);
    struct header *header = &packet->header;
    struct details *kept = has_ports(header) ? FIND(details, &packet->flow.served) : NULL;
    if (!kept)
        return CONTINUE;
    __u64 handshake = *(volatile __u64 *)&kept->handshake, next = handshake;
    enum phase phase = phase_of(handshake);
    __u32 first = consumers_first(handshake), length = fixed_length(header) + kept->caller_length;
    bool has_ack = header->tcp_flags & TCP_ACK, is_opening = phase == SYN_SENT || phase == ANSWERED;
    bool falls_short = is_opening && has_ack && first - header->acknowledgment - 1 < length;
    if (header->tcp_flags & TCP_RST) {
        next = phase == SYN_SENT && !falls_short ? handshake : ENDED;
    } else if (header->tcp_flags & TCP_SYN) {
        next = handshake_of(first, header->sequence + 1, ANSWERED);
        if (!falls_short || header->acknowledgment != first - length ||
            (phase == ANSWERED && next != handshake))
            return OUTCOME_NO_FLOW;
    } else if (phase == ANSWERED && has_ack && header->acknowledgment - first < AHEAD_AT_MOST &&
               !past_producers_first(handshake, header->sequence)) {
        next = handshake | DELIVERED;
    }
    if (next != handshake)
        __sync_val_compare_and_swap(&kept->handshake, handshake, next);
    return falls_short && set_number(skb, header, ACKNOWLEDGMENT, first) ? OUTCOME_FAILED
                                                                         : CONTINUE;
}
