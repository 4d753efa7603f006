/* The fast path, for the flows within this node, and for plain TCP through the tunnel.
 *
 * Once the slow path has carried a settled flow's packet, it leaves the finished rewrite in a small
 * cache of that CPU's. An entry holds only under the epoch at which it was worked out, and the
 * agent changes that after every write. What the programs and the kernel change is checked each
 * time: the flow, the device and the producer's socket. Whatever differs takes the slow path. */
#pragma once

#include "deliver.h"
#include "glance.h"
#include "handshake.h"
#include "report.h"

#define SHORTCUTS 256
/* For an agent that dies between a write and the epoch. */
#define SHORTCUT_LIFETIME_NS SECOND_NS
#define NO_SHORTCUT (-2)

struct shortcut {
    struct ends ends;
    __u64 epoch, until, route_id;
    /* The flow's, as far as its producer. */
    struct tuple dialled, served;
    __u64 route, producer;
    struct rewrite rewrite;
    /* The producer's, if that is another. */
    __u64 node;
    struct address node_address;
    __u32 namespace;
    __u8 producers_mac[ETH_ALEN];
    bool is_reply, names_caller, is_observed, needs_socket;
};

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(struct shortcut));
    __uint(max_entries, SHORTCUTS);
} shortcuts SEC(".maps");

static __always_inline __u64 current_epoch(void) {
    volatile __u64 *current = only_entry(&epoch);
    return current ? *current : 0;
}

static __always_inline struct shortcut *shortcut_for(const struct ends *ends) {
    const __u64 *words = (const __u64 *)ends;
    __u32 place = mix(mix(words[1], words[3]), words[4]) % SHORTCUTS;
    return bpf_map_lookup_elem(&shortcuts, &place);
}

static __always_inline bool same_words(const void *a, const void *b, __u32 size) {
    __u64 difference = 0;
#pragma unroll
    for (unsigned i = 0; i < size / sizeof(__u64); i++)
        difference |= ((const __u64 *)a)[i] ^ ((const __u64 *)b)[i];
    return !difference;
}

static __always_inline bool may_have_shortcut(const struct packet *packet) {
    const struct flow *flow = &packet->flow;
    __u64 hops = flow->dialled.hop | flow->served.hop;
    bool is_plain_tcp =
        flow->served.protocol == IPPROTO_TCP && !names_caller(packet) && packet->naming == UNNAMED;
    if (!packet->is_rewritten || hops & FABRIC_HOP || (is_tunnelled(hops) && !is_plain_tcp))
        return false;
    return packet->direction == TO_CONSUMER
               ? is_tunnelled(flow->dialled.hop) || packet->next.has_peer
               : is_tunnelled(flow->served.hop) || is_direct(packet);
}

/* Follows the slow path's work on a packet of a settled flow. */
__noinline int leave_shortcut(__u32 ifindex, __u32 outcome) {
    CURRENT_PACKET(0);
    const struct flow *flow = &packet->flow;
    const struct header *header = &packet->header;
    bool is_reply = outcome == OUTCOME_REPLY;
    if (!(is_reply || outcome == OUTCOME_REQUEST) || !may_have_shortcut(packet))
        return 0;
    const struct ends ends = {
        .address = {header->address[SOURCE], header->address[DESTINATION]},
        .port = {header->port[SOURCE], header->port[DESTINATION]},
        .ifindex = ifindex,
        .protocol = header->protocol,
        .is_ipv4 = header->is_ipv4,
    };
    struct shortcut *shortcut = shortcut_for(&ends);
    if (!shortcut)
        return 0;
    __u64 until = packet->now + SHORTCUT_LIFETIME_NS;
    shortcut->ends = ends;
    shortcut->epoch = packet->epoch;
    shortcut->until = until < packet->route.deadline ? until : packet->route.deadline;
    shortcut->route_id = packet->route_id;
    __builtin_memcpy(&shortcut->dialled, flow, offsetof(struct flow, last_seen));
    shortcut->node = packet->member.node;
    shortcut->node_address = packet->peer;
    shortcut->namespace = packet->workload.namespace;
    __builtin_memcpy(shortcut->producers_mac, packet->workload.mac, ETH_ALEN);
    shortcut->is_reply = is_reply;
    shortcut->names_caller = names_caller(packet);
    shortcut->is_observed = is_observed();
    shortcut->needs_socket = packet->has_seen_socket;
    shortcut->rewrite = packet->rewrite;
    return 0;
}

/* Whether the socket has not moved to another flow. */
static __always_inline bool is_chosen(const struct shortcut *shortcut) {
    const struct tuple *chosen = bpf_map_lookup_elem(&choices, &shortcut->dialled);
    return chosen && same_words(chosen, &shortcut->served, sizeof *chosen);
}

/* Whether the slow path would do no more for a workload's request than carry it. */
static __always_inline bool is_routine_request(struct __sk_buff *skb,
                                               const struct shortcut *shortcut, struct flow *flow) {
    const struct ethhdr *ethernet = frame_of(skb);
    struct address return_to __attribute__((aligned(8))) = {};
    if (!reaches(skb, ethernet + 1) || flow->packets[TO_PRODUCER] < 2)
        return false;
    __builtin_memcpy(&return_to, ethernet->h_source, ETH_ALEN);
    __builtin_memcpy((void *)&return_to + ETH_ALEN, ethernet->h_dest, ETH_ALEN);
    if (is_tunnelled(shortcut->served.hop))
        return same_words(&return_to, &flow->return_to, sizeof(__u64)) &&
               *producers_node(flow) == shortcut->node && is_chosen(shortcut);
    /* This also tells a flow that its socket has left. */
    if (!same_words(&return_to, &flow->return_to, sizeof return_to))
        return false;
    return shortcut->served.protocol == IPPROTO_TCP ||
           ((__u32)bpf_get_socket_cookie(skb) == *consumers_socket(flow) &&
            (!shortcut->needs_socket || socket_state(skb, &shortcut->served, shortcut->namespace,
                                                     shortcut->served.client_port)));
}

