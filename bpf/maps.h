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

/* A hash map's buckets take 16 bytes for each entry that it could hold. So this kind starts small,
 * and the agent puts a larger copy in its slot. The programs reach it only through FIND, STORE and
 * DELETE. */
#define GROWING_MAP(name, key_type, value_type)                                                    \
    SPARSE_MAP(name, key_type, value_type, FIRST_CAPACITY) __attribute__((deprecated));            \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);                                                  \
        __uint(key_size, sizeof(__u32));                                                           \
        __uint(value_size, sizeof(__u32));                                                         \
        __uint(max_entries, 1);                                                                    \
        __uint(pinning, LIBBPF_PIN_BY_NAME);                                                       \
        __array(                                                                                   \
            values, struct {                                                                       \
                __uint(type, BPF_MAP_TYPE_HASH);                                                   \
                __uint(key_size, sizeof(key_type));                                                \
                __uint(value_size, sizeof(value_type));                                            \
                __uint(max_entries, 1);                                                            \
                __uint(map_flags, BPF_F_NO_PREALLOC);                                              \
            });                                                                                    \
    } name##_slot SEC(".maps")

/* Written by the agent, which also sets the sizes given as 1. */
MAP(settings, ARRAY, __u32, struct settings, 1, 0);
GROWING_MAP(interfaces, __u32, struct interface);
GROWING_MAP(workloads, __u64, struct workload);
SPARSE_MAP(nodes, __u64, struct node, MAX_NODES);
GROWING_MAP(peers, struct address, struct peer);
/* From the first bytes of a node's public key to its address. */
GROWING_MAP(peer_keys, __u64, struct address);
GROWING_MAP(routes, struct route_key, struct route);
GROWING_MAP(guards, struct guard, __u8);
/* A trie takes no memory for entries that it could hold. */
MAP(spans, LPM_TRIE, struct span, struct route_key, 1 << 24, BPF_F_NO_PREALLOC);
/* By route. */
GROWING_MAP(callers, __u64, struct caller);
/* By an interface's ID. */
GROWING_MAP(enclosures, __u32, struct enclosure);
GROWING_MAP(sets, __u64, struct set);
GROWING_MAP(picks, struct pick_key, __u64);
GROWING_MAP(members, struct member_key, struct member);
/* It changes after anything else that the agent writes. See shortcut.h. */
MAP(epoch, ARRAY, __u32, __u64, 1, 0);
/* At its remainder, the ifindex of each workload whose packets need only be vouched for. */
MAP(bystanders, ARRAY, __u32, __u32, BYSTANDER_PLACES, 0);
/* From an interface's ID to its ifindex. The kernel itself deletes the entry of a device that goes,
 * so nothing is ever sent to a later device with the same ifindex, even with the agent dead. */
MAP(devices, DEVMAP_HASH, __u32, __u32, MAX_INTERFACES, 0);

/* Written by the programs. The flows are not in LRU maps, where one consumer's flood would evict
 * the others' connections. `flows` is by the served tuple, which `choices` gives for the dialled.
 */
SPARSE_MAP(flows, struct tuple, struct flow, 1);
SPARSE_MAP(choices, struct tuple, struct tuple, 1);
GROWING_MAP(details, struct tuple, struct details);
SPARSE_MAP(blocks, __u32, struct block, 1);
SPARSE_MAP(accounts, __u32, __u64, MAX_INTERFACES);
SPARSE_MAP(tenants, __u32, __u64, MAX_TENANTS);
MAP(ring, ARRAY, __u32, struct ring, 1, 0);
/* When each limit on a rate will have caught up. Forgetting one allows one more burst. */
MAP(rate_limits, LRU_HASH, __u64, __u64, 4096, 0);
/* Tuples on which a workload has had traffic that is not ours. */
MAP(direct_ports, LRU_HASH, struct tuple, __u8, 8192, 0);
/* These two are by route. The agent deletes an entry with its route. */
GROWING_MAP(counters, __u64, struct counters);
GROWING_MAP(affinities, __u64, struct affinity);
/* The ports at which a producer's socket has been seen from the host. */
MAP(visible_ports, LRU_HASH, struct port_key, __u8, 1, 0);
MAP(shuns, LRU_HASH, __u64, struct shun, 1024, 0);
/* A datagram's fragments arrive microseconds apart, too soon for a flood to evict its entry. The
 * agent sets its size. */
MAP(fragments, LRU_HASH, struct fragment_key, struct fragment, 1, 0);
/* The nodes that requests have gone to since the agent last looked, and whether a reply has come.
 */
SPARSE_MAP(asked_nodes, __u64, __u8, 4096);
/* The last two count the requests and the replies that took a shortcut. */
MAP(outcomes, PERCPU_ARRAY, __u32, __u64, OUTCOME_COUNT + 2, 0);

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

#define FIND(name, key)                                                                            \
    ({                                                                                             \
        void *map_ = only_entry(&name##_slot);                                                     \
        map_ ? bpf_map_lookup_elem(map_, key) : NULL;                                              \
    })
#define STORE(name, key, value, flags)                                                             \
    ({                                                                                             \
        void *map_ = only_entry(&name##_slot);                                                     \
        map_ ? bpf_map_update_elem(map_, key, value, flags) : -1;                                  \
    })
#define DELETE(name, key)                                                                          \
    ({                                                                                             \
        void *map_ = only_entry(&name##_slot);                                                     \
        map_ ? bpf_map_delete_elem(map_, key) : -1;                                                \
    })

/* The kernel may hand a replaced entry's memory to another while it is being read. A copy therefore
 * counts only if the key still leads to that memory afterwards. */
#define COPY_ENTRY(copy, lookup)                                                                   \
    ({                                                                                             \
        typeof(copy) entry_ = lookup, now_ = NULL;                                                 \
        for (int attempt_ = 0; entry_ && attempt_ < 2; attempt_++) {                               \
            *(copy) = *entry_;                                                                     \
            barrier();                                                                             \
            now_ = lookup;                                                                         \
            if (now_ == entry_)                                                                    \
                break;                                                                             \
            entry_ = now_;                                                                         \
            now_ = NULL;                                                                           \
        }                                                                                          \
        now_ != NULL;                                                                              \
    })
