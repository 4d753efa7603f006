/* The last step for a packet that is carried: check the size, translate, and send toward the next
 * hop. */
#pragma once

#include "guard.h"
#include "options.h"
#include "producer.h"
#include "refuse.h"
#include "split.h"
#include "translate.h"

/* The length on the wire, of each segment if the packet is a batch. */
static __always_inline __u32 wire_length(const struct __sk_buff *skb, __u32 payload_at) {
    __u32 segment = payload_at + skb->gso_size;
    return (skb->gso_size && segment < skb->len ? segment : skb->len) - ETH_HLEN;
}

/* What becomes of a packet that is larger than `mtu`. Workloads may have the whole MTU of their
 * node, so the tunnel splits a datagram even if its sender asked routers not to. */
__noinline int fit(struct __sk_buff *skb, __u64 hop, __u32 mtu) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct header *header = &packet->header;
    bool may_split = header->may_fragment || (is_tunnelled(hop) && header->protocol == IPPROTO_UDP);
    if (may_split && !is_remote(packet->from) && can_split(skb, header))
        return split(skb, mtu);
    /* No IPv6 sender goes below this, and WireGuard's own packets may be fragmented. */
    if (is_tunnelled(hop) && packet->remote.way.device && mtu < IPV6_MIN_MTU)
        return CONTINUE;
    /* What has left its tunnel cannot come in again, and has nothing to lose by being sent whole.
     */
    return may_split && !(hop & FABRIC_HOP) ? CONTINUE : refuse_too_big(skb, packet, mtu);
}

/* Loads packet->next for a hop and returns its ifindex, or for the tunnel loads packet->remote. It
 * returns 0 if there is none. */
__noinline int load_next(__u64 hop) {
    CURRENT_PACKET(0);
    struct settings *state = only_entry(&settings);
    if (is_tunnelled(hop)) {
        if (hop & TUNNEL_CONSUMER_HOP)
            packet->peer = packet->flow.return_to;
        return load_remote();
    }
    __u32 ifindex = state ? ifindex_of(is_remote(hop) ? state->uplink : hop) : 0;
    return COPY_ENTRY(&packet->next, FIND(interfaces, &ifindex)) ? ifindex : 0;
}

/* A reserved port takes only connections that begin with their header. With SYN cookies any segment
 * can start one, so a consumer's own must find it open. */
static __always_inline enum outcome check_naming(struct __sk_buff *skb,
                                                 const struct packet *packet) {
    const struct header *header = &packet->header;
    const struct tuple *served = &packet->flow.served;
    if (header->protocol != IPPROTO_TCP || header->tcp_flags & TCP_RST || packet->naming == NAMED)
        return CONTINUE;
    if (packet->naming == UNNAMED)
        return is_reserved(&packet->next, IPPROTO_TCP, served->service_port) ? OUTCOME_NOT_ALLOWED
                                                                             : CONTINUE;
    if (socket_state(skb, served, packet->workload.namespace, served->client_port) !=
        BPF_TCP_LISTEN)
        return CONTINUE;
    return packet->naming == NAMED_OPEN ? OUTCOME_WITHDRAWN : OUTCOME_NO_INTERFACE;
}

/* The agent checks the nodes that are asked and do not reply. */
static __always_inline void note_exchange(const __u64 *node, bool is_request) {
    __u8 no = false, *has_replied = bpf_map_lookup_elem(&asked_nodes, node);
    if (is_request && !has_replied)
        bpf_map_update_elem(&asked_nodes, node, &no, BPF_NOEXIST);
    else if (!is_request && has_replied && !*has_replied)
        *has_replied = true;
}

__noinline int deliver(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct header *header = &packet->header;
    const struct interface *interface = &packet->next;
    bool is_request = packet->direction == TO_PRODUCER;
    __u64 hop = is_request ? packet->flow.served.hop : packet->flow.dialled.hop;
    __u32 ifindex = load_next(hop);
    if (!ifindex)
        return is_remote(hop) || ifindex_of(hop) ? OUTCOME_NO_INTERFACE : OUTCOME_WITHDRAWN;

    enum outcome outcome = is_request && !is_remote(hop) ? check_naming(skb, packet) : CONTINUE;
    if (outcome != CONTINUE)
        return outcome;
    if (!is_remote(packet->from) && trim_fragment(skb, header))
        return OUTCOME_FAILED;
    __u32 mtu = is_tunnelled(hop) ? packet->remote.way.mtu
                                  : interface->mtu - (is_remote(hop) ? OUTER_LENGTH : 0);
    bool takes_any_size = !is_remote(hop) && (is_request ? is_direct(packet) : interface->has_peer);
    if (wire_length(skb, header->transport_offset + header->transport_length) > mtu &&
        !takes_any_size) {
        outcome = fit(skb, hop, mtu);
        if (outcome != CONTINUE)
            return outcome;
    }
    if (header->tcp_flags & TCP_SYN && is_tunnelled(hop | packet->from) &&
        clamp_segments(skb, header, packet->remote.way.mtu))
        return OUTCOME_FAILED;
    packet->bytes = packet->is_header || is_icmp(header) ? 0 : payload_length(skb, header);
    if (translate(skb))
        return OUTCOME_FAILED;

    if (packet->flow.served.hop & TUNNEL_PRODUCER_HOP)
        note_exchange(&packet->member.node, is_request);
    bool is_sent;
    if (is_tunnelled(hop))
        is_sent = send_through_tunnel(skb, &packet->flow, hop);
    else if (is_remote(hop))
        is_sent = !wrap(skb, packet, hop, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6) &&
                  bpf_redirect_neigh(ifindex, NULL, 0, 0) == TCX_REDIRECT;
    else if (is_request)
        is_sent = send_to_producer(skb, packet, interface, ifindex);
    else
        is_sent = send_to_consumer(skb, &packet->flow, interface->has_peer, ifindex);
    return !is_sent ? OUTCOME_FAILED : is_request ? OUTCOME_REQUEST : OUTCOME_REPLY;
}
