/* The last step of every trip: check the size, translate, and send toward the next hop. */
#pragma once

#include "answer.h"
#include "tunnel.h"

#define AF_INET 2
#define AF_INET6 10
#define PACKET_FOR_THIS_HOST 0
/* Tells our packets from others' at an interface's egress. It avoids the bits that kube-proxy and
 * the common CNIs test. */
#define OUR_MARK 0x3052
#define REFUSALS_PER_SECOND 1000

/* The length on the wire, of each segment if the packet is a batch. */
static __always_inline __u32 wire_length(const struct __sk_buff *skb, const struct header *header) {
    __u32 segment = header->transport_offset + header->transport_length + skb->gso_size;
    return (skb->gso_size && segment < skb->len ? segment : skb->len) - ETH_HLEN;
}

/* The destination and source that an answer to this frame must carry. */
static __always_inline long read_return_macs(struct __sk_buff *skb, void *macs) {
    return bpf_skb_load_bytes(skb, ETH_ALEN, macs, ETH_ALEN)
               ?: bpf_skb_load_bytes(skb, 0, macs + ETH_ALEN, ETH_ALEN);
}

/* Going straight to a veth's other end skips a queue and the filters on this end. */
static __noinline bool send_with_macs(struct __sk_buff *skb, const void *macs, __u32 ifindex,
                                      bool has_peer) {
    if (bpf_skb_store_bytes(skb, 0, macs, 2 * ETH_ALEN, 0))
        return false;
    if (has_peer) {
        bpf_skb_change_type(skb, PACKET_FOR_THIS_HOST);
        return bpf_redirect_peer(ifindex, 0) == TCX_REDIRECT;
    }
    skb->mark = OUR_MARK;
    return bpf_redirect(ifindex, 0) == TCX_REDIRECT;
}

static __always_inline bool is_direct(const struct trip *trip) {
    return trip->header.is_ipv4 ? trip->workload.is_direct[1] : trip->workload.is_direct[0];
}

/* A bridge takes what comes in on its ports, so only it can resolve a neighbour there. */
static __noinline bool send_to_producer(struct __sk_buff *skb, const struct trip *trip,
                                        const struct interface *interface, __u32 ifindex) {
    if (is_direct(trip)) {
        __u8 macs[2 * ETH_ALEN] = {[ETH_ALEN] = 0xee, 0xee, 0xee, 0xee, 0xee, 0xee};
        __builtin_memcpy(macs, trip->workload.mac, ETH_ALEN);
        return send_with_macs(skb, macs, ifindex, true);
    }
    const struct address *own =
        trip->header.is_ipv4 ? &trip->workload.next_hops[1] : &trip->workload.next_hops[0];
    struct address next_hop = is_unspecified(own) ? trip->flow.served.service : *own;
    struct bpf_redir_neigh next = {.nh_family = AF_INET6};
    __builtin_memcpy(next.ipv6_nh, &next_hop, sizeof next.ipv6_nh);
    if (trip->header.is_ipv4) {
        next.nh_family = AF_INET;
        next.ipv4_nh = next_hop.words[3];
    }
    /* The helper refuses a frame that seems to be multicast, as a token may. */
    __u8 unicast = 0;
    skb->mark = OUR_MARK;
    return !bpf_skb_store_bytes(skb, 0, &unicast, sizeof unicast, 0) &&
           bpf_redirect_neigh(interface->bridge ? ifindex_of(interface->bridge) : ifindex, &next,
                              sizeof next, 0) == TCX_REDIRECT;
}

static __always_inline bool send_through_tunnel(struct __sk_buff *skb, struct trip *trip,
                                                __u64 hop) {
    __u32 kind = TUNNEL_REQUEST;
    if (hop & TUNNEL_CONSUMER_HOP) {
        kind = TUNNEL_REPLY;
        trip->peer = trip->flow.return_to;
    }
    return send_tunnelled(skb, kind, trip->flow.producer, trip->flow.account);
}

/* Sends the packet, which has become an answer, back the way that it came. */
__noinline int send_back(struct __sk_buff *skb) {
    RESUME_TRIP(false);
    if (is_tunnelled(trip->from))
        return send_through_tunnel(skb, trip, trip->from);
    __u8 macs[2 * ETH_ALEN];
    __u32 ifindex = skb->ifindex;
    struct interface *interface = bpf_map_lookup_elem(&interfaces, &ifindex);
    if (!interface || read_return_macs(skb, macs) ||
        (is_remote(trip->from) && wrap(skb, trip, trip->from, 0)))
        return false;
    return send_with_macs(skb, macs, ifindex, interface->has_peer && interface->is_workloads);
}

/* Tells one of this node's consumers at once that it has no route, rather than let it time out. */
static __always_inline void refuse(struct __sk_buff *skb, struct trip *trip) {
    const struct header *header = &trip->header;
    if (is_remote(trip->from) || trip->direction != TO_PRODUCER || !has_ports(header) ||
        header->tcp_flags & TCP_RST || !keeps_pace(trip->from, REFUSALS_PER_SECOND, trip->now))
        return;
    int error = header->protocol == IPPROTO_TCP ? become_reset(skb) : become_error(skb, false, 0);
    trip->is_answered = !error && send_back(skb);
}

