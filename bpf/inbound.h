/* The connections that others open to an enclosed pod, by any way but ours. They take their room
 * among the flows, so one tenant's cost another nothing. */
#pragma once

#include "guard.h"
#include "open.h"

#define NEIGHBOUR_SOLICITATION 135
#define NEIGHBOUR_ADVERTISEMENT 136
/* Nothing that has crossed a router has this hop limit. */
#define ON_LINK 255

static __always_inline __u64 *answerable_until(struct flow *flow) {
    return &flow->producer;
}

static __always_inline bool is_on_link(struct __sk_buff *skb) {
    __u8 limit = 0;
    bpf_skb_load_bytes(skb, ETH_HLEN + offsetof(struct ipv6hdr, hop_limit), &limit, sizeof limit);
    return limit == ON_LINK;
}

/* Stands for a neighbour's asking for any of the pod's addresses. */
static __always_inline struct tuple solicitation_from(__u64 hop, const struct address *neighbour) {
    return (struct tuple){.hop = hop, .client = *neighbour, .protocol = IPPROTO_ICMPV6};
}

/* Judges a pod's packet by packet->flow, which has no route. Only the other end can prolong that.
 */
static __always_inline enum outcome check_answer(struct packet *packet) {
    const struct header *header = &packet->header;
    bool has_payload =
        header->offset + header->length > header->transport_offset + header->transport_length;
    packet->is_answer = packet->now < *answerable_until(&packet->flow) && !is_syn(header) &&
                        !(has_payload && is_closed(&packet->flow));
    packet->direction = packet->is_answer ? TO_CONSUMER : TO_PRODUCER;
    return OUTCOME_PASSED;
}

/* Enters packet->flow for its served tuple. */
__noinline int open_inbound(void) {
    CURRENT_PACKET(false);
    struct flow *flow = &packet->flow;
    struct enclosure *enclosure = FIND(enclosures, &packet->interface.id);
    if (!enclosure)
        return false;
    __builtin_memset(&flow->route, 0, sizeof *flow - offsetof(struct flow, route));
    flow->dialled = flow->served;
    flow->last_seen = packet->now;
    flow->account = enclosure->account;
    bool may_be_a_reply =
        flow->served.protocol == IPPROTO_UDP && packet->now < enclosure->wary_until;
    *answerable_until(flow) = may_be_a_reply ? 0 : packet->now;
    return insert_flow();
}

/* Looks at a packet on its way into an enclosed pod. */
__noinline int note_inbound(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_PASSED);
    const struct header *header = &packet->header;
    const struct interface *interface = &packet->interface;
    struct tuple served = tuple_of(header, interface->id, DESTINATION);
    bool is_to_reserved =
        has_ports(header) && is_reserved(interface, header->protocol, served.service_port);
    /* What the node itself sends came in by no interface. */
    if (is_to_reserved && skb->ingress_ifindex)
        return OUTCOME_NOT_ALLOWED;
    if (!is_to_reserved && !(interface->standing & INTERFACE_CONFINED))
        return OUTCOME_PASSED;
    if (is_neighbour_discovery(header) && header->icmp_type == NEIGHBOUR_SOLICITATION &&
        is_on_link(skb))
        served = solicitation_from(interface->id, &served.client);
    else if (!has_ports(header) || !is_guarded(interface->id, &served.service, GUARD_SOURCE))
        return OUTCOME_PASSED;

    struct flow *flow = load_flow(packet, &served);
    if (!flow && !is_under_way(header)) {
        packet->flow.served = served;
        open_inbound();
        flow = load_flow(packet, &served);
    }
    if (!flow || !is_inbound(flow) || (!*answerable_until(flow) && !is_syn(header)))
        return OUTCOME_PASSED;
    if (is_syn(header))
        __builtin_memset(flow->acknowledged, 0, sizeof *flow - offsetof(struct flow, acknowledged));
    note_packet(flow, header, TO_PRODUCER);
    *answerable_until(flow) =
        flow->ended[TO_PRODUCER] & TCP_RST
            ? 0
            : packet->now + (is_under_way(header) ? CONNECTION_IDLE_NS : FLOW_IDLE_NS);
    bpf_skb_load_bytes(skb, ETH_ALEN, &flow->return_to, ETH_ALEN);
    return OUTCOME_PASSED;
}
