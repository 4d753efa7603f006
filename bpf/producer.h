/* Picks a producer for a new flow, and checks that an open flow may keep the one it has. */
#pragma once

#include "flow.h"
#include "shun.h"

#define PICK_ATTEMPTS 16
/* A prime, so that the attempts visit different members, and not only neighbours. */
#define PICK_STRIDE 16411

enum reachability {
    OUT_OF_REACH,
    /* Its node is silent or cannot deliver, or its port is closed, so any other producer is better.
     */
    DOUBTFUL,
    IN_REACH,
};

/* Copied and checked for the same reason as a route. */
static __always_inline bool load_workload(struct packet *packet, __u64 id) {
    volatile struct workload *workload = FIND(workloads, &id);
    if (!workload)
        return false;
    packet->workload = *(struct workload *)workload;
    barrier();
    return workload->id == id;
}

static __always_inline bool load_own_sid(struct packet *packet, __u64 id) {
    packet->own_sid = load_workload(packet, id) ? packet->workload.sid : (struct address){};
    return !is_unspecified(&packet->own_sid) && !is_unspecified(&packet->peer);
}

static __always_inline bool load_member(struct packet *packet, __u64 set, __u64 workload) {
    struct member_key key = {.set = set, .workload = workload};
    if (set && COPY_ENTRY(&packet->member, FIND(members, &key)))
        return true;
    packet->member = (struct member){};
    return !set;
}

/* The hop of the producer in packet->member as it is now, or 0. It also sets up the way there.
 * `grant` is the hop if that way is the fabric. */
__noinline long reach(__u64 producer, __u64 grant) {
    CURRENT_PACKET(0);
    if (!packet->member.node) {
        if (!load_workload(packet, producer) || !ifindex_of(packet->workload.interface))
            return 0;
        packet->own_sid = packet->workload.sid;
        packet->peer = packet->route.consumer_sid;
        return packet->workload.interface;
    }
    if (grant & FABRIC_HOP) {
        packet->peer = packet->member.address;
        return load_own_sid(packet, packet->route.consumer) ? grant : 0;
    }
    if (!COPY_ENTRY(&packet->node, bpf_map_lookup_elem(&nodes, &packet->member.node)))
        return 0;
    packet->peer = packet->node.address;
    return TUNNEL_PRODUCER_HOP | producer;
}

/* Whether the producer of packet->flow may keep it, and is where it was. A pod keeps its flows for
 * as long as it is there, and an attachment only while it belongs to the pool. */
static __always_inline bool keep_producer(struct packet *packet) {
    struct flow *flow = &packet->flow;
    __u64 hop = flow->served.hop;
    if (!load_member(packet, packet->route.pool, flow->producer)) {
        if (!(packet->route.flags & ROUTE_TO_MEMBER))
            return false;
        packet->member.node = is_remote(hop) ? *producers_node(flow) : 0;
    }
    return (__u64)reach(flow->producer, hop) == hop;
}

/* The state of the producer's socket that a packet from this port would reach, or 0. */
static __always_inline int socket_state(struct __sk_buff *skb, const struct tuple *served,
                                        __u32 namespace, __be16 client_port) {
    bool is_ipv4 = is_ipv4_mapped(&served->service);
    struct bpf_sock_tuple tuple = {};
    __u32 size = is_ipv4 ? sizeof tuple.ipv4 : sizeof tuple.ipv6;
    if (is_ipv4) {
        tuple.ipv4.saddr = served->client.words[3];
        tuple.ipv4.daddr = served->service.words[3];
        tuple.ipv4.sport = client_port;
        tuple.ipv4.dport = served->service_port;
    } else {
        __builtin_memcpy(tuple.ipv6.saddr, &served->client, sizeof tuple.ipv6.saddr);
        __builtin_memcpy(tuple.ipv6.daddr, &served->service, sizeof tuple.ipv6.daddr);
        tuple.ipv6.sport = client_port;
        tuple.ipv6.dport = served->service_port;
    }
    bool is_tcp = served->protocol == IPPROTO_TCP;
    struct bpf_sock *socket = is_tcp ? bpf_skc_lookup_tcp(skb, &tuple, size, namespace, 0)
                                     : bpf_sk_lookup_udp(skb, &tuple, size, namespace, 0);
    if (!socket)
        return 0;
    __u32 state = is_tcp ? socket->state : BPF_TCP_CLOSE;
    bpf_sk_release(socket);
    return state;
}

/* Kubernetes takes a second or more to notice that a server has crashed, and the socket table none.
 * But a socket in a VM or a user-space stack is never in that table, so only one that was can be
 * missed. */
__noinline int has_crashed(struct __sk_buff *skb) {
    CURRENT_PACKET(false);
    struct port_key port = {
        .interface = packet->workload.interface,
        .port = packet->flow.served.service_port,
        .protocol = packet->flow.dialled.protocol,
        .is_ipv4 = packet->header.is_ipv4,
    };
    __u8 seen = 1;
    bool was_visible = bpf_map_lookup_elem(&visible_ports, &port);
    const struct tuple *served = &packet->flow.served;
    /* A UDP server may have a socket for each client. A new connection needs a listener. */
    packet->has_seen_socket =
        socket_state(skb, served, packet->workload.namespace,
                     served->protocol == IPPROTO_UDP ? served->client_port : 0);
    if (!packet->has_seen_socket)
        return was_visible;
    if (!was_visible)
        bpf_map_update_elem(&visible_ports, &port, &seen, BPF_ANY);
    return false;
}

