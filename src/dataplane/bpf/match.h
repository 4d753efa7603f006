/* Matches a packet to its route and flow. Each matcher returns CONTINUE to have it delivered,
 * OUTCOME_PASSED if the packet is not of its kind, or the reason to drop it. */
#pragma once

#include "deliver.h"
#include "former.h"
#include "fragment.h"
#include "producer.h"

/* Checks trip->flow against its route and its producer as they are now. */
__noinline int check_flow(void) {
    RESUME_TRIP(OUTCOME_FAILED);
    if (!load_route() || trip->route.id != trip->flow.route || !keep_producer(trip))
        return OUTCOME_WITHDRAWN;
    return trip->route.deadline <= trip->now ? OUTCOME_EXPIRED : check_sender(trip);
}

static __always_inline struct flow *load_served_flow(struct trip *trip,
                                                     const struct tuple *served) {
    struct flow *flow = load_flow(trip, served);
    if (flow || !has_former_flows())
        return flow;
    trip->flow.served = *served;
    adopt_flow();
    return load_flow(trip, served);
}

__noinline int match_reply(void) {
    RESUME_TRIP(OUTCOME_FAILED);
    struct tuple served = tuple_of(&trip->header, trip->from, SOURCE);
    struct flow *flow = load_served_flow(trip, &served);
    if (!flow)
        return OUTCOME_PASSED;
    trip->direction = TO_CONSUMER;
    enum outcome outcome = check_flow();
    if (outcome != OUTCOME_BAD_GRANT)
        note_packet(flow, &trip->header, TO_CONSUMER);
    return outcome;
}

/* Gives a request a flow to whichever producer takes new ones now. */
static __always_inline enum outcome start_flow(struct __sk_buff *skb, struct trip *trip,
                                               bool is_new) {
    const struct tuple *dialled = &trip->flow.dialled;
    trip->has_flow = false;
    if (trip->route.flags & ROUTE_CHECKS_SOURCE &&
        !is_guarded(trip->from, &dialled->client, GUARD_SOURCE))
        return OUTCOME_BAD_SOURCE;
    enum outcome outcome = pick_producer(skb);
    if (outcome == OUTCOME_NO_PRODUCER && trip->route.flags & ROUTE_FALLS_THROUGH)
        return OUTCOME_PASSED;
    if (outcome == CONTINUE)
        outcome = check_sender(trip);
    if (outcome != CONTINUE)
        return outcome;
    if (dialled->protocol == IPPROTO_UDP && has_former_flows() &&
        adopt_dialled_flow(trip->flow.served.hop) &&
        !choose(trip, trip->route.pool, trip->flow.producer))
        return OUTCOME_NO_INTERFACE;
    return open_flow(is_new);
}

/* Its consumer is about to get a reset. */
static __always_inline enum outcome cut_off(struct flow *flow, enum outcome outcome) {
    if (flow && flow->served.protocol == IPPROTO_TCP)
        flow->ended[TO_CONSUMER] |= TCP_RST;
    return outcome;
}

__noinline int match_request(struct __sk_buff *skb) {
    RESUME_TRIP(OUTCOME_FAILED);
    const struct header *header = &trip->header;
    const struct tuple dialled = tuple_of(header, trip->from, DESTINATION);
    struct flow *flow = load_dialled_flow(trip, &dialled);
    if (!load_route())
        return flow && !is_syn(header) ? cut_off(flow, OUTCOME_WITHDRAWN) : OUTCOME_PASSED;
    if (trip->route.deadline <= trip->now)
        return cut_off(flow, OUTCOME_EXPIRED);

    bool is_tcp = header->protocol == IPPROTO_TCP;
    if (!flow && is_tcp && has_former_flows() && adopt_dialled_flow(0))
        flow = load_dialled_flow(trip, &dialled);
    bool is_valid = flow && trip->flow.route == trip->route.id && keep_producer(trip);
    if (flow && is_tcp && !is_syn(header) && !is_valid)
        return cut_off(flow, OUTCOME_WITHDRAWN);

    enum outcome outcome;
    if (is_valid && (is_tcp ? !is_syn(header) : is_still_preferred(skb, trip))) {
        outcome = check_sender(trip);
    } else {
        outcome = start_flow(skb, trip, !is_valid || (is_tcp && is_closed(&trip->flow)));
        flow = outcome == CONTINUE ? load_dialled_flow(trip, &dialled) : NULL;
    }
    if (outcome != CONTINUE || !flow)
        return outcome == CONTINUE ? OUTCOME_FLOWS_FULL : outcome;

    if (is_syn(header))
        __builtin_memset(flow->acknowledged, 0, sizeof *flow - offsetof(struct flow, acknowledged));
    if (!trip->has_opened || is_tcp)
        note_packet(flow, header, TO_PRODUCER);
    if (trip->from & TUNNEL_CONSUMER_HOP) {
        trip->flow.return_to = trip->outer[SOURCE];
        move_flow(flow, trip->route.consumer);
    } else {
        read_return_macs(skb, &trip->flow.return_to);
    }
    flow->return_to = trip->flow.return_to;
    return CONTINUE;
}