/* Only a packet with ports gets an answer: its sender could match nothing else to a socket. */
static __always_inline enum outcome refuse_too_big(struct __sk_buff *skb, struct trip *trip,
                                                   __u32 mtu) {
    trip->is_answered =
        has_ports(&trip->header) && !become_error(skb, false, mtu) && send_back(skb);
    return trip->is_answered ? OUTCOME_TOO_BIG : OUTCOME_TOO_BIG_UNANSWERED;
}

/* A request's service is its destination and a reply's is its source. An ICMP error quotes a packet
 * that went the other way, so there the sides swap. */
__noinline int translate(struct __sk_buff *skb) {
    RESUME_TRIP(true);
    bool is_request = trip->direction == TO_PRODUCER;
    enum side service = is_request ? DESTINATION : SOURCE, client = !service;
    struct tuple *to = is_request ? &trip->flow.served : &trip->flow.dialled;
    struct header *header = &trip->header, *quoted = &trip->quoted;

    if (set_address(skb, header, service, &to->service, BPF_F_PSEUDO_HDR) ||
        set_address(skb, header, client, &to->client, BPF_F_PSEUDO_HDR))
        return true;
    if (is_icmp(header))
        return set_address(skb, quoted, client, &to->service, 0) ||
               set_address(skb, quoted, service, &to->client, 0) ||
               set_port(skb, quoted, client, to->service_port) ||
               set_port(skb, quoted, service, to->client_port);
    if (header->piece != WHOLE && set_fragment_id(skb, header, trip->fragment_id))
        return true;
    return has_ports(header) && (set_port(skb, header, service, to->service_port) ||
                                 set_port(skb, header, client, to->client_port));
}

/* What becomes of a packet that is larger than `mtu`. Workloads may have the whole MTU of their
 * node, so the tunnel splits a datagram even if its sender asked routers not to. */
__noinline int fit(struct __sk_buff *skb, __u64 hop, __u32 mtu) {
    RESUME_TRIP(OUTCOME_FAILED);
    const struct header *header = &trip->header;
    bool may_split = header->may_fragment || (is_tunnelled(hop) && header->protocol == IPPROTO_UDP);
    if (may_split && !is_remote(trip->from) && can_split(skb, header))
        return split(skb, mtu);
    /* What has left its tunnel cannot come in again, and has nothing to lose by being sent whole.
     */
    return may_split && !(hop & FABRIC_HOP) ? CONTINUE : refuse_too_big(skb, trip, mtu);
}

__noinline int deliver(struct __sk_buff *skb) {
    RESUME_TRIP(OUTCOME_FAILED);
    const struct header *header = &trip->header;
    struct settings *state = only_entry(&settings);
    if (!state)
        return OUTCOME_FAILED;
    bool is_request = trip->direction == TO_PRODUCER;
    __u64 hop = is_request ? trip->flow.served.hop : trip->flow.dialled.hop;
    __u32 ifindex = ifindex_of(is_tunnelled(hop) ? state->tunnel
                               : is_remote(hop)  ? state->uplink
                                                 : hop);
    struct interface *interface = bpf_map_lookup_elem(&interfaces, &ifindex);
    if (!interface)
        return OUTCOME_NO_INTERFACE;

    if (!is_remote(trip->from) && trim_fragment(skb, header))
        return OUTCOME_FAILED;
    __u32 mtu = is_tunnelled(hop) ? state->tunnel_mtu
                                  : interface->mtu - (is_remote(hop) ? OUTER_LENGTH : 0);
    bool takes_any_size = !is_remote(hop) && (is_request ? is_direct(trip) : interface->has_peer);
    if (wire_length(skb, header) > mtu && !takes_any_size) {
        enum outcome outcome = fit(skb, hop, mtu);
        if (outcome != CONTINUE)
            return outcome;
    }
    if (header->tcp_flags & TCP_SYN && is_tunnelled(hop | trip->from) &&
        clamp_segments(skb, header, state->tunnel_mtu))
        return OUTCOME_FAILED;
    if (translate(skb))
        return OUTCOME_FAILED;

    bool is_sent;
    if (is_tunnelled(hop))
        is_sent = send_through_tunnel(skb, trip, hop);
    else if (is_remote(hop))
        is_sent = !wrap(skb, trip, hop, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6) &&
                  bpf_redirect_neigh(ifindex, NULL, 0, 0) == TCX_REDIRECT;
    else if (is_request)
        is_sent = send_to_producer(skb, trip, interface, ifindex);
    else /* The flow remembers the consumer's MAC, so an answer waits for no neighbour discovery. */
        is_sent = send_with_macs(skb, &trip->flow.return_to, ifindex, interface->has_peer);
    return !is_sent ? OUTCOME_FAILED : is_request ? OUTCOME_REQUEST : OUTCOME_REPLY;
}
