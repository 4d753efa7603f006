/* The tunnel's format in the clear. A VXLAN device does the wrapping, and the fields that it leaves
 * free hold the label and prove that a node sent it. Consecutive releases share this format. */
#pragma once

#include "packet.h"

#define TUNNEL_HOP_LIMIT 64
/* Enough to spread flows over links and queues. Each costs a node's conntrack an entry for each
 * peer. */
#define TUNNEL_SOURCE_PORTS 32
#define VXLAN_HAS_NETWORK_ID 0x08000000

/* Set by the agent as it loads the programs. 0 without a tunnel. */
volatile const __u16 TUNNEL_PORT;

/* In place of the inner frame's two MAC addresses. */
struct token {
    /* The naming and the producer's ID, under the key's mask. A ping has none, and its answer a
     * node's. */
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

/* The accepted key that a network identifier names. */
static __always_inline const struct tunnel_key *named_key(__u32 network, __u64 now) {
    struct settings *state = only_entry(&settings);
#pragma unroll
    for (__u32 i = 0; state && i < TUNNEL_KEYS; i++) {
        const struct tunnel_key *key = &state->keys[i];
        if (key->tag == network >> TUNNEL_KIND_BITS && now < key->accept_until)
            return key;
    }
    return NULL;
}

/* Returns the ifindex to send the packet on, or 0. */
static __always_inline __u32 enter_vxlan(struct __sk_buff *skb, const struct packet *packet,
                                         const struct label *label) {
    const struct peer *remote = &packet->remote;
    struct settings *state = only_entry(&settings);
    const struct tunnel_key *key = state ? sending_key(state, packet->now) : NULL;
    if (!state || !key)
        return 0;
    __u64 named = (__u64)label->naming << SUBJECT_BITS | label->subject;
    struct token token = {bpf_cpu_to_be64(named ^ key->mask), bpf_htonl(label->account)};
    struct bpf_tunnel_key outer = {
        .tunnel_id = key->tag << TUNNEL_KIND_BITS | label->kind,
        .tunnel_ttl = TUNNEL_HOP_LIMIT,
    };
    /* The packet within has a checksum of its own, but IPv6 insists on another. */
    __u64 flags = BPF_F_ZERO_CSUM_TX;
    if (is_ipv4_mapped(&remote->address)) {
        outer.remote_ipv4 = bpf_ntohl(remote->address.words[3]);
        outer.local_ipv4 = bpf_ntohl(remote->own_address.words[3]);
    } else {
        __builtin_memcpy(outer.remote_ipv6, &remote->address, sizeof outer.remote_ipv6);
        __builtin_memcpy(outer.local_ipv6, &remote->own_address, sizeof outer.local_ipv6);
        flags = BPF_F_TUNINFO_IPV6;
    }
    /* The device takes its source port from the hash. */
    __u64 lane = mix(label->subject ^ label->account,
                     packet->has_flow ? packet->flow.served.client_port : 0);
    bpf_set_hash(skb, mix(1, lane % TUNNEL_SOURCE_PORTS) | 1);
    bool has_failed = bpf_skb_store_bytes(skb, 0, &token, sizeof token, 0) ||
                      bpf_skb_set_tunnel_key(skb, &outer, sizeof outer, flags);
    return has_failed ? 0 : ifindex_of(state->tunnel);
}

/* Fills in packet->outer and packet->label, if the token is the cluster's. */
static __always_inline bool leave_vxlan(struct __sk_buff *skb, struct packet *packet) {
    struct bpf_tunnel_key outer = {};
    if (!bpf_skb_get_tunnel_key(skb, &outer, sizeof outer, 0)) {
        packet->outer[SOURCE] = ipv4_mapped(bpf_htonl(outer.remote_ipv4));
        packet->outer[DESTINATION] = ipv4_mapped(bpf_htonl(outer.local_ipv4));
    } else if (!bpf_skb_get_tunnel_key(skb, &outer, sizeof outer, BPF_F_TUNINFO_IPV6)) {
        __builtin_memcpy(&packet->outer[SOURCE], outer.remote_ipv6, sizeof(struct address));
        __builtin_memcpy(&packet->outer[DESTINATION], outer.local_ipv6, sizeof(struct address));
    } else {
        return false;
    }
    struct token token;
    const struct tunnel_key *key = named_key(outer.tunnel_id, packet->now);
    if (!key || bpf_skb_load_bytes(skb, 0, &token, sizeof token))
        return false;
    __u64 named = bpf_be64_to_cpu(token.masked) ^ key->mask;
    packet->label = (struct label){
        .subject = named & SUBJECT_MASK,
        .naming = named >> SUBJECT_BITS,
        .account = bpf_ntohl(token.account),
        .kind = outer.tunnel_id & ((1 << TUNNEL_KIND_BITS) - 1),
    };
    return packet->label.naming <= NAMED_OPEN;
}

/* Whether a workload's packet could pass for a node's, once it is masqueraded. A Service could
 * still change its destination, so what it holds counts too. */
static __always_inline bool poses_as_vxlan(struct __sk_buff *skb, const struct packet *packet) {
    const struct header *header = &packet->header;
    if (!TUNNEL_PORT || header->protocol != IPPROTO_UDP || !has_ports(header))
        return false;
    if (header->port[DESTINATION] == bpf_htons(TUNNEL_PORT) &&
        FIND(peers, &header->address[DESTINATION]))
        return true;
    __be32 vxlan[2];
    __u32 start = header->transport_offset + UDP_HEADER_LENGTH;
    /* No stack cuts a first fragment so short, except to hide what follows. */
    if (header->offset + header->length < start + sizeof vxlan)
        return header->piece == FIRST_FRAGMENT;
    return !bpf_skb_load_bytes(skb, start, vxlan, sizeof vxlan) &&
           vxlan[0] == bpf_htonl(VXLAN_HAS_NETWORK_ID) &&
           named_key(bpf_ntohl(vxlan[1]) >> 8, packet->now);
}
