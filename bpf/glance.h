/* Reads an ordinary TCP or UDP packet in place. Anything else is left to header.h. */
#pragma once

#include "header.h"

/* What tells one direction of a flow from all else on a node. */
struct ends {
    struct address address[2]; /* by side */
    __be16 port[2];
    __u32 ifindex;
    __u32 protocol, is_ipv4;
} __attribute__((aligned(8)));

struct glance {
    struct ends ends;
    /* Where the payload starts. */
    __u32 payload_at;
    __u32 acknowledgment;
    __u8 tcp_flags;
    /* For UDP, the first byte of the payload, if that could be read. */
    __u8 first_byte;
    bool has_first_byte;
};

static __always_inline bool glance_at(const struct __sk_buff *skb, struct glance *seen) {
    struct ends *ends = &seen->ends;
    const __u8 *transport;
    if (skb->vlan_present)
        return false;
    ends->ifindex = skb->ifindex;
    ends->is_ipv4 = skb->protocol == bpf_htons(ETH_P_IP);
    if (ends->is_ipv4) {
        const struct iphdr *ip = frame_of(skb) + ETH_HLEN;
        if (!reaches(skb, ip + 1) || *(__u8 *)ip != 0x45 ||
            ip->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET))
            return false;
        ends->address[SOURCE] = ipv4_mapped(ip->saddr);
        ends->address[DESTINATION] = ipv4_mapped(ip->daddr);
        ends->protocol = ip->protocol;
        transport = (const __u8 *)(ip + 1);
    } else {
        const struct ipv6hdr *ip = frame_of(skb) + ETH_HLEN;
        if (skb->protocol != bpf_htons(ETH_P_IPV6) || !reaches(skb, ip + 1) || ip->version != 6)
            return false;
        ends->address[SOURCE] = *(const struct address *)&ip->saddr;
        ends->address[DESTINATION] = *(const struct address *)&ip->daddr;
        ends->protocol = ip->nexthdr;
        transport = (const __u8 *)(ip + 1);
    }
    if (!reaches(skb, transport + UDP_HEADER_LENGTH))
        return false;
    ends->port[SOURCE] = ((const __be16 *)transport)[SOURCE];
    ends->port[DESTINATION] = ((const __be16 *)transport)[DESTINATION];
    seen->payload_at = ETH_HLEN + (ends->is_ipv4 ? sizeof(struct iphdr) : sizeof(struct ipv6hdr));
    seen->tcp_flags = seen->acknowledgment = seen->first_byte = seen->has_first_byte = 0;
    if (ends->protocol == IPPROTO_UDP) {
        seen->payload_at += UDP_HEADER_LENGTH;
        seen->has_first_byte = reaches(skb, transport + UDP_HEADER_LENGTH + 1);
        seen->first_byte = seen->has_first_byte ? transport[UDP_HEADER_LENGTH] : 0;
        return true;
    }
    if (ends->protocol != IPPROTO_TCP || !reaches(skb, transport + TCP_HEADER_LENGTH) ||
        transport[12] < 0x50)
        return false;
    seen->payload_at += (transport[12] >> 4) * 4;
    seen->acknowledgment = bpf_ntohl(((const __be32 *)transport)[2]);
    seen->tcp_flags = transport[13];
    return seen->payload_at <= skb->len;
}