/* Of the producer that was last reached. */
__noinline int is_doubtful(struct __sk_buff *skb) {
    CURRENT_PACKET(false);
    if (!(packet->route.flags & ROUTE_TO_MEMBER))
        return false;
    if (!packet->member.node)
        return has_crashed(skb);
    return packet->node.silent_until > packet->now || why_shunned(packet);
}

/* Makes this the producer of packet->flow. */
static __always_inline bool choose(struct packet *packet, __u64 set, __u64 producer) {
    struct flow *flow = &packet->flow;
    flow->producer = producer;
    flow->served = flow->dialled;
    flow->served.hop =
        load_member(packet, set, producer) ? reach(producer, packet->route.grant) : 0;
    flow->served.service = packet->route.service;
    if (packet->route.flags & ROUTE_TO_MEMBER) {
        flow->served.service = packet->member.address;
        flow->served.service_port = packet->member.port;
    }
    /* An answer to its own address would never leave the workload. */
    if (flow->served.hop == flow->dialled.hop)
        flow->served.client = flow->dialled.service;
    return flow->served.hop;
}

__noinline int try_pick(struct __sk_buff *skb, __u32 rank, __u32 index) {
    CURRENT_PACKET(OUT_OF_REACH);
    struct pick_key key = {.set = packet->route.picks, .rank = rank, .index = index};
    __u64 *producer = FIND(picks, &key);
    if (!producer || !choose(packet, key.set, *producer))
        return OUT_OF_REACH;
    return is_doubtful(skb) ? DOUBTFUL : IN_REACH;
}

/* Leaves the first member of the best reachability in packet->flow, and returns that reachability.
 */
__noinline int pick_in_rank(struct __sk_buff *skb, __u32 rank, __u32 count, __u32 seed) {
    __u32 doubtful = count;
    for (__u32 i = 0; i < PICK_ATTEMPTS && i < count; i++) {
        __u32 index = (seed % count + i * PICK_STRIDE) % count;
        enum reachability reachability = try_pick(skb, rank, index);
        if (reachability == IN_REACH)
            return IN_REACH;
        if (reachability == DOUBTFUL && doubtful == count)
            doubtful = index;
    }
    return doubtful == count ? OUT_OF_REACH : try_pick(skb, rank, doubtful);
}

/* Sets the producer and the served tuple of packet->flow. */
__noinline int pick_producer(struct __sk_buff *skb, __u32 seed) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct route *route = &packet->route;
    if (route->producer)
        return choose(packet, route->pool, route->producer) ? CONTINUE : OUTCOME_NO_INTERFACE;

    struct set *set = FIND(sets, &route->picks);
    if (!set)
        return OUTCOME_NO_PRODUCER;
    if (route->flags & ROUTE_PICKS_EACH_DATAGRAM && packet->flow.dialled.protocol == IPPROTO_UDP)
        seed = bpf_get_prandom_u32();
    enum outcome outcome = OUTCOME_NO_PRODUCER;
    __u64 last_resort = 0;
#pragma unroll
    for (__u32 rank = 0; rank < RANKS; rank++) {
        if (!set->counts[rank])
            continue;
        enum reachability reachability = pick_in_rank(skb, rank, set->counts[rank], seed);
        if (reachability == IN_REACH)
            return CONTINUE;
        if (reachability == DOUBTFUL && !last_resort)
            last_resort = packet->flow.producer;
        /* A producer is on its way, so the client is left to try again. */
        outcome = OUTCOME_NO_INTERFACE;
    }
    return last_resort && choose(packet, route->picks, last_resort) ? CONTINUE : outcome;
}

/* Ready producers of the ranks below this are all wanted, however the route's locality orders them.
 */
#define FIRST_FALLBACK_RANK 2

/* Whether the member that was last loaded may have new flows. */
static __always_inline bool is_wanted(const struct packet *packet) {
    struct set *set = FIND(sets, &packet->route.picks);
    __u32 rank = packet->member.rank;
    if (!set || rank >= RANKS)
        return false;
#pragma unroll
    for (__u32 better = 0; better < RANKS; better++) {
        if (rank >= FIRST_FALLBACK_RANK && better < rank && set->counts[better])
            return false;
    }
    return true;
}

/* Whether a UDP socket's next datagram goes where its last did. A pod keeps it while it serves at
 * that address and port. An attachment is picked anew, since the datagram may be another query. */
static __always_inline bool is_still_usable(struct __sk_buff *skb, const struct packet *packet) {
    const struct tuple *served = &packet->flow.served;
    const struct member *member = &packet->member;
    if (!(packet->route.flags & ROUTE_TO_MEMBER))
        return packet->route.producer == packet->flow.producer;
    /* Where sockets cannot be told apart, this is most likely a new one with an old port. */
    bool seems_new = packet->flow.packets[TO_PRODUCER] == 1 && is_spent(&packet->flow);
    return member->is_serving && (!seems_new || is_wanted(packet)) &&
           member->port == served->service_port &&
           same_address(&member->address, &served->service) && !is_doubtful(skb);
}
