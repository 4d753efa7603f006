/* Turns a packet that does not fit into the ICMP error that makes its sender adapt. */
#pragma once

#include "trip.h"

#define MAX_QUOTED_NETWORK 64
#define QUOTED_TRANSPORT 20

struct icmp_too_big {
    __u8 type, code;
    __u16 checksum;
    __be32 mtu;
};

static __always_inline __u16 fold(__u32 sum) {
    sum = (sum & 0xffff) + (sum >> 16);
    return sum + (sum >> 16);
}

static __always_inline __u32 add_sum(void *data, __u32 length, __u32 sum) {
    return bpf_csum_diff(NULL, 0, data, length, sum);
}

/* Cuts the packet down to its headers and returns their sum, or a negative number.
 *
 * The packet may still be marked for checksum offload, which no helper can undo, and a device would
 * then overwrite the quoted checksum and so break the ICMP one. The field is therefore given the
 * one value that offload leaves unchanged: x such that x = ~(rest + x), which is half of ~rest. */
static __noinline long cut_to_quote(struct __sk_buff *skb, const struct header *header) {
    __u16 network[MAX_QUOTED_NETWORK / 2] __attribute__((aligned(4))) = {};
    __u16 transport[QUOTED_TRANSPORT / 2] __attribute__((aligned(4)));
    __u32 start = header->transport_offset;
    __u64 network_length = start - ETH_HLEN;
    barrier_var(network_length);
    if (network_length < 1 || network_length > sizeof network ||
        bpf_skb_load_bytes(skb, ETH_HLEN, network, network_length) ||
        bpf_skb_load_bytes(skb, start, transport, sizeof transport))
        return -1;

    bool is_tcp = header->protocol == IPPROTO_TCP;
    __u16 old = is_tcp ? transport[8] : transport[3];
    __u16 rest = fold(fold(add_sum(transport, sizeof transport, 0)) + (__u16)~old);
    __u16 twice = ~rest, stable = twice >> 1 | twice << 15;
    if (bpf_skb_change_tail(skb, start + sizeof transport, 0) ||
        bpf_skb_store_bytes(skb, header->checksum_offset, &stable, sizeof stable, 0))
        return -1;
    return fold(add_sum(network, sizeof network, rest + stable));
}

static __always_inline long prepend(struct __sk_buff *skb, void *headers, __u32 length) {
    return bpf_skb_adjust_room(skb, length, BPF_ADJ_ROOM_MAC, 0)
               ?: bpf_skb_store_bytes(skb, ETH_HLEN, headers, length, BPF_F_RECOMPUTE_CSUM);
}

static __noinline long prepend_icmp4(struct __sk_buff *skb, const struct header *header, __u32 mtu,
                                     __u32 quote_sum) {
    struct {
        struct iphdr ip;
        struct icmp_too_big icmp;
    } error = {
        .ip = {.version = 4, .ihl = 5, .ttl = 64, .protocol = IPPROTO_ICMP},
        .icmp = {.type = 3, .code = 4, .mtu = bpf_htonl(mtu)},
    };
    error.ip.tot_len = bpf_htons(sizeof error + skb->len - ETH_HLEN);
    error.ip.saddr = header->address[DESTINATION].words[3];
    error.ip.daddr = header->address[SOURCE].words[3];
    error.ip.check = ~fold(add_sum(&error.ip, sizeof error.ip, 0));
    error.icmp.checksum = ~fold(add_sum(&error.icmp, sizeof error.icmp, quote_sum));
    return prepend(skb, &error, sizeof error);
}

static __noinline long prepend_icmp6(struct __sk_buff *skb, const struct header *header, __u32 mtu,
                                     __u32 quote_sum) {
    struct {
        struct ipv6hdr ip;
        struct icmp_too_big icmp;
    } error = {
        .ip = {.version = 6, .hop_limit = 64, .nexthdr = IPPROTO_ICMPV6},
        .icmp = {.type = 2, .mtu = bpf_htonl(mtu)},
    };
    error.ip.payload_len = bpf_htons(sizeof error.icmp + skb->len - ETH_HLEN);
    __builtin_memcpy(&error.ip.saddr, &header->address[DESTINATION], sizeof error.ip.saddr);
    __builtin_memcpy(&error.ip.daddr, &header->address[SOURCE], sizeof error.ip.daddr);
    /* The pseudo-header's addresses lie just before the ICMP header, so one sum takes both. */
    __u32 sum = quote_sum + error.ip.payload_len + bpf_htons(IPPROTO_ICMPV6);
    error.icmp.checksum =
        ~fold(add_sum(&error.ip.saddr, 2 * sizeof error.ip.saddr + sizeof error.icmp, sum));
    return prepend(skb, &error, sizeof error);
}

/* Returns nonzero on failure. The error comes from the address that the sender was sending to. */
static __always_inline long become_too_big(struct __sk_buff *skb, const struct header *header,
                                           __u32 mtu) {
    long quote_sum = cut_to_quote(skb, header);
    if (quote_sum < 0)
        return quote_sum;
    return header->is_ipv4 ? prepend_icmp4(skb, header, mtu, quote_sum)
                           : prepend_icmp6(skb, header, mtu, quote_sum);
}
