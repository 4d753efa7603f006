/* Counts the flows of each consumer and of each tenant. An account stands for both. */
#pragma once

#include "maps.h"

/* The count of an entry that is being deleted. */
#define COUNT_CLOSED (1ull << 62)
/* Under this key, which is no tenant's, `tenants` counts those that have flows. */
#define ALL_TENANTS 0xffffffff

static __always_inline __u32 count_in(void *counts, __u32 key) {
    __u64 *count = bpf_map_lookup_elem(counts, &key);
    return count && *count < COUNT_CLOSED ? *count : 0;
}

/* Returns whether it was zero. */
static __always_inline bool raise_count(void *counts, __u32 key) {
    for (int attempt = 0; attempt < 4; attempt++) {
        __u64 one = 1, *count = bpf_map_lookup_elem(counts, &key);
        if (count && __sync_fetch_and_add(count, 1) < COUNT_CLOSED)
            return false;
        if (!count && !bpf_map_update_elem(counts, &key, &one, BPF_NOEXIST))
            return true;
    }
    return false;
}

/* Returns whether it has reached zero. */
static __always_inline bool lower_count(void *counts, __u32 key) {
    __u64 *count = bpf_map_lookup_elem(counts, &key);
    return count && __sync_fetch_and_add(count, -1) == 1 &&
           !__sync_val_compare_and_swap(count, 0, COUNT_CLOSED) &&
           !bpf_map_delete_elem(counts, &key);
}

static __always_inline __u32 tenant_of(__u32 account) {
    return account >> ACCOUNT_CONSUMER_BITS;
}

static __always_inline __u32 flows_of(__u32 account) {
    return count_in(&accounts, account);
}

/* The flows of the account's tenant. Those that the last release opened have none. */
static __always_inline __u32 weight_of(__u32 account) {
    return count_in(&tenants, tenant_of(account)) ?: flows_of(account);
}

__noinline int count_flow(__u32 account) {
    struct ring *totals = only_entry(&ring);
    if (totals)
        __sync_fetch_and_add(&totals->flows, 1);
    raise_count(&accounts, account);
    return raise_count(&tenants, tenant_of(account)) && raise_count(&tenants, ALL_TENANTS);
}

static __always_inline void discount_flow(__u32 account) {
    struct ring *totals = only_entry(&ring);
    if (totals)
        __sync_fetch_and_add(&totals->flows, -1);
    lower_count(&accounts, account);
    if (lower_count(&tenants, tenant_of(account)))
        lower_count(&tenants, ALL_TENANTS);
}
