/* The programs: five that are attached to interfaces, and three that the agent runs. */
#include "bystander.h"
#include "confine.h"
#include "shortcut.h"
#include "sweep.h"

/* No GPL-only helper is used. */
char LICENSE[] SEC("license") = "Apache-2.0";

/* Lets a test tell, without a compiler, that the committed object was built from these sources. */
char SOURCES[] SEC("sources") = SOURCES_SHA256;

static __always_inline bool is_dormant(void) {
    struct settings *state = only_entry(&settings);
    return !state || state->is_dormant;
}

static __always_inline bool load_interface(const struct __sk_buff *skb, struct packet *packet) {
    __u32 ifindex = skb->ifindex;
    return COPY_ENTRY(&packet->interface, FIND(interfaces, &ifindex));
}

/* Returns the verdict if one of the two quick ways gives it, or else NO_SHORTCUT. */
__noinline int try_quickly(struct __sk_buff *skb) {
    struct glance seen;
    /* A marked one has been here before. */
    if (skb->mark || !glance_at(skb, &seen))
        return NO_SHORTCUT;
    if (!is_bystander(skb) || !is_harmless(&seen))
        return take_shortcut(skb, &seen, NULL);
    skb->mark = VOUCHED_MARK;
    count_outcome(OUTCOME_PASSED);
    return TCX_NEXT;
}

SEC("classifier")
int from_workload(struct __sk_buff *skb) {
    int verdict = try_quickly(skb);
    if (verdict != NO_SHORTCUT)
        return verdict;
    struct packet *packet = start_packet();
    if (!packet)
        return TCX_NEXT;
    packet->epoch = current_epoch();
    if (!load_interface(skb, packet) || is_dormant())
        return TCX_NEXT;
    packet->from = packet->interface.id;
    packet->is_returned = skb->mark == RETURNED_MARK;
    packet->is_behind_header = skb->mark == BEHIND_HEADER_MARK;
    if (packet->is_returned || packet->is_behind_header)
        skb->mark = 0;
    if (hides_behind_tags(skb)) {
        packet->header = (struct header){};
        return finish(OUTCOME_BAD_GRANT);
    }
    __u8 standing = packet->interface.standing;
    if (!read_packet(skb, &packet->header))
        return standing & INTERFACE_CONFINED ? finish(check_other_frame(skb)) : TCX_NEXT;
    enum outcome outcome = standing & INTERFACE_CONFINED ? screen(skb, packet) : CONTINUE;
    if (outcome != CONTINUE)
        return finish(outcome);
    /* The node might forward it onto the fabric, where it would be believed. */
    outcome = is_wrapped(&packet->header) ? OUTCOME_BAD_GRANT : handle(skb, packet);
    if (outcome == OUTCOME_PASSED && standing & (INTERFACE_CONFINED | INTERFACE_RESERVES))
        outcome = check_unrouted(skb);
    if (outcome == OUTCOME_PASSED && poses_as_vxlan(skb, packet))
        outcome = OUTCOME_BAD_SENDER;
    if (outcome == OUTCOME_PASSED && standing & INTERFACE_VOUCHED)
        skb->mark |= VOUCHED_MARK;
    if (packet->is_settled)
        leave_shortcut(skb->ifindex, outcome);
    return finish(outcome);
}

/* It never changes a packet, and stops only those for a reserved port. */
SEC("classifier")
int toward_workload(struct __sk_buff *skb) {
    struct glance seen;
    /* Should it become a producer, the ports of its connections must be known. A datagram's are
     * learnt from the next. */
    if (skb->mark == UNFILTERED_MARK)
        return TCX_PASS;
    if (is_bystander(skb) && glance_at(skb, &seen) && !(seen.tcp_flags & TCP_SYN))
        return TCX_NEXT;
    CURRENT_PACKET(TCX_NEXT);
    const struct header *header = &packet->header;
    __u32 ifindex = skb->ifindex;
    struct interface *interface = FIND(interfaces, &ifindex);
    if (skb->mark == OUR_MARK || !interface || !read_packet(skb, &packet->header))
        return TCX_NEXT;
    if (has_ports(header) && is_own_port(header->port[SOURCE]) && !is_under_way(header)) {
        struct tuple served = tuple_of(header, interface->id, DESTINATION);
        yield_port(&served);
    }
    if (!(interface->standing & (INTERFACE_CONFINED | INTERFACE_RESERVES)) || !start_packet() ||
        !load_interface(skb, packet))
        return TCX_NEXT;
    enum outcome outcome = note_inbound(skb);
    return outcome == OUTCOME_PASSED ? TCX_NEXT : finish(outcome);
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

__noinline int try_arrival_quickly(struct __sk_buff *skb) {
    CURRENT_PACKET(NO_SHORTCUT);
    struct glance seen;
    return !packet->is_returned && glance_at(skb, &seen) ? take_shortcut(skb, &seen, packet)
                                                         : NO_SHORTCUT;
}

static __always_inline int receive(struct __sk_buff *skb, bool is_clear) {
    struct packet *packet = start_packet();
    if (!packet)
        return TCX_DROP;
    packet->epoch = current_epoch();
    packet->header = (struct header){};
    if (!(is_clear ? leave_vxlan(skb, packet) : leave_wireguard(skb, packet)))
        return finish(is_clear ? OUTCOME_BAD_TOKEN : OUTCOME_BAD_SENDER);
    enum outcome outcome = admit(skb, is_clear);
    if (outcome != CONTINUE)
        return finish(outcome);
    int verdict = try_arrival_quickly(skb);
    if (verdict != NO_SHORTCUT)
        return verdict;
    if (!read_packet(skb, &packet->header))
        return finish(OUTCOME_NO_FLOW);
    outcome = packet->is_returned ? take_back(skb) : handle(skb, packet);
    if (packet->is_settled)
        leave_shortcut(skb->ifindex, outcome);
    return finish(outcome);
}

SEC("classifier")
int from_tunnel(struct __sk_buff *skb) {
    return receive(skb, true);
}

SEC("classifier")
int from_wireguard(struct __sk_buff *skb) {
    return receive(skb, false);
}

SEC("classifier")
int ping(struct __sk_buff *skb) {
    struct packet *packet = start_packet();
    if (packet)
        send_ping(skb, packet);
    return TCX_DROP;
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
