/* Finds room for a new flow, with no help from the agent.
 *
 * Each flow has a slot on a ring. A hand goes round and reuses the slots of flows that are over,
 * and the ring grows only when it finds none, so a node that serves queries keeps few flows. A
 * table that is full, or a consumer at its quota, displaces a flow instead. */
#pragma once

#include "flow.h"

#define HAND_STEPS 4
#define DISPLACE_ATTEMPTS 64
#define CLAIM_ATTEMPTS 4
#define GROW_ATTEMPTS 32
/* Until the table is full, a consumer keeps this many flows for their whole time, spent or not. */
#define KEPT_FLOWS 256
/* A resolver asks for A and AAAA on one socket. One that sends more may need its producer. */
#define MAX_QUERIES 2
#define NO_SLOT 0xffffffff
#define ANY_FLOW 0x7fffffff

static __always_inline struct slot *slot_at(__u32 index) {
    __u32 number = index / SLOTS_PER_BLOCK;
    struct block *block = bpf_map_lookup_elem(&blocks, &number);
    return block ? &block->slots[index % SLOTS_PER_BLOCK] : NULL;
}

static __always_inline struct slot *lock_slot(__u32 index) {
    struct slot *slot = slot_at(index);
    return slot && !__sync_val_compare_and_swap(&slot->is_locked, 0, 1) ? slot : NULL;
}

static __always_inline void unlock_slot(struct slot *slot) {
    __sync_lock_test_and_set(&slot->is_locked, 0);
}

/* Whether nobody would miss it. A connection whose consumer has gone is not worth a day's wait. */
static __always_inline bool is_over(const struct flow *flow, __u64 now) {
    if (flow->last_seen + FLOW_IDLE_NS > now)
        return false;
    return flow_expiry(flow) <= now ||
           (!is_remote(flow->dialled.hop) && !ifindex_of(flow->dialled.hop));
}

static __always_inline bool is_surplus(const struct flow *flow, __u64 now) {
    bool is_conversation =
        flow->served.protocol == IPPROTO_UDP && flow->packets[TO_PRODUCER] > MAX_QUERIES;
    return is_spent(flow) && !is_conversation && flow->last_seen + SECOND_NS <= now &&
           flows_of(flow->account) > KEPT_FLOWS;
}

/* Empties and locks the slot if its flow is over or surplus, or whatever it is if `is_forced`. */
__noinline int claim_slot(__u32 index, bool is_forced) {
    CURRENT_PACKET(false);
    struct slot *slot = lock_slot(index);
    if (!slot)
        return false;
    struct flow *flow = bpf_map_lookup_elem(&flows, &slot->served);
    if (!flow)
        return true;
    __u64 last_seen = *(volatile __u64 *)&flow->last_seen;
    if ((is_forced || is_over(flow, packet->now) || is_surplus(flow, packet->now)) &&
        forget_flow(flow, last_seen))
        return true;
    unlock_slot(slot);
    return false;
}

/* How good a choice the slot is to displace for packet->flow, or 0 if it is none: spent flows
 * first, then those of the heaviest tenant above `share`, its heaviest consumer's first and
 * connections last.
 */
__noinline int displaceability(__u32 index, __u32 share, bool only_own) {
    CURRENT_PACKET(0);
    struct slot *slot = slot_at(index);
    if (!slot || slot->is_locked)
        return 0;
    struct flow *flow = bpf_map_lookup_elem(&flows, &slot->served);
    if (only_own && (!flow || flow->account != packet->flow.account))
        return 0;
    if (!flow || is_spent(flow) || is_over(flow, packet->now))
        return ANY_FLOW;
    __u32 weight = weight_of(flow->account);
    return weight > share ? (weight + flows_of(flow->account)) * 2 + !is_open_connection(flow) : 0;
}

__noinline int draw_victim(__u32 size, __u32 share, bool only_own) {
    CURRENT_PACKET(NO_SLOT);
    volatile struct victim *best = &packet->victim;
    best->score = 0;
    for (int attempt = 0; attempt < DISPLACE_ATTEMPTS && best->score != ANY_FLOW; attempt++) {
        __u32 index = bpf_get_prandom_u32() % size;
        __u32 score = displaceability(index, share, only_own);
        if (score > best->score) {
            best->index = index;
            best->score = score;
        }
    }
    return best->score ? best->index : NO_SLOT;
}

/* Another CPU may have drawn the same one, or a packet renewed it. */
static __always_inline __u32 displace(__u32 size, __u32 share, bool only_own) {
    for (int attempt = 0; attempt < CLAIM_ATTEMPTS; attempt++) {
        __u32 index = draw_victim(size, share, only_own);
        if (index != NO_SLOT && claim_slot(index, true))
            return index;
    }
    return NO_SLOT;
}

/* A block starts with its slots locked, each for whichever CPU will be given its index. An index is
 * given out only once its block exists, so a want of memory loses no room. */
__noinline int grow(__u32 limit) {
    CURRENT_PACKET(NO_SLOT);
    struct ring *totals = only_entry(&ring);
    for (int attempt = 0; totals && attempt < GROW_ATTEMPTS; attempt++) {
        __u32 index = *(volatile __u32 *)&totals->size, number = index / SLOTS_PER_BLOCK;
        if (index >= limit)
            break;
        if (!slot_at(index)) {
            __builtin_memset(packet->scratch, 1, sizeof(struct block));
            bpf_map_update_elem(&blocks, &number, packet->scratch, BPF_NOEXIST);
        }
        if (slot_at(index) && __sync_val_compare_and_swap(&totals->size, index, index + 1) == index)
            return index;
    }
    return NO_SLOT;
}

/* Returns an empty, locked slot for packet->flow. The last eighth of the table is for tenants
 * within their share, for when the draw finds nobody above it. */
__noinline int make_room(void) {
    CURRENT_PACKET(NO_SLOT);
    struct settings *limits = only_entry(&settings);
    struct ring *totals = only_entry(&ring);
    if (!limits || !totals)
        return NO_SLOT;
    __u32 size = totals->size;
    if (size && flows_of(packet->flow.account) >= limits->max_consumer_flows)
        return displace(size, 0, true);

    for (int step = 0; size && step < HAND_STEPS; step++) {
        __u32 index = totals->hand++ % size;
        if (claim_slot(index, false))
            return index;
    }
    __u32 full = limits->max_flows - limits->max_flows / 8;
    if (size < full)
        return grow(limits->max_flows);
    __u32 own = weight_of(packet->flow.account),
          share = full / (count_in(&tenants, ALL_TENANTS) + !own ?: 1);
    __u32 index = displace(size, share, false);
    return index == NO_SLOT && own <= share ? grow(limits->max_flows) : index;
}