/* The same for one that the tunnel has admitted. */
static __always_inline bool is_routine_arrival(const struct packet *arrival,
                                               const struct shortcut *shortcut,
                                               const struct flow *flow) {
    return arrival->naming == UNNAMED && arrival->label.account == flow->account &&
           flow->packets[TO_CONSUMER] && same_address(&arrival->outer[SOURCE], &flow->return_to) &&
           is_chosen(shortcut);
}

static __always_inline bool is_past_header(struct __sk_buff *skb, const struct shortcut *shortcut,
                                           const struct details *kept, __u64 now) {
    return kept && phase_of(kept->handshake) == DELIVERED &&
           (shortcut->is_reply || !may_meet_cookie(kept, now) ||
            socket_state(skb, &shortcut->served, shortcut->namespace,
                         shortcut->served.client_port) != BPF_TCP_LISTEN);
}

/* Sets up what `send_through_tunnel` needs, and returns whether the packet fits. */
static __always_inline bool approach_tunnel(const struct __sk_buff *skb, const struct glance *seen,
                                            const struct shortcut *shortcut,
                                            const struct flow *flow) {
    struct packet *packet = start_packet();
    if (!packet)
        return false;
    packet->peer = shortcut->is_reply ? flow->return_to : shortcut->node_address;
    packet->header.is_ipv4 = seen->ends.is_ipv4;
    packet->flow.served.client_port = shortcut->served.client_port;
    packet->has_flow = true;
    return load_remote() && wire_length(skb, seen->payload_at) <= packet->remote.way.mtu;
}

static __always_inline bool send_to_veth(struct __sk_buff *skb, const struct shortcut *shortcut,
                                         const struct flow *flow, __u32 ifindex) {
    if (shortcut->is_reply)
        return send_to_consumer(skb, flow, true, ifindex);
    __u8 macs[2 * ETH_ALEN] = {ANY_SOURCE_MAC};
    __builtin_memcpy(macs, shortcut->producers_mac, ETH_ALEN);
    return send_with_macs(skb, macs, ifindex, true);
}

/* Returns the verdict, or NO_SHORTCUT with the packet untouched. `arrival` is NULL for a workload's
 * packet. */
static __always_inline int take_shortcut(struct __sk_buff *skb, const struct glance *seen,
                                         const struct packet *arrival) {
    const struct shortcut *shortcut = shortcut_for(&seen->ends);
    if (!shortcut || shortcut->epoch != current_epoch() ||
        !same_words(&shortcut->ends, &seen->ends, sizeof seen->ends) ||
        seen->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST))
        return NO_SHORTCUT;
    /* Another node's packet may have the ends of any flow. */
    bool is_reply = shortcut->is_reply;
    if (arrival && arrival->from != (is_reply ? shortcut->served.hop : shortcut->dialled.hop))
        return NO_SHORTCUT;
    __u64 now = arrival ? arrival->now : bpf_ktime_get_boot_ns();
    struct flow *flow = now < shortcut->until ? renew_flow(&shortcut->served, now) : NULL;
    if (!flow || !same_words(flow, &shortcut->dialled, offsetof(struct flow, last_seen)) ||
        flow->ended[0] | flow->ended[1])
        return NO_SHORTCUT;
    struct details *kept =
        shortcut->names_caller || shortcut->is_observed ? FIND(details, &shortcut->served) : NULL;
    bool is_routine = is_reply || (arrival ? is_routine_arrival(arrival, shortcut, flow)
                                           : is_routine_request(skb, shortcut, flow));
    if (!is_routine || (shortcut->names_caller && !is_past_header(skb, shortcut, kept, now)))
        return NO_SHORTCUT;
    __u64 hop = is_reply ? shortcut->dialled.hop : shortcut->served.hop;
    bool enters_tunnel = !arrival && is_tunnelled(hop);
    __u32 ifindex = enters_tunnel ? 0 : ifindex_of(hop);
    if (enters_tunnel ? !approach_tunnel(skb, seen, shortcut, flow) : !ifindex)
        return NO_SHORTCUT;

    enum direction direction = is_reply ? TO_CONSUMER : TO_PRODUCER;
    __u32 bytes = skb->len - seen->payload_at;
    note_progress(flow, direction, seen->tcp_flags, seen->acknowledgment);
    if (shortcut->served.hop & TUNNEL_PRODUCER_HOP)
        note_exchange(&shortcut->node, !is_reply);
    if (apply_rewrite(skb, &shortcut->rewrite, shortcut->ends.is_ipv4, shortcut->ends.protocol) ||
        !(enters_tunnel ? send_through_tunnel(skb, flow, hop)
                        : send_to_veth(skb, shortcut, flow, ifindex))) {
        count_outcome(OUTCOME_FAILED);
        return TCX_DROP;
    }
    struct counters *route = counters_of(&shortcut->route_id);
    if (route) {
        __sync_fetch_and_add(is_reply ? &route->replies : &route->requests, 1);
        __sync_fetch_and_add(&route->bytes[direction], bytes);
    }
    if (route && kept && shortcut->is_observed)
        __sync_fetch_and_add(&kept->bytes[direction], bytes);
    count_outcome(OUTCOME_COUNT + direction);
    return TCX_REDIRECT;
}
