/* The maps. Their keys and values are in layout.h. */
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "layout.h"

/* A tcx program's verdicts, which older headers lack. */
#define TCX_NEXT (-1)
#define TCX_PASS 0
#define TCX_DROP 2
#define TCX_REDIRECT 7

#define MAP(name, kind, key_type, value_type, size, flags)                                         \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_##kind);                                                         \
        __uint(key_size, sizeof(key_type));                                                        \
        __uint(value_size, sizeof(value_type));                                                    \
        __uint(max_entries, size);                                                                 \
        __uint(map_flags, flags);                                                                  \
        __uint(pinning, LIBBPF_PIN_BY_NAME);                                                       \
    } name SEC(".maps")

/* Takes memory only for the entries that it holds. */
#define SPARSE_MAP(name, key_type, value_type, size)                                               \
    MAP(name, HASH, key_type, value_type, size, BPF_F_NO_PREALLOC)

/* Written by the agent, which also sets the sizes given as 1. */
MAP(settings, ARRAY, __u32, struct settings, 1, 0);
SPARSE_MAP(interfaces, __u32, struct interface, MAX_INTERFACES);
SPARSE_MAP(workloads, __u64, struct workload, MAX_INTERFACES);
SPARSE_MAP(nodes, __u64, struct node, MAX_NODES);
SPARSE_MAP(peers, struct address, struct peer, MAX_NODES);
/* From the first bytes of a node's public key to its address. */
SPARSE_MAP(peer_keys, __u64, struct address, 2 * MAX_NODES);
SPARSE_MAP(routes, struct route_key, struct route, 1);
SPARSE_MAP(guards, struct guard, __u8, 1);
/* A trie takes no memory for entries that it could hold. */
MAP(spans, LPM_TRIE, struct span, struct route_key, 1 << 24, BPF_F_NO_PREALLOC);
/* By route. */
SPARSE_MAP(callers, __u64, struct caller, 1);
/* By an interface's ID. */
SPARSE_MAP(enclosures, __u32, struct enclosure, MAX_ENCLOSURES);
SPARSE_MAP(counters, __u64, struct counters, 1);
SPARSE_MAP(sets, __u64, struct set, MAX_SETS);
SPARSE_MAP(picks, struct pick_key, __u64, MAX_MEMBERS);
SPARSE_MAP(members, struct member_key, struct member, MAX_MEMBERS);
/* From an interface's ID to its ifindex. The kernel itself deletes the entry of a device that goes,
 * so nothing is ever sent to a later device with the same ifindex, even with the agent dead. */
MAP(devices, DEVMAP_HASH, __u32, __u32, MAX_INTERFACES, 0);

/* Written by the programs. The flows are not in LRU maps, where one consumer's flood would evict
 * the others' connections. `flows` is by the served tuple, which `choices` gives for the dialled.
 */
SPARSE_MAP(flows, struct tuple, struct flow, 1);
SPARSE_MAP(choices, struct tuple, struct tuple, 1);
SPARSE_MAP(details, struct tuple, struct details, 1);
SPARSE_MAP(blocks, __u32, struct block, 1);
SPARSE_MAP(accounts, __u32, __u64, MAX_INTERFACES);
SPARSE_MAP(tenants, __u32, __u64, MAX_TENANTS);
MAP(ring, ARRAY, __u32, struct ring, 1, 0);
/* When each limit on a rate will have caught up. Forgetting one allows one more burst. */
MAP(rate_limits, LRU_HASH, __u64, __u64, 4096, 0);
/* Tuples on which a workload has had traffic that is not ours. */
MAP(direct_ports, LRU_HASH, struct tuple, __u8, 8192, 0);
/* By route. The agent deletes an entry with its route. */
SPARSE_MAP(affinities, __u64, struct affinity, 1);
/* The ports at which a producer's socket has been seen from the host. */
MAP(visible_ports, LRU_HASH, struct port_key, __u8, 4096, 0);
MAP(shuns, LRU_HASH, __u64, struct shun, 1024, 0);
/* A datagram's fragments arrive microseconds apart, too soon for a flood to evict its entry. */
MAP(fragments, LRU_HASH, struct fragment_key, struct fragment, MAX_FRAGMENTS, 0);
MAP(outcomes, PERCPU_ARRAY, __u32, __u64, OUTCOME_COUNT, 0);

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 18);
    __uint(pinning, LIBBPF_PIN_BY_NAME);
} events SEC(".maps");

/* The one entry of an array, which is never NULL, though the verifier must be shown that. */
static __always_inline void *only_entry(void *array) {
    __u32 zero = 0;
    return bpf_map_lookup_elem(array, &zero);
}

/* The kernel may hand a replaced entry's memory to another while it is being read. A copy therefore
 * counts only if the key still leads to that memory afterwards. */
#define COPY_ENTRY(copy, map, key)                                                                 \
    ({                                                                                             \
        typeof(copy) entry_ = bpf_map_lookup_elem(map, key), now_ = NULL;                          \
        for (int attempt_ = 0; entry_ && attempt_ < 2; attempt_++) {                               \
            *(copy) = *entry_;                                                                     \
            barrier();                                                                             \
            now_ = bpf_map_lookup_elem(map, key);                                                  \
            if (now_ == entry_)                                                                    \
                break;                                                                             \
            entry_ = now_;                                                                         \
            now_ = NULL;                                                                           \
        }                                                                                          \
        now_ != NULL;                                                                              \
    })
