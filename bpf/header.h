/* Reads an IP header and the transport header behind it, in either family. */
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "maps.h"

#define PROTOCOL_UNREADABLE 255
#define MAX_EXTENSION_HEADERS 4
#define ICMP_HEADER_LENGTH 8
#define UDP_HEADER_LENGTH 8
#define TCP_HEADER_LENGTH 20
#define IPV4_DONT_FRAGMENT 0x4000
#define IPV4_MORE_FRAGMENTS 0x2000
#define IPV4_FRAGMENT_OFFSET 0x1fff

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_PSH 0x08
#define TCP_ACK 0x10

enum side { SOURCE, DESTINATION };
enum piece { WHOLE, FIRST_FRAGMENT, LATER_FRAGMENT };

struct header {
    struct address address[2]; /* by side */
    __be16 port[2];
    __u32 offset, transport_offset, transport_length;
    /* What the IP header gives as the packet's length, itself included. */
    __u32 length;
    __u32 sequence, acknowledgment;
    __u32 fragment_id, fragment_id_offset;
    /* The checksum that covers the ports, or 0, and the flags to update it with. */
    __u32 checksum_offset, checksum_flags;
    /* Whether that checksum covers the addresses too. */
    bool checksums_addresses;
    bool is_ipv4, may_fragment;
    __u8 protocol, piece, tcp_flags, icmp_type;
};

static __always_inline void *frame_of(const struct __sk_buff *skb) {
    return (void *)(long)skb->data;
}

/* Whether the frame can be read in place as far as this. */
static __always_inline bool reaches(const struct __sk_buff *skb, const void *end) {
    return end <= (void *)(long)skb->data_end;
}

static __always_inline bool same_address(const struct address *a, const struct address *b) {
    return !((a->words[0] ^ b->words[0]) | (a->words[1] ^ b->words[1]) |
             (a->words[2] ^ b->words[2]) | (a->words[3] ^ b->words[3]));
}

static __always_inline bool has_ports(const struct header *header) {
    return header->piece != LATER_FRAGMENT &&
           (header->protocol == IPPROTO_TCP || header->protocol == IPPROTO_UDP);
}

struct fragment_header {
    __u8 next, reserved;
    __be16 offset;
    __u32 id;
};

static __always_inline __u32 network_length(const struct header *header) {
    return header->is_ipv4 ? sizeof(struct iphdr) : sizeof(struct ipv6hdr);
}

static __always_inline bool has_plain_network_header(const struct header *header) {
    __u32 extension =
        header->is_ipv4 || header->piece == WHOLE ? 0 : sizeof(struct fragment_header);
    return header->transport_offset == ETH_HLEN + network_length(header) + extension;
}

static __always_inline bool is_syn(const struct header *header) {
    return (header->tcp_flags & (TCP_SYN | TCP_ACK)) == TCP_SYN;
}

static __always_inline bool is_under_way(const struct header *header) {
    return header->protocol == IPPROTO_TCP && !is_syn(header);
}

static __always_inline __u32 payload_length(const struct __sk_buff *skb,
                                            const struct header *header) {
    __u32 start = header->transport_offset + header->transport_length;
    return skb->len > start ? skb->len - start : 0;
}

static __always_inline bool is_icmp(const struct header *header) {
    return header->piece == WHOLE &&
           header->protocol == (header->is_ipv4 ? IPPROTO_ICMP : IPPROTO_ICMPV6);
}

static __always_inline bool is_icmp_error(const struct header *header) {
    __u8 type = header->icmp_type;
    return is_icmp(header) &&
           (header->is_ipv4 ? type == 3 || type == 11 || type == 12 : type >= 1 && type <= 4);
}

static __always_inline bool is_neighbour_discovery(const struct header *header) {
    return is_icmp(header) && !header->is_ipv4 && header->icmp_type >= 133 &&
           header->icmp_type <= 137;
}

static __always_inline struct address ipv4_mapped(__be32 address) {
    return (struct address){{0, 0, bpf_htonl(0xffff), address}};
}

static __always_inline bool read_ipv4(struct __sk_buff *skb, struct header *header) {
    struct iphdr ip;
    if (bpf_skb_load_bytes(skb, header->offset, &ip, sizeof ip) || ip.version != 4 || ip.ihl < 5)
        return false;
    header->address[SOURCE] = ipv4_mapped(ip.saddr);
    header->address[DESTINATION] = ipv4_mapped(ip.daddr);
    header->protocol = ip.protocol;
    header->transport_offset = header->offset + ip.ihl * 4;
    header->length = bpf_ntohs(ip.tot_len);
    header->may_fragment = !(ip.frag_off & bpf_htons(IPV4_DONT_FRAGMENT));
    if (ip.frag_off & bpf_htons(IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET)) {
        header->piece =
            ip.frag_off & bpf_htons(IPV4_FRAGMENT_OFFSET) ? LATER_FRAGMENT : FIRST_FRAGMENT;
        header->fragment_id = ip.id;
        header->fragment_id_offset = header->offset + offsetof(struct iphdr, id);
    }
    return true;
}

