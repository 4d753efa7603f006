/* The tunnel between nodes. A VXLAN device does the wrapping, and the fields that it leaves free
 * say whom a packet is for and prove that a node sent it. Consecutive releases share this format.
 */
#pragma once

#include "packet.h"

#define TUNNEL_HOP_LIMIT 64
/* Enough to spread flows over links and queues. Each costs a node's conntrack an entry for each
 * peer. */
#define TUNNEL_SOURCE_PORTS 32

/* In place of the inner frame's two MAC addresses. */
struct token {
    /* The producer's ID under the key's mask. A ping has none, and its answer a node's. */
    __be64 masked;
    __be32 account;
} __attribute__((packed));

/* The key that came into use last. */
static __always_inline const struct tunnel_key *sending_key(const struct settings *state,
                                                            __u64 now) {
    const struct tunnel_key *latest = NULL;
#pragma unroll
    for (__u32 i = 0; i < TUNNEL_KEYS; i++) {
        const struct tunnel_key *key = &state->keys[i];
        if (key->send_from <= now && now < key->accept_until &&
            (!latest || key->send_from > latest->send_from))
            latest = key;
    }
    return latest;
}

/* Readies the packet for the node in packet->peer. Returns the ifindex to send it on, or 0. */
__noinline int enter_tunnel(struct __sk_buff *skb, __u32 kind, __u64 producer, __u32 account) {
    CURRENT_PACKET(false);
    struct settings *state = only_entry(&settings);
    const struct tunnel_key *key = state ? sending_key(state, packet->now) : NULL;
    if (!state || !key)
        return false;
    struct token token = {bpf_cpu_to_be64(producer ^ key->mask), bpf_htonl(account)};
    struct bpf_tunnel_key outer = {
        .tunnel_id = key->tag << TUNNEL_KIND_BITS | kind,
        .tunnel_ttl = TUNNEL_HOP_LIMIT,
    };
    /* The packet within has a checksum of its own, but IPv6 insists on another. */
    __u64 flags = BPF_F_ZERO_CSUM_TX;
    if (is_ipv4_mapped(&packet->peer)) {
        outer.remote_ipv4 = bpf_ntohl(packet->peer.words[3]);
    } else {
        __builtin_memcpy(outer.remote_ipv6, &packet->peer, sizeof outer.remote_ipv6);
        flags = BPF_F_TUNINFO_IPV6;
    }
    /* The device takes its source port from the hash. */
    __u64 lane = mix(producer ^ account, packet->has_flow ? packet->flow.served.client_port : 0);
    bpf_set_hash(skb, mix(1, lane % TUNNEL_SOURCE_PORTS) | 1);
    bool has_failed = bpf_skb_store_bytes(skb, 0, &token, sizeof token, 0) ||
                      bpf_skb_set_tunnel_key(skb, &outer, sizeof outer, flags);
    return has_failed ? 0 : ifindex_of(state->tunnel);
}

static __always_inline bool send_tunnelled(struct __sk_buff *skb, __u32 kind, __u64 producer,
                                           __u32 account) {
    __u32 ifindex = enter_tunnel(skb, kind, producer, account);
    return ifindex && bpf_redirect(ifindex, 0) == TCX_REDIRECT;
}

static __always_inline bool read_outer(struct __sk_buff *skb, struct bpf_tunnel_key *outer,
                                       struct address *sender) {
    if (!bpf_skb_get_tunnel_key(skb, outer, sizeof *outer, 0)) {
        *sender = (struct address){{0, 0, bpf_htonl(0xffff), bpf_htonl(outer->remote_ipv4)}};
        return true;
    }
    if (bpf_skb_get_tunnel_key(skb, outer, sizeof *outer, BPF_F_TUNINFO_IPV6))
        return false;
    __builtin_memcpy(sender, outer->remote_ipv6, sizeof *sender);
    return true;
}

/* A ping's payload is the ID by which its sender knows this node. The program answers, so a node
 * whose agent is restarting still does. */
static __always_inline enum outcome answer_ping(struct __sk_buff *skb, struct packet *packet) {
    __be64 node;
    packet->peer = packet->outer[SOURCE];
    packet->is_answered = !bpf_skb_load_bytes(skb, ETH_HLEN, &node, sizeof node) &&
                          send_tunnelled(skb, TUNNEL_PONG, bpf_be64_to_cpu(node), 0);
    return OUTCOME_PEER_CHECK;
}

static __always_inline enum outcome note_pong(const struct packet *packet, __u64 id) {
    struct node *node = bpf_map_lookup_elem(&nodes, &id);
    if (!node)
        return OUTCOME_BAD_TOKEN;
    node->answered = packet->now;
    return OUTCOME_PEER_CHECK;
}

/* Checks the token, and works out the hop that the packet comes from. */
static __always_inline enum outcome admit(struct __sk_buff *skb, struct packet *packet,
                                          const struct settings *state) {
    struct bpf_tunnel_key outer = {};
    struct token token;
    if (!read_outer(skb, &outer, &packet->outer[SOURCE]) ||
        bpf_skb_load_bytes(skb, 0, &token, sizeof token))
        return OUTCOME_BAD_TOKEN;
    __u64 id = ~0ull;
#pragma unroll
    for (__u32 i = 0; i < TUNNEL_KEYS; i++) {
        const struct tunnel_key *key = &state->keys[i];
        if (key->tag == outer.tunnel_id >> TUNNEL_KIND_BITS && packet->now < key->accept_until)
            id = bpf_be64_to_cpu(token.masked) ^ key->mask;
    }
    if (is_remote(id))
        return OUTCOME_BAD_TOKEN;

    packet->tunnel_producer = id;
    packet->tunnel_account = bpf_ntohl(token.account);
    switch (outer.tunnel_id & ((1 << TUNNEL_KIND_BITS) - 1)) {
    case TUNNEL_PING:
        return id ? OUTCOME_BAD_TOKEN : answer_ping(skb, packet);
    case TUNNEL_PONG:
        return note_pong(packet, id);
    case TUNNEL_REPLY:
        packet->from = TUNNEL_PRODUCER_HOP | id;
        return CONTINUE;
    default:
        packet->from = TUNNEL_CONSUMER_HOP | mix_address(id, &packet->outer[SOURCE]) >> 3;

        return id ? CONTINUE : OUTCOME_BAD_TOKEN;
    }
}
