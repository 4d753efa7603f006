/* The maps. Their keys and values are in layout.h. */
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "layout.h"

/* A tcx program's verdicts, which older headers lack. */
#define TCX_NEXT (-1)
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
SPARSE_MAP(interfaces, __u32, struct interface, MAX_INTERFACES);
SPARSE_MAP(routes, struct route_key, struct route, 1);
SPARSE_MAP(guards, struct guard, __u8, 1);
SPARSE_MAP(counters, __u64, struct counters, 1);
/* From an interface's ID to its ifindex. The kernel itself deletes the entry of a device that goes,
 * so nothing is ever sent to a later device with the same ifindex, even with the agent dead. */
MAP(devices, DEVMAP_HASH, __u32, __u32, MAX_INTERFACES, 0);
/* The ID of the fabric interface to send on. */
MAP(uplink, ARRAY, __u32, __u32, 1, 0);

/* Written by the programs. These three are not LRU maps, where one consumer's flood would evict
 * the others' connections. */
SPARSE_MAP(flows, struct flow_key, struct flow, MAX_FLOWS);
SPARSE_MAP(choices, struct choice_key, struct choice, MAX_FLOWS);
SPARSE_MAP(slots, struct slot_key, struct flow_key, MAX_FLOWS);
/* A datagram's fragments arrive microseconds apart, too soon for a flood to evict its entry. */
MAP(fragments, LRU_HASH, struct fragment_key, struct fragment, MAX_FRAGMENTS, 0);
MAP(outcomes, PERCPU_ARRAY, __u32, __u64, OUTCOME_COUNT, 0);