static __always_inline void skip_extensions(struct __sk_buff *skb, struct header *header) {
    for (int i = 0; i < MAX_EXTENSION_HEADERS && header->piece == WHOLE; i++) {
        __u8 kind = header->protocol;
        struct {
            __u8 next, length;
            __be16 fragment_offset;
            __u32 fragment_id;
        } extension;
        if (kind != IPPROTO_HOPOPTS && kind != IPPROTO_DSTOPTS && kind != IPPROTO_FRAGMENT)
            return;
        if (bpf_skb_load_bytes(skb, header->transport_offset, &extension, sizeof extension))
            return;
        if (kind == IPPROTO_FRAGMENT) {
            bool is_later = extension.fragment_offset & bpf_htons(0xfff8);
            header->piece = is_later ? LATER_FRAGMENT : FIRST_FRAGMENT;
            header->fragment_id = extension.fragment_id;
            header->fragment_id_offset = header->transport_offset + 4;
            extension.length = 0;
        }
        header->protocol = extension.next;
        header->transport_offset += (extension.length + 1) * 8;
    }
}

static __always_inline bool is_ipv4_mapped(const struct address *address) {
    return !address->words[0] && !address->words[1] && address->words[2] == bpf_htonl(0xffff);
}

static __always_inline bool read_ipv6(struct __sk_buff *skb, struct header *header) {
    struct ipv6hdr ip;
    if (bpf_skb_load_bytes(skb, header->offset, &ip, sizeof ip) || ip.version != 6)
        return false;
    __builtin_memcpy(&header->address[SOURCE], &ip.saddr, sizeof ip.saddr);
    __builtin_memcpy(&header->address[DESTINATION], &ip.daddr, sizeof ip.daddr);
    header->protocol = ip.nexthdr;
    header->length = sizeof ip + bpf_ntohs(ip.payload_len);
    header->transport_offset = header->offset + sizeof ip;
    skip_extensions(skb, header);
    /* The maps hold IPv4 addresses in this form, so an IPv6 packet must not pose as one. */
    return !is_ipv4_mapped(&header->address[DESTINATION]);
}

/* Reads as far as the ports, which is all that an ICMP error is sure to quote. */
static __noinline bool read_network(struct __sk_buff *skb, struct header *header, __u32 offset,
                                    bool is_ipv4) {
    *header = (struct header){.offset = offset, .is_ipv4 = is_ipv4};
    if (!(is_ipv4 ? read_ipv4(skb, header) : read_ipv6(skb, header)))
        return false;
    if (has_ports(header) &&
        bpf_skb_load_bytes(skb, header->transport_offset, header->port, sizeof header->port))
        header->protocol = PROTOCOL_UNREADABLE;
    return true;
}

static __always_inline void read_transport(struct __sk_buff *skb, struct header *header) {
    __u32 start = header->transport_offset;
    struct {
        __be32 sequence, acknowledgment;
        __u8 words, flags;
    } tcp = {};
    header->checksums_addresses = true;
    if (is_icmp(header)) {
        bpf_skb_load_bytes(skb, start, &header->icmp_type, 1);
        header->transport_length = ICMP_HEADER_LENGTH;
        header->checksum_offset = start + 2;
        header->checksums_addresses = !header->is_ipv4;
    } else if (has_ports(header) && header->protocol == IPPROTO_UDP) {
        header->transport_length = UDP_HEADER_LENGTH;
        header->checksum_offset = start + 6;
        header->checksum_flags = BPF_F_MARK_MANGLED_0;
    } else if (has_ports(header)) {
        bpf_skb_load_bytes(skb, start + 4, &tcp, sizeof tcp);
        header->transport_length = tcp.words < 0x50 ? TCP_HEADER_LENGTH : (tcp.words >> 4) * 4;
        header->tcp_flags = tcp.flags;
        header->sequence = bpf_ntohl(tcp.sequence);
        header->acknowledgment = bpf_ntohl(tcp.acknowledgment);
        header->checksum_offset = start + 16;
    }
    if (start + header->transport_length > skb->len)
        header->protocol = PROTOCOL_UNREADABLE;
}

/* The stack strips a tag with VLAN 0 as if it were not there. Any other is another network's. */
static __always_inline bool is_on_other_vlan(const struct __sk_buff *skb) {
    return skb->vlan_present && (skb->vlan_tci & 0xfff);
}

/* The stack would strip the inner tags too, and route a packet that nothing here has read. */
static __always_inline bool hides_behind_tags(const struct __sk_buff *skb) {
    return !is_on_other_vlan(skb) &&
           (skb->protocol == bpf_htons(ETH_P_8021Q) || skb->protocol == bpf_htons(ETH_P_8021AD));
}

static __always_inline bool read_packet(struct __sk_buff *skb, struct header *header) {
    bool is_ipv4 = skb->protocol == bpf_htons(ETH_P_IP);
    if (is_on_other_vlan(skb) || (!is_ipv4 && skb->protocol != bpf_htons(ETH_P_IPV6)))
        return false;
    if (!read_network(skb, header, ETH_HLEN, is_ipv4))
        return false;
    read_transport(skb, header);
    return true;
}

/* The tuple of a packet, or of a quoted one, whose service is on the given side. */
static __always_inline struct tuple tuple_of(const struct header *header, __u64 hop,
                                             enum side service) {
    return (struct tuple){
        .hop = hop,
        .service = header->address[service],
        .client = header->address[!service],
        .service_port = header->port[service],
        .client_port = header->port[!service],
        .protocol = header->protocol,
    };
}

static __always_inline bool same_tuple(const struct tuple *a, const struct tuple *b) {
    __u64 difference = 0;
    for (unsigned i = 0; i < sizeof *a / sizeof(__u64); i++)
        difference |= ((const __u64 *)a)[i] ^ ((const __u64 *)b)[i];
    return !difference;
}
