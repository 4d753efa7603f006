/* What the agent has done to every flow in turn, since no packet may come to do it. Each run of
 * these programs looks at one slot. */
#pragma once

#include "match.h"

/* Among a flow's `ended` flags: the sweeper has reset both ends. */
#define BOTH_TOLD 0x80

/* The flow in the next slot of the ring, if there is one. */
static __always_inline struct flow *next_flow(void) {
    struct ring *totals = only_entry(&ring);
    if (!totals || !totals->size)
        return NULL;
    struct slot *slot = slot_at(totals->swept = (totals->swept + 1) % totals->size);
    return slot ? bpf_map_lookup_elem(&flows, &slot->served) : NULL;
}

/* Makes the frame, which is long enough for either family, a reset for one end of packet->flow. It
 * answers the last acknowledgment from there. If that end has received more since, it is about to
 * send another, and is refused then. */
__noinline int forge_reset(struct __sk_buff *skb, bool is_consumer) {
    CURRENT_PACKET(-1);
    const struct flow *flow = &packet->flow;
    const struct tuple *tuple = is_consumer ? &flow->dialled : &flow->served;
    struct header *last = &packet->header;
    *last = (struct header){
        .is_ipv4 = is_ipv4_mapped(&tuple->service),
        .tcp_flags = TCP_ACK,
        .acknowledgment =
            is_consumer ? flow->acknowledged[TO_PRODUCER] : flow->acknowledged[TO_CONSUMER],
    };
    last->address[SOURCE] = *(is_consumer ? &tuple->client : &tuple->service);
    last->address[DESTINATION] = *(is_consumer ? &tuple->service : &tuple->client);
    last->port[SOURCE] = is_consumer ? tuple->client_port : tuple->service_port;
    last->port[DESTINATION] = is_consumer ? tuple->service_port : tuple->client_port;
    write_reset(skb, packet);
    void *network = write_network(packet, last, IPPROTO_TCP, sizeof(struct reset));
    return set_ethertype(skb, last->is_ipv4) ||
           bpf_skb_store_bytes(skb, ETH_HLEN, network, PAYLOAD_AT + sizeof(struct reset), 0);
}

__noinline int reset_end(struct __sk_buff *skb, bool is_consumer) {
    CURRENT_PACKET(0);
    struct flow *flow = &packet->flow;
    __u64 hop = is_consumer ? flow->dialled.hop : flow->served.hop;
    if (forge_reset(skb, is_consumer))
        return 0;
    skb->mark = UNFILTERED_MARK;
    if (is_tunnelled(hop)) {
        if (!is_consumer &&
            !COPY_ENTRY(&packet->node, bpf_map_lookup_elem(&nodes, producers_node(flow))))
            return 0;
        packet->peer = *(is_consumer ? &flow->return_to : &packet->node.address);
        copy_to_tunnel(skb, is_consumer ? TUNNEL_REPLY : TUNNEL_REQUEST, flow->producer,
                       flow->account);
        return 0;
    }
    /* Across the fabric, each node tells its own end. */
    if (is_remote(hop) || (!is_consumer && !load_workload(packet, flow->producer)))
        return 0;
    __u8 macs[2 * ETH_ALEN] = {ANY_SOURCE_MAC};
    __builtin_memcpy(macs, is_consumer ? (void *)&flow->return_to : packet->workload.mac, ETH_ALEN);
    return bpf_skb_store_bytes(skb, 0, macs, sizeof macs, 0)
               ?: bpf_clone_redirect(skb, ifindex_of(hop), 0);
}

/* Whether an end may be waiting for the other. */
static __always_inline bool may_be_waiting(const struct flow *flow) {
    return !is_inbound(flow) && flow->served.protocol == IPPROTO_TCP &&
           flow->packets[TO_CONSUMER] &&
           !(flow->ended[TO_PRODUCER] & flow->ended[TO_CONSUMER] & TCP_FIN) &&
           !(flow->ended[TO_PRODUCER] & BOTH_TOLD);
}

/* Frees a flow that is over, and resets both ends of a connection that may not go on. */
static __always_inline void sweep_next(struct __sk_buff *skb, struct packet *packet) {
    struct flow *flow = next_flow();
    __u64 last_seen = flow ? *(volatile __u64 *)&flow->last_seen : 0;
    if (!flow || !last_seen)
        return;
    if (may_be_waiting(flow)) {
        packet->flow = *flow;
        barrier();
        /* Its memory may have gone to another flow during the copy. */
        if (!same_tuple(&flow->served, &packet->flow.served))
            return;
        if (check_flow() != CONTINUE) {
            flow->ended[TO_PRODUCER] |= TCP_RST | BOTH_TOLD;
            reset_end(skb, true);
            reset_end(skb, false);
        } else if (flow->served.hop & TUNNEL_PRODUCER_HOP) {
            /* An idle flow that the last release opened has yet to learn it. */
            *producers_node(flow) = packet->member.node;
        }
    }
    if (is_over(flow, packet->now))
        forget_flow(flow, last_seen);
}

/* Turns a flow's replies from a node's old address to its new one, for a consumer that only reads.
 */
static __always_inline void readdress_next(const struct address *old, const struct address *new) {
    struct flow *flow = next_flow();
    if (flow && flow->dialled.hop & TUNNEL_CONSUMER_HOP && same_address(&flow->return_to, old))
        flow->return_to = *new;
}
