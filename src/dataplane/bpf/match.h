/* Matches a packet to its route and flow. Each matcher returns CONTINUE to have it delivered,
 * OUTCOME_PASSED if the packet is not of its kind, or the reason to drop it. */
#pragma once

#include "deliver.h"
#include "fragment.h"

/* Looks for the flow of a packet, or of a quoted one, whose service is on the given side. */
static __always_inline struct flow *flow_at_producer(struct trip *trip, const struct header *header,
                                                     enum side service) {
    trip->flow_key = (struct flow_key){
        .hop = trip->from,
        .service = header->address[service],
        .client = header->address[!service],
        .service_port = header->port[service],
        .client_port = header->port[!service],
        .protocol = header->protocol,
    };
    return bpf_map_lookup_elem(&flows, &trip->flow_key);
}

/* Looks for the route of a packet, or of a quoted one, whose dialled address is on the given side.
 */
static __always_inline enum outcome
route_at_consumer(struct trip *trip, const struct header *header, enum side dialled) {
    struct route_key key = {
        .origin = trip->from,
        .address = header->address[dialled],
        .port = header->port[dialled],
        .protocol = header->protocol,
    };
    if (!load_route(trip, &key))
        return OUTCOME_PASSED;
    start_flow_key(trip, &header->address[!dialled]);
    return check_route(trip);
}

static __noinline enum outcome match_reply(struct trip *trip) {
    struct flow *flow = flow_at_producer(trip, &trip->header, SOURCE);
    if (!flow)
        return OUTCOME_PASSED;
    note_packet(flow, trip, TO_CONSUMER);
    trip->flow = *flow;
    remember_fragment(trip, TO_CONSUMER);
    return check_flow(trip);
}

/* Stable, so that a retransmitted SYN, or a connection whose flow was lost, picks as it did before.
 */
static __always_inline __u32 connection_seed(const struct header *header) {
    return (header->address[SOURCE].words[3] ^ header->port[SOURCE]) * 0x9e3779b1 >> 16;
}

static __noinline enum outcome match_request(struct __sk_buff *skb, struct trip *trip) {
    const struct header *header = &trip->header;
    enum outcome outcome = route_at_consumer(trip, header, DESTINATION);
    if (outcome != CONTINUE)
        return outcome;

    __be16 port = header->port[SOURCE];
    bool is_tcp = header->protocol == IPPROTO_TCP;
    bool is_syn = (header->tcp_flags & (TCP_SYN | TCP_ACK)) == TCP_SYN;
    struct flow *flow = is_tcp ? find_flow(trip, 0, port) : NULL;
    bool is_pinned = flow && !is_syn && keep_producer(trip, trip->flow_key.hop) &&
                     is_reachable(trip->flow_key.hop);
    if (!is_pinned) {
        if (!pick_producer(trip, is_tcp ? connection_seed(header) : bpf_get_prandom_u32() >> 1))
            return OUTCOME_NO_INTERFACE;
        if (!is_tcp)
            flow = find_flow(trip, trip->producer.hop, port);
        if (!flow || trip->flow_key.hop != trip->producer.hop)
            flow = open_flow(trip, port);
    }
    if (!flow)
        return OUTCOME_FLOWS_FULL;

    if (is_syn)
        flow->state = 0;
    note_packet(flow, trip, TO_PRODUCER);
    read_return_macs(skb, flow->return_macs);
    trip->flow.route = trip->route.id;
    remember_fragment(trip, TO_PRODUCER);
    return CONTINUE;
}

/* A UDP socket may have a flow with each producer. The error is for the one heard from last. */
static __noinline enum outcome match_error_from_consumer(struct trip *trip) {
    enum outcome outcome = route_at_consumer(trip, &trip->quoted, SOURCE);
    if (outcome != CONTINUE)
        return outcome;
    __be16 port = trip->quoted.port[DESTINATION];
    __u64 latest = 0, hop = 0;
    for (__u32 i = 0; i < MAX_MEMBERS && i < trip->route.member_count; i++) {
        struct flow *flow = find_flow(trip, trip->route.members[i].hop, port);
        if (flow && flow->last_seen > latest) {
            latest = flow->last_seen;
            hop = trip->flow_key.hop;
        }
    }
    return find_flow(trip, hop, port) && keep_producer(trip, hop) ? CONTINUE : OUTCOME_NO_FLOW;
}

/* An error must quote a flow of the hop that it came from, and be addressed to that packet's
 * sender. */
static __noinline enum outcome match_icmp_error(struct __sk_buff *skb, struct trip *trip,
                                                enum direction *direction) {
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

    struct flow *flow = flow_at_producer(trip, quoted, DESTINATION);
    if (flow) {
        *direction = TO_CONSUMER;
        trip->flow = *flow;
        return check_flow(trip);
    }
    if (is_guarded(trip->from, &quoted->address[DESTINATION], GUARD_SERVED))
        return OUTCOME_NO_FLOW;
    return match_error_from_consumer(trip);
}

/* What matched nothing passes on, unless it is to an address that this hop dials, or from one that
 * it serves: the node's routing table might then hand it to another tenant. */
static __always_inline enum outcome check_guards(const struct trip *trip) {
    const struct header *header = &trip->header;
    if (is_remote(trip->from))
        return OUTCOME_BAD_GRANT;
    if (is_neighbour_discovery(header))
        return OUTCOME_PASSED;
    if (is_guarded(trip->from, &header->address[DESTINATION], GUARD_DIALLED))
        return OUTCOME_NOT_ALLOWED;
    if (is_guarded(trip->from, &header->address[SOURCE], GUARD_SERVED))
        return OUTCOME_NO_FLOW;
    return OUTCOME_PASSED;
}
