/* A confined pod sends its routes' traffic, its answers, and what it takes to find its neighbours
 * under its own addresses. Whatever is not named here is dropped. */
#pragma once

#include "inbound.h"
#include "refuse.h"

#define SHORTEST_FRAME 60
/* An ICMP header, a target and two short options. */
#define LONGEST_DISCOVERY                                                                          \
    (ETH_HLEN + sizeof(struct ipv6hdr) + ICMP_HEADER_LENGTH + sizeof(struct address) + 16)

struct arp_frame {
    __u8 destination[ETH_ALEN], source[ETH_ALEN];
    __be16 type, hardware, protocol;
    __u8 hardware_length, protocol_length;
    __be16 operation;
    __u8 sender_mac[ETH_ALEN];
    __be32 sender;
} __attribute__((packed));

static __always_inline bool same_mac(const __u8 *a, const __u8 *b) {
    __u8 difference = 0;
    for (int i = 0; i < ETH_ALEN; i++)
        difference |= a[i] ^ b[i];
    return !difference;
}

static __always_inline bool is_own(const struct packet *packet, const struct address *address) {
    return is_guarded(packet->from, address, GUARD_SOURCE);
}

/* Of a frame that is not IP. */
__noinline int check_other_frame(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_FAILED);
    struct enclosure *enclosure = FIND(enclosures, &packet->interface.id);
    struct arp_frame arp;
    packet->header = (struct header){};
    if (!enclosure || skb->vlan_present || skb->protocol != bpf_htons(ETH_P_ARP) ||
        skb->len > SHORTEST_FRAME || bpf_skb_load_bytes(skb, 0, &arp, sizeof arp))
        return OUTCOME_CONFINED;
    struct address sender = ipv4_mapped(arp.sender);
    bool is_usual = arp.protocol == bpf_htons(ETH_P_IP) && arp.hardware_length == ETH_ALEN &&
                    arp.protocol_length == sizeof arp.sender;
    return is_usual && same_mac(arp.source, enclosure->mac) &&
                   same_mac(arp.sender_mac, enclosure->mac) && is_own(packet, &sender)
               ? OUTCOME_PASSED
               : OUTCOME_CONFINED;
}

/* One of the addresses that it was given, or the link-local one that follows from its MAC. */
static __noinline bool is_own_on_link(const struct packet *packet, const __u8 *mac,
                                      const struct address *address) {
    struct address link_local = {{
        bpf_htonl(0xfe800000),
        0,
        bpf_htonl((__u32)(mac[0] ^ 2) << 24 | mac[1] << 16 | mac[2] << 8 | 0xff),
        bpf_htonl(0xfeu << 24 | mac[3] << 16 | mac[4] << 8 | mac[5]),
    }};
    return same_address(address, &link_local) ||
           (!is_ipv4_mapped(address) && is_own(packet, address));
}

/* The node would forward one to any other address, unless the neighbour that asked has it. */
__noinline int check_discovery(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct header *header = &packet->header;
    const struct address *source = &header->address[SOURCE],
                         *destination = &header->address[DESTINATION];
    struct enclosure *enclosure = FIND(enclosures, &packet->interface.id);
    __u8 mac[ETH_ALEN];
    struct address target;
    if (!enclosure || skb->len > LONGEST_DISCOVERY || !is_on_link(skb) ||
        header->transport_offset != ETH_HLEN + sizeof(struct ipv6hdr) ||
        bpf_skb_load_bytes(skb, ETH_ALEN, mac, sizeof mac) || !same_mac(mac, enclosure->mac) ||
        bpf_skb_load_bytes(skb, header->transport_offset + ICMP_HEADER_LENGTH, &target,
                           sizeof target))
        return OUTCOME_CONFINED;
    bool stays_on_link = destination->words[0] == bpf_htonl(0xff020000) ||
                         destination->words[0] == bpf_htonl(0xfe800000);
    bool is_allowed = false;
    if (header->icmp_type == NEIGHBOUR_SOLICITATION) {
        is_allowed =
            stays_on_link && is_own_on_link(packet, mac, is_unspecified(source) ? &target : source);
    } else if (header->icmp_type == NEIGHBOUR_ADVERTISEMENT) {
        struct tuple asked = solicitation_from(packet->from, destination);
        struct flow *flow = bpf_map_lookup_elem(&flows, &asked);
        is_allowed = (stays_on_link || (flow && packet->now < *answerable_until(flow))) &&
                     is_own_on_link(packet, mac, source) && is_own_on_link(packet, mac, &target);
    }
    return is_allowed ? OUTCOME_PASSED : OUTCOME_CONFINED;
}

