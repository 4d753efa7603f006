/* Finds and changes the options of a SYN. */
#pragma once

#include "header.h"

#define MAX_TCP_OPTIONS 12

enum tcp_option {
    OPTION_END = 0,
    OPTION_NOTHING = 1,
    OPTION_SEGMENT_SIZE = 2,
    OPTION_WINDOW_SCALE = 3,
    OPTION_TIMESTAMPS = 8,
    /* Kept for experiments, so that stacks skip it. */
    OPTION_UNKNOWN = 253,
};

/* Returns the option's offset in the frame, or 0. */
static __noinline __u32 find_option(struct __sk_buff *skb, const struct header *header,
                                    enum tcp_option kind) {
    __u32 at = header->transport_offset + TCP_HEADER_LENGTH;
    __u32 end = header->transport_offset + header->transport_length;
    struct {
        __u8 kind, length;
    } option;
    for (int i = 0; i < MAX_TCP_OPTIONS && at + sizeof option <= end; i++) {
        if (bpf_skb_load_bytes(skb, at, &option, sizeof option) || option.kind == OPTION_END)
            break;
        if (option.kind == kind)
            return at + option.length <= end ? at : 0;
        at += option.kind == OPTION_NOTHING ? 1 : option.length;
    }
    return 0;
}

/* At an odd offset, the two bytes count the other way round in the checksum. */
static __always_inline long replace_pair(struct __sk_buff *skb, const struct header *header,
                                         __u32 at, __be16 old, __be16 new) {
    return bpf_skb_store_bytes(skb, at, &new, sizeof new, 0)
               ?: bpf_l4_csum_replace(skb, header->checksum_offset,
                                      at & 1 ? __builtin_bswap16(old) : old,
                                      at & 1 ? __builtin_bswap16(new) : new, sizeof new);
}

/* Has the receiver of a SYN send segments that fit in `mtu`. */
static __always_inline long clamp_segments(struct __sk_buff *skb, const struct header *header,
                                           __u32 mtu) {
    __u16 most = mtu - TCP_HEADER_LENGTH - network_length(header);
    __u32 at = find_option(skb, header, OPTION_SEGMENT_SIZE);
    struct {
        __u8 kind, length;
        __be16 size;
    } option;
    if (!at || bpf_skb_load_bytes(skb, at, &option, sizeof option) ||
        option.length != sizeof option || bpf_ntohs(option.size) <= most)
        return 0;
    return replace_pair(skb, header, at + sizeof option - sizeof option.size, option.size,
                        bpf_htons(most));
}

/* Has the receiver of a SYN skip an option. */
static __always_inline long disable_option(struct __sk_buff *skb, const struct header *header,
                                           enum tcp_option kind) {
    __u32 at = find_option(skb, header, kind);
    __u8 length;
    if (!at || bpf_skb_load_bytes(skb, at + 1, &length, sizeof length))
        return 0;
    return replace_pair(skb, header, at, bpf_htons(kind << 8 | length),
                        bpf_htons(OPTION_UNKNOWN << 8 | length));
}
