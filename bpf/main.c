/* The programs: four that are attached to interfaces, and two that the agent runs. */
#include "report.h"
#include "sweep.h"

/* No GPL-only helper is used. */
char LICENSE[] SEC("license") = "Apache-2.0";

/* Lets a test tell, without a compiler, that the committed object was built from these sources. */
char SOURCES[] SEC("sources") = SOURCES_SHA256;

static __always_inline bool is_dormant(void) {
    struct settings *state = only_entry(&settings);
    return !state || state->is_dormant;
}

static __always_inline struct interface *interface_of(const struct __sk_buff *skb) {
    __u32 ifindex = skb->ifindex;
    return bpf_map_lookup_elem(&interfaces, &ifindex);
}

SEC("classifier")
int from_workload(struct __sk_buff *skb) {
    struct interface *interface = interface_of(skb);
    struct packet *packet = start_packet();
    if (!interface || !packet || is_dormant())
        return TCX_NEXT;
    packet->from = interface->id;
    if (hides_behind_tags(skb)) {
        packet->header = (struct header){};
        return finish(OUTCOME_BAD_GRANT);
    }
    if (!read_packet(skb, &packet->header))
        return TCX_NEXT;
    /* The node might forward it onto the fabric, where it would be believed. */
    return finish(is_wrapped(&packet->header) ? OUTCOME_BAD_GRANT : handle(skb, packet));
}

/* It never changes or stops a packet. */
SEC("classifier")
int toward_workload(struct __sk_buff *skb) {
    CURRENT_PACKET(TCX_NEXT);
    const struct header *header = &packet->header;
    if (skb->mark == UNFILTERED_MARK)
        return TCX_PASS;
    if (skb->mark == OUR_MARK || !read_packet(skb, &packet->header) || !has_ports(header) ||
        !is_own_port(header->port[SOURCE]) || (header->protocol == IPPROTO_TCP && !is_syn(header)))
        return TCX_NEXT;
    struct interface *interface = interface_of(skb);
    if (interface) {
        struct tuple served = tuple_of(header, interface->id, DESTINATION);
        yield_port(&served);
    }
    return TCX_NEXT;
}

SEC("classifier")
int from_fabric(struct __sk_buff *skb) {
    struct packet *packet = start_packet();
    if (!packet || is_dormant() || !read_packet(skb, &packet->header))
        return TCX_NEXT;
    bool is_readable = true;
    if (is_wrapped(&packet->header))
        is_readable = !unwrap(skb, packet);
    else if (!translate_fabric_error(skb, packet))
        return TCX_NEXT;
    return finish(is_readable && read_packet(skb, &packet->header) ? handle(skb, packet)
                                                                   : OUTCOME_BAD_GRANT);
}

SEC("classifier")
int from_tunnel(struct __sk_buff *skb) {
    struct settings *state = only_entry(&settings);
    struct packet *packet = start_packet();
    if (!packet || !state)
        return TCX_DROP;
    packet->header = (struct header){};
    enum outcome outcome = admit(skb, packet, state);
    if (outcome == CONTINUE)
        outcome = read_packet(skb, &packet->header) ? handle(skb, packet) : OUTCOME_NO_FLOW;
    return finish(outcome);
}

SEC("classifier")
int sweep(struct __sk_buff *skb) {
    struct packet *packet = start_packet();
    if (packet)
        sweep_next(skb, packet);
    return TCX_DROP;
}

/* The frame's payload is a node's old address, and then its new one. */
SEC("classifier")
int readdress(struct __sk_buff *skb) {
    struct address addresses[2];
    if (!bpf_skb_load_bytes(skb, ETH_HLEN, addresses, sizeof addresses))
        readdress_next(&addresses[0], &addresses[1]);
    return TCX_DROP;
}
