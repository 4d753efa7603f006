/* Opens a flow: finds it a port at its producer, and enters it in the maps. */
#pragma once

#include "room.h"
#include "route.h"

#define PORT_ATTEMPTS 32
#define OPEN_ATTEMPTS 2
/* Below the ports that Linux, Windows and the BSDs give to clients. */
#define FIRST_OWN_PORT 1024
#define OWN_PORTS (32768 - FIRST_OWN_PORT)

enum tenancy { PORT_TAKEN, PORT_FREE, PORT_ALREADY_OURS };

static __always_inline bool is_own_port(__be16 port) {
    return (__u16)(bpf_ntohs(port) - FIRST_OWN_PORT) < OWN_PORTS;
}

/* Enters packet->flow as it is. */
__noinline int insert_flow(void) {
    CURRENT_PACKET(false);
    struct flow *flow = &packet->flow;
    __u32 index = make_room();
    struct slot *slot = slot_at(index);
    if (!slot)
        return false;
    bool is_in = !bpf_map_update_elem(&flows, &flow->served, flow, BPF_NOEXIST);
    if (is_in) {
        slot->served = flow->served;
        count_flow(flow->account);
    }
    unlock_slot(slot);
    return is_in;
}

/* The hop of another node's consumer changes with that node's address, and its account does not. */
static __always_inline bool is_same_flow(const struct flow *held, const struct flow *flow) {
    struct tuple dialled = flow->dialled;
    if (dialled.hop & held->dialled.hop & TUNNEL_CONSUMER_HOP && held->account == flow->account)
        dialled.hop = held->dialled.hop;
    return held->route == flow->route && held->producer == flow->producer &&
           same_tuple(&held->dialled, &dialled);
}

/* A flow holds its port until it is idle even if its route is gone, so late replies reach no one.
 */
__noinline int tenancy(bool is_shared) {
    CURRENT_PACKET(PORT_TAKEN);
    const struct flow *flow = &packet->flow;
    struct flow *holder = bpf_map_lookup_elem(&flows, &flow->served);
    if (!holder)
        return is_shared && bpf_map_lookup_elem(&direct_ports, &flow->served) ? PORT_TAKEN
                                                                              : PORT_FREE;
    __u64 last_seen = *(volatile __u64 *)&holder->last_seen;
    if (last_seen && is_same_flow(holder, flow)) {
        if (holder->dialled.hop != flow->dialled.hop) {
            forget_choice(holder);
            holder->dialled.hop = flow->dialled.hop;
        }
        return PORT_ALREADY_OURS;
    }
    bool may_go = flow_expiry(holder) <= packet->now ||
                  (holder->account == flow->account && is_spent(holder) &&
                   last_seen + SECOND_NS <= packet->now);
    return may_go && forget_flow(holder, last_seen) ? PORT_FREE : PORT_TAKEN;
}

/* A flow keeps its consumer's port if it can. But where the producer's address has other traffic
 * too, the consumer may use that very port for it, so there the flow moves to a port that clients
 * do not get. The order of attempts is fixed, so that a socket finds the flow that it had before.
 */
__noinline int find_port(bool only_ours) {
    CURRENT_PACKET(PORT_TAKEN);
    struct tuple *served = &packet->flow.served;
    const struct route *route = &packet->route;
    bool is_shared = is_remote(served->hop)
                         ? route->flags & ROUTE_TO_MEMBER
                         : !is_guarded(served->hop, &served->service, GUARD_SERVED);
    const struct tuple *dialled = &packet->flow.dialled;
    __u32 port = bpf_ntohs(dialled->client_port),
          seed = mix(mix_address(packet->flow.account, &served->client), port);
    /* One socket may have thousands of flows to this producer. */
    if (route->flags & ROUTE_IS_PIECE)
        seed = mix(mix_address(seed, &dialled->service), dialled->service_port);
    /* A pod's own node has moved it already, and has told its observers where to. */
    if (is_shared && !(is_tunnelled(dialled->hop) && is_own_port(dialled->client_port)))
        port = FIRST_OWN_PORT + port % 32768 % OWN_PORTS;
    for (int attempt = 0; attempt < PORT_ATTEMPTS; attempt++) {
        served->client_port = bpf_htons(port);
        enum tenancy found = tenancy(is_shared);
        if (found == PORT_ALREADY_OURS || (found == PORT_FREE && !only_ours))
            return found;
        port =
            FIRST_OWN_PORT + mix(seed, attempt) % (is_shared ? OWN_PORTS : 65536 - FIRST_OWN_PORT);
    }
    return PORT_TAKEN;
}

