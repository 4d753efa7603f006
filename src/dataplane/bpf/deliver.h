/* The last step of every trip: check the size, translate, and send toward the next hop. */
#pragma once

#include "fabric.h"
#include "rewrite.h"
#include "too_big.h"

#define AF_INET 2
#define AF_INET6 10

/* The interface that a packet for this hop leaves by, or 0. */
static __always_inline __u32 exit_toward(__u64 hop) {
    if (!is_remote(hop))
        return ifindex_of(hop);
    __u32 zero = 0, *fabric = bpf_map_lookup_elem(&uplink, &zero);
    return fabric ? ifindex_of(*fabric) : 0;
}

/* The length on the wire, of each segment if the packet is a batch. */
static __always_inline __u32 wire_length(const struct __sk_buff *skb, const struct header *header) {
    __u32 segment = header->transport_offset + header->transport_length + skb->gso_size;
    return (skb->gso_size && segment < skb->len ? segment : skb->len) - ETH_HLEN;
}

static __noinline bool send_wrapped(struct __sk_buff *skb, const struct trip *trip, __u64 hop,
                                    __u32 ifindex) {
    return ifindex && !wrap(skb, trip, hop) &&
           bpf_redirect_neigh(ifindex, NULL, 0, 0) == TCX_REDIRECT;
}

/* The flow remembers the consumer's MAC, so its first answer waits for no neighbour discovery. */
static __always_inline bool send_with_macs(struct __sk_buff *skb, const __u8 *macs, __u32 ifindex) {
    return !bpf_skb_store_bytes(skb, 0, macs, 2 * ETH_ALEN, 0) &&
           bpf_redirect(ifindex, 0) == TCX_REDIRECT;
}

/* A bridge takes what comes in on its ports, so only it can resolve a neighbour there. */
static __always_inline bool send_to_next_hop(const struct trip *trip,
                                             const struct interface *interface, __u32 ifindex) {
    if (interface->bridge)
        ifindex = ifindex_of(interface->bridge);
    struct bpf_redir_neigh next = {.nh_family = AF_INET6};
    __builtin_memcpy(next.ipv6_nh, &trip->producer.next_hop, sizeof next.ipv6_nh);
    if (trip->header.is_ipv4) {
        next.nh_family = AF_INET;
        next.ipv4_nh = trip->producer.next_hop.words[3];
    }
    return bpf_redirect_neigh(ifindex, &next, sizeof next, 0) == TCX_REDIRECT;
}

/* The destination and source that an answer to this frame must carry. */
static __always_inline long read_return_macs(struct __sk_buff *skb, __u8 *macs) {
    return bpf_skb_load_bytes(skb, ETH_ALEN, macs, ETH_ALEN)
               ?: bpf_skb_load_bytes(skb, 0, macs + ETH_ALEN, ETH_ALEN);
}

/* Only a packet with ports gets an answer: its sender could match nothing else to a socket. */
static __noinline enum outcome refuse_too_big(struct __sk_buff *skb, const struct trip *trip,
                                              __u32 mtu) {
    __u8 macs[2 * ETH_ALEN];
    if (!has_ports(&trip->header) || read_return_macs(skb, macs) ||
        become_too_big(skb, &trip->header, mtu))
        return OUTCOME_TOO_BIG_UNANSWERED;
    bool sent = is_remote(trip->from) ? send_wrapped(skb, trip, trip->from, exit_toward(trip->from))
                                      : send_with_macs(skb, macs, skb->ifindex);
    return sent ? OUTCOME_TOO_BIG : OUTCOME_TOO_BIG_UNANSWERED;
}

/* A request's service is its destination and a reply's is its source. An ICMP error quotes a packet
 * that went the other way, so there the sides swap. */
static __always_inline long translate(struct __sk_buff *skb, struct trip *trip,
                                      enum direction direction) {
    bool is_request = direction == TO_PRODUCER;
    enum side service_side = is_request ? DESTINATION : SOURCE, client_side = !service_side;
    struct address *service = is_request ? &trip->route.service : &trip->route.key.address;
    __be16 client_port = is_request ? trip->flow_key.client_port : trip->flow.client_port;
    struct header *header = &trip->header;

    long error = set_address(skb, header, service_side, service, BPF_F_PSEUDO_HDR);
    if (is_icmp(header))
        return error ?: set_address(skb, &trip->quoted, client_side, service, 0) ?: set_port(skb, &trip->quoted, service_side, client_port);
    if (header->piece != WHOLE)
        error = error ?: set_fragment_id(skb, header, trip->fragment_id);
    return error || !has_ports(header) ? error : set_port(skb, header, client_side, client_port);
}

static __noinline enum outcome deliver(struct __sk_buff *skb, struct trip *trip,
                                       enum direction direction) {
    __u64 hop = direction == TO_PRODUCER ? trip->producer.hop : trip->route.key.origin;
    __u32 ifindex = exit_toward(hop);
    struct interface *interface = bpf_map_lookup_elem(&interfaces, &ifindex);
    if (!interface)
        return OUTCOME_NO_INTERFACE;
    __u32 mtu = interface->mtu - (is_remote(hop) ? OUTER_LENGTH : 0);
    if (wire_length(skb, &trip->header) > mtu)
        return refuse_too_big(skb, trip, mtu);
    if (translate(skb, trip, direction))
        return OUTCOME_FAILED;

    bool sent = is_remote(hop)             ? send_wrapped(skb, trip, hop, ifindex)
                : direction == TO_PRODUCER ? send_to_next_hop(trip, interface, ifindex)
                                           : send_with_macs(skb, trip->flow.return_macs, ifindex);
    return !sent ? OUTCOME_FAILED : direction == TO_PRODUCER ? OUTCOME_REQUEST : OUTCOME_REPLY;
}
