/* Gives a packet the addresses and ports that its receiver knows the flow by. */
#pragma once

#include "packet.h"
#include "rewrite.h"

/* A request's service is its destination and a reply's is its source. An ICMP error quotes a packet
 * that went the other way, so there the sides swap. */
__noinline int translate(struct __sk_buff *skb) {
    CURRENT_PACKET(true);
    bool is_request = packet->direction == TO_PRODUCER;
    enum side service = is_request ? DESTINATION : SOURCE, client = !service;
    struct tuple *to = is_request ? &packet->flow.served : &packet->flow.dialled;
    struct header *header = &packet->header, *quoted = &packet->quoted;

    packet->is_rewritten = header->piece == WHOLE && has_ports(header) &&
                           has_plain_network_header(header) &&
                           reaches(skb, frame_of(skb) + ETH_HLEN + sizeof(struct iphdr));
    if (packet->is_rewritten) {
        plan_rewrite(&packet->rewrite, header, to, is_request);
        return apply_rewrite(skb, &packet->rewrite, header->is_ipv4, header->protocol) != 0;
    }
    if (set_address(skb, header, service, &to->service, BPF_F_PSEUDO_HDR) ||
        set_address(skb, header, client, &to->client, BPF_F_PSEUDO_HDR))
        return true;
    if (is_icmp(header))
        return set_address(skb, quoted, client, &to->service, 0) ||
               set_address(skb, quoted, service, &to->client, 0) ||
               set_port(skb, quoted, client, to->service_port) ||
               set_port(skb, quoted, service, to->client_port);
    if (header->piece != WHOLE && set_fragment_id(skb, header, packet->fragment_id))
        return true;
    return has_ports(header) && (set_port(skb, header, service, to->service_port) ||
                                 set_port(skb, header, client, to->client_port));
}
