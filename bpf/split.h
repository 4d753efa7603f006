/* Cuts a workload's packet into two fragments, as a router would, and has both come in again. */
#pragma once

#include "packet.h"
#include "rewrite.h"

/* What one call of bpf_skb_adjust_room can remove, in whole units of a fragment's offset. */
#define MAX_PULL 4088
#define MAX_SUMMED_CHUNKS 32
/* Pulling a packet's start past its transport header is the one way to take it off checksum
 * offload, after which a device would overwrite some of a fragment's bytes. */
#define OFFLOAD_PULL 128

/* Not a batch, and with no options that each fragment would need. */
static __always_inline bool can_split(const struct __sk_buff *skb, const struct header *header) {
    return !skb->gso_size && !is_icmp(header) && has_plain_network_header(header);
}

__noinline int add_chunk(struct __sk_buff *skb, __u32 at, __u32 sum) {
    CURRENT_PACKET(0);
    __u64 length = skb->len - at;
    if (length > sizeof packet->scratch)
        length = sizeof packet->scratch;
    __builtin_memset(packet->scratch, 0, sizeof packet->scratch);
    /* Written so that older verifiers see that the length is not zero. */
    __u64 last = length - 1;
    barrier_var(last);
    if (last < sizeof packet->scratch)
        bpf_skb_load_bytes(skb, at, packet->scratch, last + 1);
    return fold(add_sum(packet->scratch, sizeof packet->scratch, sum));
}

/* A sender that leaves the checksum to its device has put only the pseudo-header's sum there. */
static __always_inline long complete_checksum(struct __sk_buff *skb, struct packet *packet) {
    struct header *header = &packet->header;
    __u32 at = header->transport_offset, sum = 0;
    __u16 field;
    if (bpf_skb_load_bytes(skb, header->checksum_offset, &field, sizeof field))
        return -1;
    if (field != pseudo_sum(header, header->protocol, skb->len - at))
        return 0;
    for (int chunk = 0; chunk < MAX_SUMMED_CHUNKS && at < skb->len; chunk++) {
        sum = add_chunk(skb, at, sum);
        at += sizeof packet->scratch;
    }
    field = ~sum;
    field = field ?: 0xffff;
    return at < skb->len ||
           bpf_skb_store_bytes(skb, header->checksum_offset, &field, sizeof field, 0);
}

/* Makes a whole packet the only fragment of its datagram. */
static __always_inline long become_fragment(struct __sk_buff *skb, struct packet *packet) {
    struct header *header = &packet->header;
    struct fragment_header fragment = {.next = header->protocol, .id = bpf_get_prandom_u32()};
    __u32 start = header->transport_offset, extension = header->is_ipv4 ? 0 : sizeof fragment;
    if (complete_checksum(skb, packet) ||
        bpf_skb_load_bytes(skb, start, packet->scratch, OFFLOAD_PULL) ||
        bpf_skb_adjust_room(skb, -OFFLOAD_PULL, BPF_ADJ_ROOM_NET, 0) ||
        bpf_skb_adjust_room(skb, OFFLOAD_PULL + extension, BPF_ADJ_ROOM_NET, 0) ||
        bpf_skb_store_bytes(skb, start + extension, packet->scratch, OFFLOAD_PULL, 0))
        return -1;
    if (header->is_ipv4)
        return bpf_skb_store_bytes(skb, ETH_HLEN + offsetof(struct iphdr, id), &fragment.id, 2, 0);
    __u8 next = IPPROTO_FRAGMENT;
    header->transport_offset += extension;
    return bpf_skb_store_bytes(skb, start, &fragment, sizeof fragment, 0)
               ?: bpf_skb_store_bytes(skb, ETH_HLEN + offsetof(struct ipv6hdr, nexthdr), &next, 1,
                                      0);
}

/* Describes a piece of the fragment whose headers are in `original`: `length` bytes, after
 * `skipped`. */
static __noinline long describe_piece(struct __sk_buff *skb, const void *original, bool is_ipv4,
                                      __u32 skipped, __u32 length) {
    if (is_ipv4) {
        struct iphdr ip = *(const struct iphdr *)original;
        __u16 place = bpf_ntohs(ip.frag_off) & ~IPV4_DONT_FRAGMENT;
        ip.frag_off = bpf_htons(skipped ? place + skipped / 8 : place | IPV4_MORE_FRAGMENTS);
        ip.tot_len = bpf_htons(sizeof ip + length);
        ip.check = 0;
        ip.check = ~fold(add_sum(&ip, sizeof ip, 0));
        return bpf_skb_store_bytes(skb, ETH_HLEN, &ip, sizeof ip, 0);
    }
    struct {
        struct ipv6hdr ip;
        struct fragment_header fragment;
    } headers;
    __builtin_memcpy(&headers, original, sizeof headers);
    __u16 place = bpf_ntohs(headers.fragment.offset);
    headers.fragment.offset = bpf_htons(skipped ? place + skipped : place | 1);
    headers.ip.payload_len = bpf_htons(sizeof headers.fragment + length);
    return bpf_skb_store_bytes(skb, ETH_HLEN, &headers, sizeof headers, 0);
}

/* The first piece is a copy with the whole tail still on, which trim_fragment takes off. */
__noinline int split(struct __sk_buff *skb, __u32 mtu) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct header *header = &packet->header;
    if (header->piece == WHOLE && become_fragment(skb, packet))
        return OUTCOME_FAILED;
    __u32 first = (mtu - (header->transport_offset - ETH_HLEN)) & ~7u;
    first = first < MAX_PULL ? first : MAX_PULL;
    __u32 rest = skb->len - header->transport_offset - first;
    bool has_failed = !first ||
                      bpf_skb_load_bytes(skb, ETH_HLEN, packet->scratch,
                                         sizeof(struct ipv6hdr) + sizeof(struct fragment_header)) ||
                      describe_piece(skb, packet->scratch, header->is_ipv4, 0, first) ||
                      bpf_clone_redirect(skb, skb->ifindex, BPF_F_INGRESS) ||
                      bpf_skb_adjust_room(skb, -first, BPF_ADJ_ROOM_NET, 0) ||
                      describe_piece(skb, packet->scratch, header->is_ipv4, first, rest) ||
                      bpf_redirect(skb->ifindex, BPF_F_INGRESS) != TCX_REDIRECT;
    return has_failed ? OUTCOME_FAILED : OUTCOME_SPLIT;
}

static __always_inline long trim_fragment(struct __sk_buff *skb, const struct header *header) {
    bool has_tail = header->piece != WHOLE && skb->len > ETH_HLEN + header->length;
    return has_tail ? bpf_skb_change_tail(skb, ETH_HLEN + header->length, 0) : 0;
}
