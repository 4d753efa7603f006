/* Turns a consumer's segment into one that holds the PROXY protocol header, or nothing. */
#pragma once

#include "answer.h"

#define PROXY_SIGNATURE                                                                            \
    { '\r', '\n', '\r', '\n', 0, '\r', '\n', 'Q', 'U', 'I', 'T', '\n' }
#define PROXY_VERSION_2_FOR_A_CLIENT 0x21
#define PROXY_TCP_OVER_IPV4 0x11
#define PROXY_TCP_OVER_IPV6 0x21
#define MAX_TCP_HEADER 60

struct proxy_header {
    __u8 signature[12], command, family;
    __be16 length;
    union {
        struct {
            __be32 source, destination;
            __be16 source_port, destination_port;
        } ipv4;
        struct {
            struct address source, destination;
            __be16 source_port, destination_port;
        } ipv6;
    };
};

/* Of all but the TLVs. */
static __always_inline __u32 fixed_length(const struct header *header) {
    return header->is_ipv4
               ? offsetof(struct proxy_header, ipv4) + sizeof((struct proxy_header){}).ipv4
               : sizeof(struct proxy_header);
}

__noinline int write_proxy_header(struct __sk_buff *skb, __u32 at, __u32 stamp,
                                  __u32 caller_length) {
    CURRENT_PACKET(-1);
    const struct header *header = &packet->header;
    const struct tuple *dialled = &packet->flow.dialled;
    __u32 fixed = fixed_length(header);
    struct proxy_header start = {
        .signature = PROXY_SIGNATURE,
        .command = PROXY_VERSION_2_FOR_A_CLIENT,
        .family = PROXY_TCP_OVER_IPV6,
        .length = bpf_htons(fixed - offsetof(struct proxy_header, ipv4) + caller_length),
        .ipv6 = {dialled->client, dialled->service, dialled->client_port, dialled->service_port},
    };
    if (header->is_ipv4) {
        start.family = PROXY_TCP_OVER_IPV4;
        start.ipv4 = (typeof(start.ipv4)){dialled->client.words[3], dialled->service.words[3],
                                          dialled->client_port, dialled->service_port};
    }
    volatile struct caller *caller = FIND(callers, &packet->route.id);
    __u64 last = caller_length - 1;
    barrier_var(last);
    /* The stamp is read last, since the entry's memory may go to another meanwhile. */
    return !caller || last >= MAX_CALLER || last >= caller->length ||
           bpf_skb_store_bytes(skb, at, &start, fixed, BPF_F_RECOMPUTE_CSUM) ||
           bpf_skb_store_bytes(skb, at + fixed, (void *)caller->bytes, last + 1,
                               BPF_F_RECOMPUTE_CSUM) ||
           caller->stamp != stamp;
}

/* Keeps only the TCP header and its options, with this sequence number and these flags. With a
 * `caller_length`, the PROXY protocol header follows. */
__noinline int become_segment(struct __sk_buff *skb, __u32 sequence, __u32 flags, __u32 stamp,
                              __u32 caller_length) {
    CURRENT_PACKET(-1);
    struct header *header = &packet->header, *reversed = &packet->quoted;
    struct reset *tcp = (void *)(packet->scratch + PAYLOAD_AT);
    __u64 last = header->transport_length - 1;
    barrier_var(last);
    if (last >= MAX_TCP_HEADER || bpf_skb_load_bytes(skb, header->transport_offset, tcp, last + 1))
        return -1;
    tcp->sequence = bpf_htonl(sequence);
    tcp->flags = flags;
    tcp->checksum = tcp->urgent = 0;

    reversed->is_ipv4 = header->is_ipv4;
    reversed->address[SOURCE] = header->address[DESTINATION];
    reversed->address[DESTINATION] = header->address[SOURCE];
    __u32 start = ETH_HLEN + network_length(header), payload_at = start + header->transport_length;
    __u32 length =
        header->transport_length + (caller_length ? fixed_length(header) + caller_length : 0);
    void *network = write_network(packet, reversed, IPPROTO_TCP, length);
    last = payload_at - ETH_HLEN - 1;
    barrier_var(last);
    if (resize(skb, start + length, header->is_ipv4) || last >= PAYLOAD_AT + MAX_TCP_HEADER ||
        bpf_skb_store_bytes(skb, ETH_HLEN, network, last + 1, BPF_F_RECOMPUTE_CSUM) ||
        (caller_length && write_proxy_header(skb, payload_at, stamp, caller_length)))
        return -1;

    __u32 sum = add_chunk(skb, start, pseudo_sum(header, IPPROTO_TCP, length));
    if (length > sizeof packet->scratch)
        sum = add_chunk(skb, start + sizeof packet->scratch, sum);
    __u16 checksum = ~sum;
    return bpf_skb_store_bytes(skb, start + offsetof(struct reset, checksum), &checksum,
                               sizeof checksum, BPF_F_RECOMPUTE_CSUM) ||
           !read_packet(skb, header);
}
_Static_assert(MAX_TCP_HEADER + sizeof(struct proxy_header) + MAX_CALLER <=
                   2 * sizeof((struct packet){}).scratch,
               "two chunks must hold a segment");
