# shellcheck shell=bash disable=SC2154
# Load from a sandbox on each node. Its logs are files, which outlast a restart of containerd.

logs=(dns4 dns6 connects held)

# start_traffic NAME
start_traffic() {
    local node
    traffic=$1
    for node in "${nodes[@]}"; do
        sandbox "$traffic-$node" "$node" import "bash, /scripts/traffic.sh, '$dns4', '$dns6', '$cache', '$cache_port'"
    done | kubectl create -f -
    more_traffic
}

# log NODE LOG
log() {
    cat "/lab/results/$traffic-$1/$2" 2>/dev/null || true
}

# has_lines NODE LOG COUNT
has_lines() {
    (($(log "$1" "$2" | wc -l) >= $3))
}

# Waits until every log has 20 more lines.
more_traffic() {
    local node name
    local -A wanted
    for node in "${nodes[@]}"; do
        for name in "${logs[@]}"; do wanted[$node$name]=$(($(log "$node" "$name" | wc -l) + 20)); done
    done
    for node in "${nodes[@]}"; do
        for name in "${logs[@]}"; do eventually has_lines "$node" "$name" "${wanted[$node$name]}"; done
    done
    nothing_failed
}

nothing_failed() {
    local node name
    local -A good=([dns4]='^"resolver-.*"$' [dns6]='^"resolver-.*"$' [connects]='^10\.244\.' [held]='^10\.244\.')
    for node in "${nodes[@]}"; do
        for name in "${logs[@]}"; do
            ! log "$node" "$name" | grep -Env "${good[$name]}" || fail "$name from $node had the errors above"
        done
    done
}

tunnel_key() {
    kubectl -n serviceroute-system get secret serviceroute-tunnel --output 'jsonpath={.data.key}'
}

# rotate STEP: changes the tunnel's key by that step of install.md. The traffic then goes on until the new one is in use.
rotate() {
    local old
    old=$(tunnel_key)
    step install.md "$1"
    eventually tunnel_key
    [[ $(tunnel_key) != "$old" ]] || fail "$1 left the key as it was"
    traffic_ends=$((SECONDS + 18))
}

stop_traffic() {
    local node name
    while ((SECONDS < ${traffic_ends-0})); do sleep 1; done
    more_traffic
    for node in "${nodes[@]}"; do touch "/lab/results/$traffic-$node/stop"; done
    for node in "${nodes[@]}"; do
        eventually test -s "/lab/results/$traffic-$node/resent-syns"
        # TCP would otherwise hide a lost first packet.
        is 0 log "$node" resent-syns
        for name in "${logs[@]}"; do echo "$node, $name: $(log "$node" "$name" | wc -l)"; done
    done
    nothing_failed
}
