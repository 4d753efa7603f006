/* The fast path, for the flows between two workloads of this node.
 *
 * Once the slow path has carried a settled flow's packet, it leaves the finished rewrite in a small
 * cache of that CPU's. An entry holds only under the epoch at which it was worked out, and the
 * agent changes that after every write. What the programs and the kernel change is checked each
 * time: the flow, the device and the producer's socket. Whatever differs takes the slow path. */
#pragma once

#include "glance.h"
#include "handshake.h"
#include "producer.h"
#include "report.h"
#include "send.h"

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

/* Follows the slow path's delivery of a packet. */
__noinline int leave_shortcut(__u32 ifindex) {
    CURRENT_PACKET(0);
    const struct flow *flow = &packet->flow;
    const struct header *header = &packet->header;
    bool is_reply = packet->direction == TO_CONSUMER;
    if (!packet->is_rewritten || is_remote(flow->dialled.hop | flow->served.hop) ||
        !(is_reply ? packet->next.has_peer : is_direct(packet)))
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
    shortcut->namespace = packet->workload.namespace;
    __builtin_memcpy(shortcut->producers_mac, packet->workload.mac, ETH_ALEN);
    shortcut->is_reply = is_reply;
    shortcut->names_caller = names_caller(packet);
    shortcut->is_observed = is_observed();
    shortcut->needs_socket = packet->has_seen_socket;
    shortcut->rewrite = packet->rewrite;
    return 0;
}

/* Whether the slow path would do no more for this request than carry it. */
static __always_inline bool is_routine_request(struct __sk_buff *skb,
                                               const struct shortcut *shortcut, struct flow *flow) {
    const struct ethhdr *ethernet = frame_of(skb);
    struct address return_to __attribute__((aligned(8))) = {};
    if (!reaches(skb, ethernet + 1) || flow->packets[TO_PRODUCER] < 2)
        return false;
    __builtin_memcpy(&return_to, ethernet->h_source, ETH_ALEN);
    __builtin_memcpy((void *)&return_to + ETH_ALEN, ethernet->h_dest, ETH_ALEN);
    /* This also tells a flow that its socket has left. */
    if (!same_words(&return_to, &flow->return_to, sizeof return_to))
        return false;
    return shortcut->served.protocol == IPPROTO_TCP ||
           ((__u32)bpf_get_socket_cookie(skb) == *consumers_socket(flow) &&
            (!shortcut->needs_socket || socket_state(skb, &shortcut->served, shortcut->namespace,
                                                     shortcut->served.client_port)));
}

static __always_inline bool is_past_header(struct __sk_buff *skb, const struct shortcut *shortcut,
                                           const struct details *kept, __u64 now) {
    return kept && phase_of(kept->handshake) == DELIVERED &&
           (shortcut->is_reply || !may_meet_cookie(kept, now) ||
            socket_state(skb, &shortcut->served, shortcut->namespace,
                         shortcut->served.client_port) != BPF_TCP_LISTEN);
}

/* Returns the verdict, or NO_SHORTCUT with the packet untouched. */
static __always_inline int take_shortcut(struct __sk_buff *skb, const struct glance *seen) {
    const struct shortcut *shortcut = shortcut_for(&seen->ends);
    if (!shortcut || shortcut->epoch != current_epoch() ||
        !same_words(&shortcut->ends, &seen->ends, sizeof seen->ends) ||
        seen->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST))
        return NO_SHORTCUT;
    __u64 now = bpf_ktime_get_boot_ns();
    struct flow *flow = now < shortcut->until ? renew_flow(&shortcut->served, now) : NULL;
    if (!flow || !same_words(flow, &shortcut->dialled, offsetof(struct flow, last_seen)) ||
        flow->ended[0] | flow->ended[1])
        return NO_SHORTCUT;
    bool is_reply = shortcut->is_reply;
    __u32 ifindex = ifindex_of(is_reply ? shortcut->dialled.hop : shortcut->served.hop);
    struct details *kept =
        shortcut->names_caller || shortcut->is_observed ? FIND(details, &shortcut->served) : NULL;
    if (!ifindex || (!is_reply && !is_routine_request(skb, shortcut, flow)) ||
        (shortcut->names_caller && !is_past_header(skb, shortcut, kept, now)))
        return NO_SHORTCUT;

    __u8 macs[2 * ETH_ALEN] __attribute__((aligned(4))) = {ANY_SOURCE_MAC};
    enum direction direction = is_reply ? TO_CONSUMER : TO_PRODUCER;
    if (is_reply)
        __builtin_memcpy(macs, &flow->return_to, sizeof macs);
    else
        __builtin_memcpy(macs, shortcut->producers_mac, ETH_ALEN);
    note_progress(flow, direction, seen->tcp_flags, seen->acknowledgment);
    if (apply_rewrite(skb, &shortcut->rewrite, shortcut->ends.is_ipv4, shortcut->ends.protocol) ||
        !send_with_macs(skb, macs, ifindex, true)) {
        count_outcome(OUTCOME_FAILED);
        return TCX_DROP;
    }
    __u32 bytes = skb->len - seen->payload_at;
    struct counters *route = FIND(counters, &shortcut->route_id);
    if (route) {
        __sync_fetch_and_add(is_reply ? &route->replies : &route->requests, 1);
        __sync_fetch_and_add(&route->bytes[direction], bytes);
    }
    if (route && kept && shortcut->is_observed)
        __sync_fetch_and_add(&kept->bytes[direction], bytes);
    count_outcome(OUTCOME_COUNT + direction);
    return TCX_REDIRECT;
}
