#!/bin/bash
# A forged source and a forged tunnel packet reach nothing, and the agent counts each.
. tests/cluster/proof/lib.sh
. tests/cluster/proof/resolvers.sh

# dropped NODE OUTCOME
dropped() {
    metric "$1" "serviceroute_packets_total{outcome=\"$2\"}"
}

# The pod other-NODE has the DNS route, but not the cache's. It takes the address of a neighbour that has both.
forge_source() {
    local victim before
    victim=$(kubectl -n sandboxes get pod "import-$1" --output 'jsonpath={.status.podIP}')
    before=$(dropped "$1" bad_source)
    inside "other-$1" ip address add "$victim/32" dev eth0
    fails_with 'no servers could be reached' inside "other-$1" dig -b "$victim" "@$dns4" "${who[@]}" +time=1
    eventually is $((before + 1)) dropped "$1" bad_source

    inside "other-$1" ip route add "$cache/32" via "10.244.${number[$1]}.1" src "$victim"
    is "" inside "other-$1" bash /scripts/reachable.sh "$cache/$cache_port"
    is PONG inside "import-$1" redis-cli -h "$cache" -p "$cache_port" ping
    inside "other-$1" ip address delete "$victim/32" dev eth0
}

# From a pod on that node, to both nodes. Its packets to the other would come masqueraded as its node's.
forge_tunnel_packets() {
    local node before resolver source
    before=$(dropped "$1" bad_sender)
    source=$(kubectl -n sandboxes get pod "import-$1" --output 'jsonpath={.status.podIP}')
    for node in "${nodes[@]}"; do
        resolver=$(field dns "$node" app=resolver .status.podIP)
        inside "other-$1" bash /scripts/forge-tunnel.sh "10.0.0.${number[$node]}" "$tunnel_port" 8 "$source" "$resolver"
    done
    eventually is $((before + 16)) dropped "$1" bad_sender
}

together count_arrivals
together forge_source
together forge_tunnel_packets
for node in "${nodes[@]}"; do
    is 0 arrivals "$node"
    # An honest query from the same pod does arrive.
    is "\"$(resolver_on "$node")\"" inside "other-$node" dig "@$dns4" "${who[@]}"
    is 1 arrivals "$node"
done
kubectl -n sandboxes delete pods --selector job=other --wait=false
