/* Matches a packet to its route and flow. Each matcher returns CONTINUE to have it delivered,
 * OUTCOME_PASSED if the packet is not of its kind, or the reason to drop it. */
#pragma once

#include "affinity.h"
#include "cookie.h"
#include "deliver.h"
#include "fragment.h"
#include "handshake.h"
#include "inbound.h"
#include "open.h"
#include "return.h"

/* Checks packet->flow against its route and its producer as they are now. */
__noinline int check_flow(void) {
    CURRENT_PACKET(OUTCOME_FAILED);
    if (is_inbound(&packet->flow))
        return check_answer(packet);
    if (!load_route() || rule_of(&packet->route) != packet->flow.route || !keep_producer(packet))
        return OUTCOME_WITHDRAWN;
    return packet->route.deadline <= packet->now ? OUTCOME_EXPIRED : check_sender(packet);
}

__noinline int match_reply(void) {
    CURRENT_PACKET(OUTCOME_FAILED);
    struct tuple served = tuple_of(&packet->header, packet->from, SOURCE);
    struct flow *flow = load_flow(packet, &served);
    if (!flow)
        return OUTCOME_PASSED;
    packet->direction = TO_CONSUMER;
    packet->is_settled = packet->flow.packets[TO_CONSUMER];
    enum outcome outcome = check_flow();
    if (outcome == OUTCOME_PASSED ? packet->is_answer : outcome != OUTCOME_BAD_GRANT)
        note_packet(flow, &packet->header, TO_CONSUMER);
    return outcome;
}

/* Gives a request a flow to whichever producer takes new ones now. */
static __always_inline enum outcome start_flow(struct __sk_buff *skb, struct packet *packet,
                                               bool is_new) {
    const struct tuple *dialled = &packet->flow.dialled;
    packet->has_flow = false;
    if (packet->route.flags & ROUTE_CHECKS_SOURCE &&
        !is_guarded(packet->from, &dialled->client, GUARD_SOURCE))
        return OUTCOME_BAD_SOURCE;
    /* Its header would be missing. */
    if (names_caller(packet) && is_under_way(&packet->header))
        return OUTCOME_WITHDRAWN;
    enum outcome outcome = assign_producer(skb, packet);
    if (outcome == OUTCOME_NO_PRODUCER && packet->route.flags & ROUTE_FALLS_THROUGH)
        return OUTCOME_PASSED;
    if (outcome == CONTINUE)
        outcome = check_sender(packet);
    if (outcome != CONTINUE)
        return outcome;
    return open_flow(is_new);
}

/* Its consumer is about to get a reset. */
static __always_inline enum outcome cut_off(struct flow *flow, const struct header *header,
                                            enum outcome outcome) {
    if (flow && header->protocol == IPPROTO_TCP) {
        note_packet(flow, header, TO_PRODUCER);
        flow->ended[TO_CONSUMER] |= TCP_RST;
    }
    return outcome;
}

/* Whether another node's request may go on. A connection outlives its producer's place in the
 * slices, until the consumer's node resets it. */
static __always_inline bool may_enter(const struct packet *packet) {
    const struct flow *flow = &packet->flow;
    bool is_connected = packet->has_flow && is_under_way(&packet->header) &&
                        flow->packets[TO_CONSUMER] && !was_reset(flow);
    return is_connected || is_entrance(packet->label.subject, &flow->dialled);
}

__noinline int match_request(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct header *header = &packet->header;
    packet->tuple = tuple_of(header, packet->from, DESTINATION);
    struct flow *flow = load_dialled_flow(packet, &packet->tuple);
    if (packet->from & TUNNEL_CONSUMER_HOP && !may_enter(packet)) {
        packet->has_flow = false;
        return OUTCOME_NOT_ALLOWED;
    }
    if (!load_route()) {
        if (flow && is_under_way(header))
            return cut_off(flow, header, OUTCOME_WITHDRAWN);
        /* The address may be someone's real one again. */
        if (flow)
            forget_choice(flow);
        packet->has_flow = false;
        return OUTCOME_PASSED;
    }
    if (packet->route.deadline <= packet->now)
        return cut_off(flow, header, OUTCOME_EXPIRED);

    bool is_tcp = header->protocol == IPPROTO_TCP;
    bool is_valid = flow && packet->flow.route == rule_of(&packet->route) && keep_producer(packet);
    if (flow && is_under_way(header) && !is_valid)
        return cut_off(flow, header, OUTCOME_WITHDRAWN);

    __u32 socket = is_tcp ? 0 : bpf_get_socket_cookie(skb),
          known = *consumers_socket(&packet->flow);
    bool is_another = socket && known && socket != known;
    enum outcome outcome;
    packet->is_settled =
        is_valid && (is_tcp ? !is_syn(header) : !is_another && is_still_usable(skb, packet));
    if (packet->is_settled) {
        outcome = check_sender(packet);
    } else {
        outcome = start_flow(skb, packet, !is_valid || (is_tcp && is_closed(&packet->flow)));
        packet->tuple = packet->flow.served;
        flow = outcome == CONTINUE ? load_flow(packet, &packet->tuple) : NULL;
    }
    /* The other node keeps a connection whose producer has left the slices, so only this one can
     * tell that the producer has gone. */
    if (outcome == OUTCOME_NO_INTERFACE && is_tunnelled(packet->from) && is_under_way(header))
        return OUTCOME_WITHDRAWN;
    if (outcome == CONTINUE && packet->is_returned)
        outcome = check_second_offer(packet);
    if (outcome == CONTINUE && is_returnable(packet) && is_direct(packet) && has_crashed(skb)) {
        packet->has_flow = false;
        return OUTCOME_NO_PRODUCER;
    }
    if (outcome != CONTINUE || !flow)
        return outcome == CONTINUE ? OUTCOME_FLOWS_FULL : outcome;

    if (is_syn(header))
        __builtin_memset(flow->acknowledged, 0, sizeof *flow - offsetof(struct flow, acknowledged));
    if (!packet->has_opened || is_tcp)
        note_packet(flow, header, TO_PRODUCER);
    if (packet->from & TUNNEL_CONSUMER_HOP) {
        packet->flow.return_to = packet->outer[SOURCE];
        move_flow(flow, packet->label.account);
    } else {
        read_return_macs(skb, &packet->flow.return_to);
        if (socket)
            *consumers_socket(flow) = socket;
        if (packet->flow.served.hop & TUNNEL_PRODUCER_HOP)
            *producers_node(&packet->flow) = packet->member.node;
        else
            *is_abandoned(&packet->flow) = false;
    }
    flow->return_to = packet->flow.return_to;
    return CONTINUE;
}

