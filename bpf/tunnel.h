/* The tunnel between nodes, over WireGuard or in the clear. */
#pragma once

#include "vxlan.h"
#include "wireguard.h"

/* Loads packet->remote for the node at packet->peer, with the way that leads there now. It is
 * copied and checked as a route is. */
__noinline int load_remote(void) {
    CURRENT_PACKET(false);
    for (int attempt = 0; attempt < 2; attempt++) {
        struct peer *peer = FIND(peers, &packet->peer);
        if (!peer)
            break;
        packet->remote = *peer;
        barrier();
        if (!same_address(&peer->address, &packet->peer))
            continue;
        if (packet->now < packet->remote.switch_at)
            packet->remote.way = packet->remote.former_way;
        return true;
    }
    return false;
}

/* Readies the packet for packet->remote. Returns the ifindex to send it on, or 0. */
__noinline int enter_tunnel(struct __sk_buff *skb, __u32 kind, __u64 subject, __u32 account) {
    CURRENT_PACKET(0);
    struct label label = {
        .subject = subject, .account = account, .kind = kind, .naming = packet->naming};
    return packet->remote.way.device ? enter_wireguard(skb, packet, &label)
                                     : enter_vxlan(skb, packet, &label);
}

static __always_inline bool send_tunnelled(struct __sk_buff *skb, __u32 kind, __u64 subject,
                                           __u32 account) {
    __u32 ifindex = enter_tunnel(skb, kind, subject, account);
    return ifindex && bpf_redirect(ifindex, 0) == TCX_REDIRECT;
}

/* Sends a copy to the node at packet->peer, and leaves the frame as long as it was. */
static __always_inline void copy_to_tunnel(struct __sk_buff *skb, __u32 kind, __u64 subject,
                                           __u32 account) {
    __u32 length = skb->len,
          ifindex = load_remote() ? enter_tunnel(skb, kind, subject, account) : 0;
    if (ifindex)
        bpf_clone_redirect(skb, ifindex, 0);
    if (skb->len > length)
        pull_outer(skb, false);
}

/* A ping's payload is the ID by which its sender knows the other node. */
static __always_inline __u64 pinged_node(struct __sk_buff *skb) {
    __be64 node = 0;
    bpf_skb_load_bytes(skb, ETH_HLEN, &node, sizeof node);
    return bpf_be64_to_cpu(node);
}

static __always_inline void send_ping(struct __sk_buff *skb, struct packet *packet) {
    __u64 id = pinged_node(skb);
    if (!COPY_ENTRY(&packet->node, bpf_map_lookup_elem(&nodes, &id)))
        return;
    packet->peer = packet->node.address;
    packet->header.is_ipv4 = false;
    copy_to_tunnel(skb, TUNNEL_PING, 0, 0);
}

static __always_inline enum outcome note_pong(const struct packet *packet) {
    struct node *node = bpf_map_lookup_elem(&nodes, &packet->label.subject);
    if (!node)
        return OUTCOME_BAD_TOKEN;
    node->answered = packet->now;
    return OUTCOME_PEER_CHECK;
}

static __always_inline bool may_send_in_the_clear(const struct packet *packet) {
    const struct peer *remote = &packet->remote;
    return packet->now < remote->clear_until &&
           (is_unspecified(&remote->own_address) ||
            same_address(&remote->own_address, &packet->outer[DESTINATION]));
}

/* Checks the sender of a packet that has left the tunnel, and works out the hop that it comes from.
 */
__noinline int admit(struct __sk_buff *skb, bool is_clear) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct label *label = &packet->label;
    packet->peer = packet->outer[SOURCE];
    if (!load_remote() || (is_clear && !may_send_in_the_clear(packet)))
        return OUTCOME_BAD_SENDER;
    switch (label->kind) {
    case TUNNEL_PING:
        if (label->subject)
            return OUTCOME_BAD_TOKEN;
        /* The program answers, so a node whose agent is restarting still does. */
        packet->is_answered = send_tunnelled(skb, TUNNEL_PONG, pinged_node(skb), 0);
        return OUTCOME_PEER_CHECK;
    case TUNNEL_PONG:
        if (!label->account)
            return note_pong(packet);
        packet->is_returned = true;
        __attribute__((fallthrough));
    case TUNNEL_REPLY:
        packet->from = TUNNEL_PRODUCER_HOP | label->subject;
        return CONTINUE;
    default:
        packet->naming = label->naming;
        packet->from = TUNNEL_CONSUMER_HOP | mix_address(label->subject, &packet->peer) >> 3;
        return label->subject ? CONTINUE : OUTCOME_BAD_TOKEN;
    }
}
