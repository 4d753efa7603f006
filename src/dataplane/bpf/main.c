/* The two programs: one for workloads' interfaces and one for the fabric's. */
#include "match.h"

/* No GPL-only helper is used. */
char LICENSE[] SEC("license") = "Apache-2.0";
/* Lets a test tell, without a compiler, that the committed object was built from these sources. */
char SOURCES[] SEC("sources") = SOURCES_SHA256;

static __always_inline enum outcome handle(struct __sk_buff *skb, struct trip *trip) {
    enum direction direction = TO_PRODUCER;
    enum outcome outcome = OUTCOME_PASSED;
    trip->now = bpf_ktime_get_boot_ns();
    if (trip->header.piece == LATER_FRAGMENT) {
        outcome = match_later_fragment(trip, &direction);
    } else if (is_icmp_error(&trip->header)) {
        outcome = match_icmp_error(skb, trip, &direction);
    } else if (has_ports(&trip->header)) {
        outcome = match_reply(trip);
        if (outcome == OUTCOME_PASSED)
            outcome = match_request(skb, trip);
        else
            direction = TO_CONSUMER;
    }
    if (outcome == OUTCOME_PASSED)
        return check_guards(trip);
    return outcome == CONTINUE ? deliver(skb, trip, direction) : outcome;
}

static __always_inline int finish(const struct trip *trip, enum outcome outcome) {
    __u32 index = outcome;
    __u64 *total = bpf_map_lookup_elem(&outcomes, &index);
    if (total)
        *total += 1;
    if (outcome == OUTCOME_PASSED)
        return TCX_NEXT;

    struct counters *route = bpf_map_lookup_elem(&counters, &trip->route.id);
    if (route && outcome == OUTCOME_REQUEST)
        __sync_fetch_and_add(&route->requests, 1);
    else if (route && outcome == OUTCOME_REPLY)
        __sync_fetch_and_add(&route->replies, 1);
    else if (route)
        __sync_fetch_and_add(&route->drops, 1);
    bool was_sent =
        outcome == OUTCOME_REQUEST || outcome == OUTCOME_REPLY || outcome == OUTCOME_TOO_BIG;
    return was_sent ? TCX_REDIRECT : TCX_DROP;
}

/* NULL unless the packet is IP. */
static __always_inline struct trip *start(struct __sk_buff *skb) {
    __u32 zero = 0;
    struct trip *trip = bpf_map_lookup_elem(&trips, &zero);
    if (!trip || !read_packet(skb, &trip->header))
        return NULL;
    trip->route.id = 0;
    return trip;
}

SEC("classifier")
int from_workload(struct __sk_buff *skb) {
    if (hides_behind_tags(skb))
        return TCX_DROP;
    __u32 ifindex = skb->ifindex;
    struct interface *interface = bpf_map_lookup_elem(&interfaces, &ifindex);
    struct trip *trip = start(skb);
    if (!interface || !trip)
        return TCX_NEXT;
    trip->from = interface->id;
    /* The node might forward it onto the fabric, where it would be believed. */
    if (is_wrapped(&trip->header))
        return finish(trip, OUTCOME_BAD_GRANT);
    return finish(trip, handle(skb, trip));
}

SEC("classifier")
int from_fabric(struct __sk_buff *skb) {
    struct trip *trip = start(skb);
    if (!trip || !is_wrapped(&trip->header))
        return TCX_NEXT;
    if (unwrap(skb, trip) || !read_packet(skb, &trip->header))
        return finish(trip, OUTCOME_BAD_GRANT);
    return finish(trip, handle(skb, trip));
}