/* A socket's new connection reuses the flow of its last. */
__noinline int begin_details(bool is_new) {
    CURRENT_PACKET(0);
    struct details fresh = {.opened = packet->now, .consumer = packet->route.consumer};
    struct details *kept = FIND(details, &packet->flow.served);
    if (kept && is_new && !packet->has_opened)
        tell_of_end(&packet->flow, kept, packet->now);
    if (kept && !is_new)
        return 0;
    return STORE(details, &packet->flow.served, &fresh, BPF_ANY);
}

/* Opens a flow to the producer that was picked, or returns to the one that the socket had with it.
 */
__noinline int open_flow(bool is_new) {
    CURRENT_PACKET(OUTCOME_FAILED);
    const struct route *route = &packet->route;
    struct flow *flow = &packet->flow;
    __builtin_memset(&flow->return_to, 0, sizeof *flow - offsetof(struct flow, return_to));
    flow->route = rule_of(route);
    flow->last_seen = packet->now;
    flow->account = account_of(route);
    /* Awaiting an answer from the start, so that nothing takes it for spent. */
    flow->packets[TO_PRODUCER] = 1;

    if (is_new && route->rate && !is_within_rate(route->bucket, route->rate, packet->now))
        return OUTCOME_RATE_LIMITED;
    /* A connection that is under way may have a port further on than one that has come free since.
     */
    enum tenancy found = is_under_way(&packet->header) ? find_port(true) : PORT_TAKEN;
    /* Another CPU may enter this very flow first, or give its port to another. */
    for (int attempt = 0; attempt < OPEN_ATTEMPTS && found != PORT_ALREADY_OURS; attempt++) {
        found = find_port(false);
        packet->has_opened = found == PORT_FREE && insert_flow();
        if (packet->has_opened || found == PORT_TAKEN)
            break;
    }
    if (!packet->has_opened && found != PORT_ALREADY_OURS)
        return OUTCOME_FLOWS_FULL;
    bool is_fresh = packet->has_opened || is_syn(&packet->header);
    if (is_fresh && !is_remote(flow->dialled.hop) &&
        (route->flags & ROUTE_NAMES_CALLER || is_observed()))
        begin_details(is_new);
    struct tuple *chosen = bpf_map_lookup_elem(&choices, &flow->dialled);
    if (chosen && same_tuple(chosen, &flow->served))
        return CONTINUE;
    struct flow *former = chosen ? bpf_map_lookup_elem(&flows, chosen) : NULL;
    if (former && !is_remote(former->dialled.hop | former->served.hop))
        *is_abandoned(former) = true;
    bpf_map_update_elem(&choices, &flow->dialled, &flow->served, chosen ? BPF_ANY : BPF_NOEXIST);
    return CONTINUE;
}

/* Traffic that is not ours is going to a workload from a port that our flows could have. It keeps
 * that port, and a flow that has it moves on with its next packet. One that is in use stays, since
 * the packet's source may be forged. */
static __always_inline void yield_port(const struct tuple *served) {
    __u8 seen = 1;
    if (!bpf_map_lookup_elem(&direct_ports, served))
        bpf_map_update_elem(&direct_ports, served, &seen, BPF_ANY);
    struct flow *flow = bpf_map_lookup_elem(&flows, served);
    if (flow && !is_inbound(flow) && is_spent(flow))
        forget_flow(flow, flow->last_seen);
}
