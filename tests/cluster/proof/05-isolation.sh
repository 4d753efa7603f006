#!/bin/bash
# A selected pod reaches its route and nothing else. An unselected pod reaches nothing.
. tests/cluster/proof/lib.sh

route=$cache/$cache_port
# The cache by its Service and its pods, the nodes, the API server, and the resolvers' pods.
mapfile -t elsewhere < <(
    kubectl -n data get service cache --output 'jsonpath={.spec.clusterIP}/6379{"\n"}'
    kubectl -n data get pods --output 'jsonpath={range .items[*].status.podIPs[*]}{.ip}/6379{"\n"}{end}'
    kubectl -n dns get pods --output 'jsonpath={range .items[*].status.podIPs[*]}{.ip}/53{"\n"}{end}'
    printf '10.0.0.%s/10250\n' "${number[@]}"
    echo 10.96.0.1/443
)
((${#elsewhere[@]} == 12)) || fail "wanted 12 targets" "${elsewhere[@]}"

reachable() {
    inside "$1" bash /scripts/reachable.sh "${@:2}"
}

# Without the firewall each target answers, so its silence later means something.
all_is_in_reach() {
    eventually is "$(printf '%s\n' "${elsewhere[@]}" | sort)" reachable "import-$1" "${elsewhere[@]}"
}

only_the_route_is_in_reach() {
    eventually is "$route" reachable "import-$1" "$route" "$cache/6379" "$store/6379" "${elsewhere[@]}"
    is "" reachable "other-$1" "$route" "${elsewhere[@]}"
}

for node in "${nodes[@]}"; do sandbox "other-$node" "$node" other "sleep, infinity"; done | kubectl create -f -
kubectl -n sandboxes wait --for condition=Ready --timeout "${patience}s" pods --selector job=other
firewall open
together all_is_in_reach
firewall deny
together only_the_route_is_in_reach
has "$(agent bridge explain pod/other-bridge -n sandboxes)" 'cache .*job=import'