/* An error must quote a flow of the hop that it came from, and be addressed to that packet's
 * sender. A UDP socket may have a flow with each producer, and its error is for the one that it
 * asked last. */
__noinline int match_icmp_error(struct __sk_buff *skb) {
    RESUME_TRIP(OUTCOME_FAILED);
    const struct header *header = &trip->header;
    struct header *quoted = &trip->quoted;
    if (!read_network(skb, quoted, header->transport_offset + ICMP_HEADER_LENGTH,
                      header->is_ipv4) ||
        !has_ports(quoted) ||
        !same_address(&quoted->address[SOURCE], &header->address[DESTINATION]))
        return OUTCOME_PASSED;
    /* The quoted bytes are the ICMP message's payload. An IPv4 header's own checksum offsets a
     * change to its addresses. */
    quoted->checksum_offset = header->checksum_offset;
    quoted->checksums_addresses = !header->is_ipv4;

    struct tuple tuple = tuple_of(quoted, trip->from, DESTINATION);
    if (load_served_flow(trip, &tuple)) {
        trip->direction = TO_CONSUMER;
        return check_flow();
    }
    if (is_guarded(trip->from, &quoted->address[DESTINATION], GUARD_SERVED))
        return OUTCOME_NO_FLOW;
    tuple = tuple_of(quoted, trip->from, SOURCE);
    if (load_dialled_flow(trip, &tuple))
        return check_flow();
    return load_route() && !(trip->route.flags & ROUTE_FALLS_THROUGH) ? OUTCOME_NO_FLOW
                                                                      : OUTCOME_PASSED;
}

/* What matched nothing passes on, unless it is to an address that this hop dials, or from one that
 * it serves: the node's routing table might then hand it to another tenant. */
static __always_inline enum outcome check_guards(const struct trip *trip) {
    const struct header *header = &trip->header;
    if (is_remote(trip->from))
        return is_tunnelled(trip->from) ? OUTCOME_NO_FLOW : OUTCOME_BAD_GRANT;
    if (is_neighbour_discovery(header))
        return OUTCOME_PASSED;
    const __u8 *guard = guard_of(trip->from, &header->address[DESTINATION], GUARD_DIALLED);
    if (guard)
        return *guard == GUARD_SILENT ? OUTCOME_NO_INTERFACE : OUTCOME_NOT_ALLOWED;
    if (is_guarded(trip->from, &header->address[SOURCE], GUARD_SERVED))
        return OUTCOME_NO_FLOW;
    return OUTCOME_PASSED;
}

/* Carries the packet in trip->header, or refuses it, or finds that it is not ours. */
static __always_inline enum outcome handle(struct __sk_buff *skb, struct trip *trip) {
    const struct header *header = &trip->header;
    enum outcome outcome = OUTCOME_PASSED;
    if (header->piece == LATER_FRAGMENT) {
        outcome = load_fragments_flow(trip);
        if (outcome == CONTINUE)
            outcome = check_flow();
    } else if (is_icmp_error(header)) {
        outcome = match_icmp_error(skb);
    } else if (has_ports(header)) {
        if (!(trip->from & TUNNEL_CONSUMER_HOP))
            outcome = match_reply();
        if (outcome == OUTCOME_PASSED)
            outcome = match_request(skb);
        /* So that the rest of a datagram that is dropped is dropped too. */
        if (header->piece == FIRST_FRAGMENT && trip->has_flow)
            remember_fragment(trip);
    }

    if (outcome == CONTINUE)
        return deliver(skb);
    if (outcome == OUTCOME_PASSED)
        outcome = check_guards(trip);
    if (outcome == OUTCOME_NOT_ALLOWED || outcome == OUTCOME_NO_PRODUCER ||
        outcome == OUTCOME_WITHDRAWN || outcome == OUTCOME_EXPIRED)
        refuse(skb, trip);
    return outcome;
}