/* An error must quote a flow of the hop that it came from, and be addressed to that packet's
 * sender. A UDP socket may have a flow with each producer, and its error is for the one that it
 * asked last. */
__noinline int match_icmp_error(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct header *header = &packet->header;
    struct header *quoted = &packet->quoted;
    if (!read_network(skb, quoted, header->transport_offset + ICMP_HEADER_LENGTH,
                      header->is_ipv4) ||
        !has_ports(quoted) ||
        !same_address(&quoted->address[SOURCE], &header->address[DESTINATION]))
        return OUTCOME_PASSED;
    /* The quoted bytes are the ICMP message's payload. An IPv4 header's own checksum offsets a
     * change to its addresses. */
    quoted->checksum_offset = header->checksum_offset;
    quoted->checksums_addresses = !header->is_ipv4;

    struct tuple tuple = tuple_of(quoted, packet->from, DESTINATION);
    if (load_flow(packet, &tuple)) {
        packet->direction = TO_CONSUMER;
        return check_flow();
    }
    if (is_guarded(packet->from, &quoted->address[DESTINATION], GUARD_SERVED))
        return OUTCOME_NO_FLOW;
    tuple = tuple_of(quoted, packet->from, SOURCE);
    if (load_dialled_flow(packet, &tuple))
        return check_flow();
    return load_route() && !(packet->route.flags & ROUTE_FALLS_THROUGH) ? OUTCOME_NO_FLOW
                                                                        : OUTCOME_PASSED;
}

/* What matched nothing passes on, unless it is to an address that this hop dials, or from one that
 * it serves: the node's routing table might then hand it to another tenant. */
static __always_inline enum outcome check_guards(const struct packet *packet) {
    const struct header *header = &packet->header;
    if (is_remote(packet->from))
        return is_tunnelled(packet->from) ? OUTCOME_NO_FLOW : OUTCOME_BAD_GRANT;
    if (is_neighbour_discovery(header))
        return OUTCOME_PASSED;
    const __u8 *guard = guard_of(packet->from, &header->address[DESTINATION], GUARD_DIALLED);
    if (guard)
        return *guard == GUARD_SILENT ? OUTCOME_NO_INTERFACE : OUTCOME_NOT_ALLOWED;
    if (is_guarded(packet->from, &header->address[SOURCE], GUARD_SERVED))
        return OUTCOME_NO_FLOW;
    return OUTCOME_PASSED;
}

/* Carries the packet in packet->header, or refuses it, or finds that it is not ours. */
static __always_inline enum outcome handle(struct __sk_buff *skb, struct packet *packet) {
    const struct header *header = &packet->header;
    enum outcome outcome = OUTCOME_PASSED;
    if (header->piece == LATER_FRAGMENT) {
        outcome = load_fragments_flow(packet);
        if (outcome == CONTINUE)
            outcome = check_flow();
    } else if (is_icmp_error(header)) {
        outcome = match_icmp_error(skb);
    } else if (has_ports(header)) {
        if (!(packet->from & TUNNEL_CONSUMER_HOP))
            outcome = match_reply();
        if (outcome == OUTCOME_PASSED && !packet->is_answer)
            outcome = match_request(skb);
        /* So that the rest of a datagram that is dropped is dropped too. */
        if (header->piece == FIRST_FRAGMENT && packet->has_flow)
            remember_fragment(packet);
    }

    if (outcome == CONTINUE && header->tcp_flags & TCP_SYN)
        outcome = withhold_cookie(skb);
    if (outcome == CONTINUE && names_caller(packet))
        outcome = packet->direction == TO_PRODUCER ? name_request(skb) : name_reply(skb);
    if (outcome == CONTINUE)
        outcome = deliver(skb);
    if (outcome == OUTCOME_PASSED)
        outcome = check_guards(packet);
    bool leads_nowhere = outcome == OUTCOME_NOT_ALLOWED || outcome == OUTCOME_NO_PRODUCER;
    if ((leads_nowhere || outcome == OUTCOME_NO_INTERFACE) && is_returnable(packet))
        return_request(skb, packet,
                       outcome == OUTCOME_NO_PRODUCER ? CRASHED_PRODUCER : UNKNOWN_PRODUCER);
    else if (leads_nowhere || outcome == OUTCOME_WITHDRAWN || outcome == OUTCOME_EXPIRED ||
             (outcome == OUTCOME_NO_FLOW && is_tunnelled(packet->from)))
        refuse(skb, packet);
    return outcome;
}
