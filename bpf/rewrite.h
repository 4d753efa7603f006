/* Changes header fields and keeps every checksum right. Each returns nonzero on failure. */
#pragma once

#include "header.h"

static __always_inline __u16 fold(__u32 sum) {
    sum = (sum & 0xffff) + (sum >> 16);
    return sum + (sum >> 16);
}

static __always_inline __u32 add_sum(void *data, __u32 length, __u32 sum) {
    return bpf_csum_diff(NULL, 0, data, length, sum);
}

/* The sum of a pseudo-header. The two prefixes of IPv4-mapped addresses add nothing to it. */
static __always_inline __u32 pseudo_sum(struct header *header, __u8 protocol, __u16 length) {
    return fold(
        add_sum(header->address, sizeof header->address, bpf_htons(protocol) + bpf_htons(length)));
}

/* `pseudo` is BPF_F_PSEUDO_HDR for a packet's own header and 0 for one that ICMP quotes. */
static __noinline long set_address(struct __sk_buff *skb, struct header *header, enum side side,
                                   struct address *new, __u32 pseudo) {
    struct address *old = side == SOURCE ? &header->address[SOURCE] : &header->address[DESTINATION];
    if (same_address(old, new))
        return 0;
    __u32 change = bpf_csum_diff(old->words, sizeof *old, new->words, sizeof *new, 0);
    long error;
    if (header->is_ipv4) {
        __u32 at = header->offset + offsetof(struct iphdr, saddr) + side * 4;
        error = bpf_skb_store_bytes(skb, at, &new->words[3], 4, 0)
                    ?: bpf_l3_csum_replace(skb, header->offset + offsetof(struct iphdr, check), 0,
                                           change, 0);
    } else {
        __u32 at = header->offset + offsetof(struct ipv6hdr, saddr) + side * 16;
        error = bpf_skb_store_bytes(skb, at, new, 16, pseudo ? BPF_F_RECOMPUTE_CSUM : 0);
    }
    if (error || !header->checksum_offset || !header->checksums_addresses)
        return error;
    return bpf_l4_csum_replace(skb, header->checksum_offset, 0, change,
                               header->checksum_flags | pseudo);
}

static __noinline long set_port(struct __sk_buff *skb, struct header *header, enum side side,
                                __be16 new) {
    __be16 old = side == SOURCE ? header->port[SOURCE] : header->port[DESTINATION];
    if (old == new)
        return 0;
    return bpf_skb_store_bytes(skb, header->transport_offset + side * 2, &new, sizeof new, 0)
               ?: bpf_l4_csum_replace(skb, header->checksum_offset, old, new,
                                      header->checksum_flags | sizeof new);
}

/* All that changes in a whole TCP or UDP packet without options, worked out ahead. */
struct rewrite {
    struct address address[2]; /* by side */
    __be16 port[2];
    /* What the checksums change by. */
    __u16 address_change, port_change;
};

static __always_inline __u16 change_between(const __u32 *old, const __u32 *new, int words) {
    __u64 sum = 0;
#pragma unroll
    for (int i = 0; i < words; i++)
        sum += (__u64)(__u32)~old[i] + new[i];
    return fold(fold(sum) + (sum >> 32));
}

/* `to` is the flow as the packet's receiver knows it. */
static __always_inline void plan_rewrite(struct rewrite *rewrite, const struct header *header,
                                         const struct tuple *to, bool is_request) {
    rewrite->address[SOURCE] = *(is_request ? &to->client : &to->service);
    rewrite->address[DESTINATION] = *(is_request ? &to->service : &to->client);
    rewrite->port[SOURCE] = is_request ? to->client_port : to->service_port;
    rewrite->port[DESTINATION] = is_request ? to->service_port : to->client_port;
    rewrite->address_change = change_between((void *)header->address, (void *)rewrite->address, 8);
    rewrite->port_change = change_between((void *)header->port, (void *)rewrite->port, 1);
}

static __always_inline long apply_rewrite(struct __sk_buff *skb, const struct rewrite *rewrite,
                                          bool is_ipv4, __u8 protocol) {
    const struct iphdr *ip = frame_of(skb) + ETH_HLEN;
    __u32 transport_at = ETH_HLEN + (is_ipv4 ? sizeof(struct iphdr) : sizeof(struct ipv6hdr));
    long error = -1;
    if (!is_ipv4) {
        error =
            bpf_skb_store_bytes(skb, ETH_HLEN + offsetof(struct ipv6hdr, saddr), rewrite->address,
                                sizeof rewrite->address, BPF_F_RECOMPUTE_CSUM)
                ?: bpf_skb_store_bytes(skb, transport_at, rewrite->port, sizeof rewrite->port, 0);
    } else if (reaches(skb, ip + 1)) {
        struct {
            __u8 ttl, protocol;
            __u16 check;
            __be32 source, destination;
            __be16 port[2];
        } changed = {
            ip->ttl,
            ip->protocol,
            ~fold((__u16)~ip->check + rewrite->address_change),
            rewrite->address[SOURCE].words[3],
            rewrite->address[DESTINATION].words[3],
            {rewrite->port[SOURCE], rewrite->port[DESTINATION]},
        };
        error = bpf_skb_store_bytes(skb, ETH_HLEN + offsetof(struct iphdr, ttl), &changed,
                                    sizeof changed, 0);
    }
    bool is_udp = protocol == IPPROTO_UDP;
    __u32 checksum_at = transport_at + (is_udp ? 6 : 16), flags = is_udp ? BPF_F_MARK_MANGLED_0 : 0;
    return error ?: bpf_l4_csum_replace(skb, checksum_at, 0, rewrite->address_change, flags | BPF_F_PSEUDO_HDR)
                 ?: bpf_l4_csum_replace(skb, checksum_at, 0, rewrite->port_change, flags);
}

enum tcp_number { SEQUENCE = 4, ACKNOWLEDGMENT = 8 };

static __noinline long set_number(struct __sk_buff *skb, struct header *header,
                                  enum tcp_number which, __u32 number) {
    __be32 old = bpf_htonl(which == SEQUENCE ? header->sequence : header->acknowledgment),
           new = bpf_htonl(number);
    if (old == new)
        return 0;
    return bpf_skb_store_bytes(skb, header->transport_offset + which, &new, sizeof new, 0)
               ?: bpf_l4_csum_replace(skb, header->checksum_offset, old, new, sizeof new);
}

static __always_inline long set_ethertype(struct __sk_buff *skb, bool is_ipv4) {
    __be16 type = is_ipv4 ? bpf_htons(ETH_P_IP) : bpf_htons(ETH_P_IPV6);
    return bpf_skb_store_bytes(skb, offsetof(struct ethhdr, h_proto), &type, sizeof type, 0);
}

static __always_inline long set_fragment_id(struct __sk_buff *skb, struct header *header,
                                            __u32 new) {
    if (!header->is_ipv4)
        return bpf_skb_store_bytes(skb, header->fragment_id_offset, &new, 4, BPF_F_RECOMPUTE_CSUM);
    __u16 id = new;
    return bpf_skb_store_bytes(skb, header->fragment_id_offset, &id, sizeof id, 0)
               ?: bpf_l3_csum_replace(skb, header->offset + offsetof(struct iphdr, check),
                                      header->fragment_id, id, sizeof id);
}
