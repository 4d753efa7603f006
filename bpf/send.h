/* Puts a packet on its way to a hop. */
#pragma once

#include "fabric.h"
#include "tunnel.h"

#define AF_INET 2
#define AF_INET6 10
#define PACKET_FOR_THIS_HOST 0
/* Tells our packets from others' at an interface's egress. It avoids the bits that kube-proxy and
 * the common CNIs test. */
#define OUR_MARK 0x3052
/* The same for a packet that the filters after ours must not see. */
#define UNFILTERED_MARK 0x3054
/* Where the source of a frame is not known, and matters to nobody. */
#define ANY_SOURCE_MAC [ETH_ALEN] = 0xee, 0xee, 0xee, 0xee, 0xee, 0xee

/* The destination and source that an answer to this frame must carry. */
static __always_inline long read_return_macs(struct __sk_buff *skb, void *macs) {
    return bpf_skb_load_bytes(skb, ETH_ALEN, macs, ETH_ALEN)
               ?: bpf_skb_load_bytes(skb, 0, macs + ETH_ALEN, ETH_ALEN);
}

/* Going straight to a veth's other end skips a queue and the filters on this end. */
static __always_inline bool send_with_macs(struct __sk_buff *skb, const void *macs, __u32 ifindex,
                                           bool has_peer) {
    if (bpf_skb_store_bytes(skb, 0, macs, 2 * ETH_ALEN, 0))
        return false;
    if (has_peer) {
        if (skb->pkt_type != PACKET_FOR_THIS_HOST)
            bpf_skb_change_type(skb, PACKET_FOR_THIS_HOST);
        return bpf_redirect_peer(ifindex, 0) == TCX_REDIRECT;
    }
    skb->mark = OUR_MARK;
    return bpf_redirect(ifindex, 0) == TCX_REDIRECT;
}

static __always_inline bool is_direct(const struct packet *packet) {
    return packet->header.is_ipv4 ? packet->workload.is_direct[1] : packet->workload.is_direct[0];
}

/* A bridge takes what comes in on its ports, so only it can resolve a neighbour there. */
static __noinline bool send_to_producer(struct __sk_buff *skb, const struct packet *packet,
                                        const struct interface *interface, __u32 ifindex) {
    if (is_direct(packet)) {
        __u8 macs[2 * ETH_ALEN] = {ANY_SOURCE_MAC};
        __builtin_memcpy(macs, packet->workload.mac, ETH_ALEN);
        return send_with_macs(skb, macs, ifindex, true);
    }
    const struct address *own =
        packet->header.is_ipv4 ? &packet->workload.next_hops[1] : &packet->workload.next_hops[0];
    struct address next_hop = is_unspecified(own) ? packet->flow.served.service : *own;
    struct bpf_redir_neigh next = {.nh_family = AF_INET6};
    __builtin_memcpy(next.ipv6_nh, &next_hop, sizeof next.ipv6_nh);
    if (packet->header.is_ipv4) {
        next.nh_family = AF_INET;
        next.ipv4_nh = next_hop.words[3];
    }
    /* The helper refuses a frame that seems to be multicast, as a token may. */
    __u8 unicast = 0;
    skb->mark = OUR_MARK;
    return !bpf_skb_store_bytes(skb, 0, &unicast, sizeof unicast, 0) &&
           bpf_redirect_neigh(interface->bridge ? ifindex_of(interface->bridge) : ifindex, &next,
                              sizeof next, 0) == TCX_REDIRECT;
}

/* The flow remembers the consumer's MAC, so an answer waits for no neighbour discovery. */
static __always_inline bool send_to_consumer(struct __sk_buff *skb, const struct flow *flow,
                                             bool has_peer, __u32 ifindex) {
    __u8 macs[2 * ETH_ALEN] = {ANY_SOURCE_MAC};
    __builtin_memcpy(macs, &flow->return_to, ETH_ALEN);
    bool knows_source = !(flow->served.hop & TUNNEL_PRODUCER_HOP);
    return send_with_macs(skb, knows_source ? (void *)&flow->return_to : macs, ifindex, has_peer);
}

static __always_inline bool send_through_tunnel(struct __sk_buff *skb, const struct flow *flow,
                                                __u64 hop) {
    return send_tunnelled(skb, hop & TUNNEL_CONSUMER_HOP ? TUNNEL_REPLY : TUNNEL_REQUEST,
                          flow->producer, flow->account);
}

/* Sends the packet, which has become an answer, back the way that it came. */
__noinline int send_back(struct __sk_buff *skb) {
    CURRENT_PACKET(false);
    if (is_tunnelled(packet->from))
        return send_tunnelled(skb,
                              packet->from & TUNNEL_CONSUMER_HOP ? TUNNEL_REPLY : TUNNEL_REQUEST,
                              packet->label.subject, packet->label.account);
    __u8 macs[2 * ETH_ALEN];
    if (read_return_macs(skb, macs) ||
        (is_remote(packet->from) && wrap(skb, packet, packet->from, 0)))
        return false;
    return send_with_macs(skb, macs, skb->ifindex,
                          !is_remote(packet->from) && packet->interface.has_peer);
}
