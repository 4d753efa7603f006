/* Turns a packet into the reset or the ICMP error that tells its sender what became of it. */
#pragma once

#include "fabric.h"
#include "split.h"

#define MAX_QUOTED 96
#define MAX_PULLS 17
#define HOP_LIMIT 64

struct icmp_error {
    __u8 type, code;
    __u16 checksum;
    __be32 mtu;
    __u8 quoted[MAX_QUOTED];
};

struct reset {
    __be16 source, destination;
    __be32 sequence, acknowledgment;
    __u8 words, flags;
    __u16 window, checksum, urgent;
};

/* An answer is built in packet->scratch: its payload here, and its IP header just before. */
#define PAYLOAD_AT ((int)sizeof(struct ipv6hdr))

static __always_inline void *write_network(struct packet *packet, const struct header *about,
                                           __u8 protocol, __u32 length) {
    if (about->is_ipv4) {
        struct iphdr *ip = (void *)(packet->scratch + PAYLOAD_AT - sizeof *ip);
        *ip = (struct iphdr){.version = 4, .ihl = 5, .ttl = HOP_LIMIT, .protocol = protocol};
        ip->tot_len = bpf_htons(sizeof *ip + length);
        ip->saddr = about->address[DESTINATION].words[3];
        ip->daddr = about->address[SOURCE].words[3];
        ip->check = ~fold(add_sum(ip, sizeof *ip, 0));
        return ip;
    }
    struct ipv6hdr *ip = (void *)packet->scratch;
    *ip = (struct ipv6hdr){.version = 6, .hop_limit = HOP_LIMIT, .nexthdr = protocol};
    ip->payload_len = bpf_htons(length);
    __builtin_memcpy(&ip->saddr, &about->address[DESTINATION], sizeof ip->saddr);
    __builtin_memcpy(&ip->daddr, &about->address[SOURCE], sizeof ip->daddr);
    return ip;
}

/* Makes the frame this long. Its bytes are pulled off the front, which takes it off checksum
 * offload and works for an unwrapped packet too, whose tail older kernels refuse to change. */
__noinline int resize(struct __sk_buff *skb, __u32 length, bool is_ipv4) {
    __u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO | (is_ipv4 ? DECAP_L3_IPV4 : DECAP_L3_IPV6);
    bpf_skb_change_tail(skb, length + OFFLOAD_PULL, 0);
    for (int pull = 0; pull < MAX_PULLS && skb->len > length; pull++) {
        __u32 surplus = skb->len - length;
        if (bpf_skb_adjust_room(skb, surplus < MAX_PULL ? -surplus : -MAX_PULL, BPF_ADJ_ROOM_MAC,
                                flags))
            break;
    }
    return skb->len != length || set_ethertype(skb, is_ipv4);
}

/* The answer comes from the address that the sender was sending to. */
static __noinline long become_answer(struct __sk_buff *skb, struct packet *packet,
                                     const struct header *about, __u8 protocol, __u32 length) {
    void *answer = write_network(packet, about, protocol, length);
    __u32 total = network_length(about) + length;
    __u64 last = total - 1;
    if (resize(skb, ETH_HLEN + total, about->is_ipv4))
        return -1;
    barrier_var(last);
    return last >= PAYLOAD_AT + sizeof(struct icmp_error) ||
           bpf_skb_store_bytes(skb, ETH_HLEN, answer, last + 1, BPF_F_RECOMPUTE_CSUM);
}

/* "Too big" for the packet or for the one that it quotes, or with an MTU of 0 "port unreachable".
 */
__noinline int become_error(struct __sk_buff *skb, bool is_about_quoted, __u32 mtu) {
    CURRENT_PACKET(-1);
    struct header *about = is_about_quoted ? &packet->quoted : &packet->header;
    struct icmp_error *error = (void *)(packet->scratch + PAYLOAD_AT);
    *error = (struct icmp_error){.mtu = bpf_htonl(mtu)};
    error->type = about->is_ipv4 ? 3 : mtu ? 2 : 1;
    error->code = about->is_ipv4 ? (mtu ? 4 : 3) : (mtu ? 0 : 4);

    __u32 quoted = skb->len - about->offset;
    __u64 last = (quoted < MAX_QUOTED ? quoted : MAX_QUOTED) - 1;
    barrier_var(last);
    if (last >= MAX_QUOTED || bpf_skb_load_bytes(skb, about->offset, error->quoted, last + 1))
        return -1;
    __u32 length = ICMP_HEADER_LENGTH + last + 1;
    __u32 pseudo = about->is_ipv4 ? 0 : pseudo_sum(about, IPPROTO_ICMPV6, length);
    error->checksum = ~fold(add_sum(error, sizeof *error, pseudo));
    return become_answer(skb, packet, about, about->is_ipv4 ? IPPROTO_ICMP : IPPROTO_ICMPV6,
                         length) != 0;
}

/* Writes the answer to packet->header, with the numbers that make its receiver believe it. */
static __always_inline void write_reset(const struct __sk_buff *skb, struct packet *packet) {
    struct header *about = &packet->header;
    struct reset *reset = (void *)(packet->scratch + PAYLOAD_AT);
    *reset = (struct reset){
        .source = about->port[DESTINATION],
        .destination = about->port[SOURCE],
        .words = sizeof *reset / 4 << 4,
        .flags = TCP_RST,
    };
    if (about->tcp_flags & TCP_ACK) {
        reset->sequence = bpf_htonl(about->acknowledgment);
    } else {
        __u32 data = skb->len - about->transport_offset - about->transport_length;
        reset->acknowledgment = bpf_htonl(about->sequence + data + is_syn(about));
        reset->flags |= TCP_ACK;
    }
    reset->checksum =
        ~fold(add_sum(reset, sizeof *reset, pseudo_sum(about, IPPROTO_TCP, sizeof *reset)));
}

__noinline int become_reset(struct __sk_buff *skb) {
    CURRENT_PACKET(-1);
    write_reset(skb, packet);
    return become_answer(skb, packet, &packet->header, IPPROTO_TCP, sizeof(struct reset)) != 0;
}

/* A router inside the fabric says that a wrapped packet was too big. This makes it an error about
 * the packet within, as if the other node had sent it, and so subject to the same checks. */
static __always_inline bool translate_fabric_error(struct __sk_buff *skb, struct packet *packet) {
    const struct header *header = &packet->header;
    struct header *quoted = &packet->quoted;
    __u32 start = header->transport_offset + ICMP_HEADER_LENGTH;
    __be32 mtu;
    if (header->is_ipv4 || !is_icmp(header) || header->icmp_type != 2 ||
        bpf_skb_load_bytes(skb, start - sizeof mtu, &mtu, sizeof mtu) ||
        bpf_ntohl(mtu) < IPV6_MIN_MTU || bpf_ntohl(mtu) > 0xffff ||
        !read_network(skb, quoted, start, false) || !is_wrapped(quoted))
        return false;
    note_sender(packet, &quoted->address[DESTINATION], &quoted->address[DESTINATION],
                &quoted->address[SOURCE]);
    return read_network(skb, quoted, start + OUTER_LENGTH, quoted->protocol == IPPROTO_IPIP) &&
           !become_error(skb, true, bpf_ntohl(mtu) - OUTER_LENGTH);
}