static __always_inline bool is_for_gate(const struct header *header) {
    struct address gate = header->is_ipv4
                              ? ipv4_mapped(bpf_htonl(GATE_IPV4))
                              : (struct address){{bpf_htonl(0x01000000), 0, 0, bpf_htonl(8)}};
    return header->protocol == IPPROTO_UDP && header->piece == WHOLE &&
           header->port[DESTINATION] == bpf_htons(GATE_PORT) &&
           same_address(&header->address[DESTINATION], &gate);
}

/* Echoes the datagram, once the pod has all its routes too. */
__noinline int answer_gate(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_FAILED);
    struct header *header = &packet->header;
    struct address source = header->address[SOURCE], destination = header->address[DESTINATION];
    packet->is_answered = packet->interface.standing & INTERFACE_VOUCHED &&
                          !set_address(skb, header, SOURCE, &destination, BPF_F_PSEUDO_HDR) &&
                          !set_address(skb, header, DESTINATION, &source, BPF_F_PSEUDO_HDR) &&
                          !set_port(skb, header, SOURCE, header->port[DESTINATION]) &&
                          !set_port(skb, header, DESTINATION, header->port[SOURCE]) &&
                          send_back(skb);
    return OUTCOME_GATE;
}

static __always_inline bool is_for_many(const struct header *header) {
    const struct address *destination = &header->address[DESTINATION];
    return header->is_ipv4 ? bpf_ntohl(destination->words[3]) >> 28 == 0xe ||
                                 destination->words[3] == 0xffffffff
                           : bpf_ntohl(destination->words[0]) >> 24 == 0xff;
}

/* Judges what no route may take, however wide. Returns CONTINUE for the rest. */
static __always_inline enum outcome screen(struct __sk_buff *skb, const struct packet *packet) {
    const struct header *header = &packet->header;
    if (skb->vlan_present)
        return OUTCOME_CONFINED;
    if (is_neighbour_discovery(header))
        return check_discovery(skb);
    return is_for_gate(header)   ? answer_gate(skb)
           : is_for_many(header) ? OUTCOME_CONFINED
                                 : CONTINUE;
}

/* Judges an enclosed pod's packet that is on no route. An answer leaves the way that its question
 * came, whichever neighbour it names. */
__noinline int check_unrouted(struct __sk_buff *skb) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct header *header = &packet->header;
    if (!(packet->interface.standing & INTERFACE_CONFINED)) {
        /* Some CNIs deliver past the hook that would have stopped its SYN. */
        bool is_barred = !packet->is_answer && has_ports(header) &&
                         is_reserved(&packet->interface, header->protocol, header->port[SOURCE]);
        return is_barred ? OUTCOME_NOT_ALLOWED : OUTCOME_PASSED;
    }
    struct enclosure *enclosure = FIND(enclosures, &packet->interface.id);
    if (!enclosure || !packet->is_answer || !has_plain_network_header(header) ||
        !is_own(packet, &header->address[SOURCE])) {
        refuse(skb, packet);
        return OUTCOME_CONFINED;
    }
    bool has_failed = bpf_skb_store_bytes(skb, 0, &packet->flow.return_to, ETH_ALEN, 0) ||
                      bpf_skb_store_bytes(skb, ETH_ALEN, enclosure->mac, ETH_ALEN, 0);
    return has_failed ? OUTCOME_FAILED : OUTCOME_PASSED;
}
