#!/bin/bash
# 100 new pods each get an answer to their first and only query: on each node, 25 locally and 25 from the other.
. tests/cluster/proof/lib.sh
. tests/cluster/proof/resolvers.sh
. tests/cluster/proof/first-queries.sh

# serve_from NODE: narrows the Service to that node's resolver, or widens it again with `null`.
serve_from() {
    kubectl -n dns patch service resolver --type merge --patch "spec: {selector: {node: $1}}"
}

for host in "${nodes[@]}"; do
    resolver=$(resolver_on "$host")
    kubectl -n dns label pod "$resolver" "node=$host"
    serve_from "$host"
    for node in "${nodes[@]}"; do
        for address in "$dns4" "$dns6"; do
            eventually is "\"$resolver\"" inside "import-$node" dig "@$address" "${who[@]}"
        done
    done

    count_arrivals "$host"
    is "$(printf "%s: 25 \"$resolver\"\n" "${nodes[@]}")" first_queries "first-to-$host" 25
    is 50 arrivals "$host"
done

serve_from null
for node in "${nodes[@]}"; do
    for address in "$dns4" "$dns6"; do
        eventually is "\"$(resolver_on "$node")\"" inside "import-$node" dig "@$address" "${who[@]}"
    done
done
# An init container's first query is answered too.
sandbox early ptp early "sh, -c, 'exec dig @$dns4 ${who[*]} >/results/answer 2>&1'" |
    sed 's/^  containers:/& [{name: main, image: "tools:lab", command: ["true"]}]\n  initContainers:/' |
    kubectl create -f -
eventually is "\"$(resolver_on ptp)\"" cat /lab/results/early/answer
kubectl -n sandboxes delete pod early --wait=false

eventually is "" kubectl -n sandboxes get pods --selector job!=import --output name
