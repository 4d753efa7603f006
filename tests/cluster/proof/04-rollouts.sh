#!/bin/bash
# The resolvers and the cache roll under load, with no lost query, no failed connect and no broken connection.
. tests/cluster/proof/lib.sh
. tests/cluster/proof/resolvers.sh
. tests/cluster/proof/traffic.sh

# servers ready|terminating: the cache's addresses with that condition.
servers() {
    kubectl -n data get endpointslices --output \
        "jsonpath={range .items[*].endpoints[?(@.conditions.$1==true)]}{.addresses[0]}{'\n'}{end}" | sort
}

# lately NODE LOG: who gave its last 20 answers.
lately() {
    log "$1" "$2" | tail -n 20 | sort -u
}

old_servers=$(servers ready)
declare -A old_resolver
for node in "${nodes[@]}"; do old_resolver[$node]=$(resolver_on "$node"); done
start_traffic rollouts

step recipes.md sandboxes-roll
step recipes.md resolver-roll

# The old servers run for as long as the held connections do.
eventually is "$old_servers" servers terminating
for node in "${nodes[@]}"; do eventually is "$(servers ready)" lately "$node" connects; done
more_traffic
for node in "${nodes[@]}"; do eventually is "$old_servers" lately "$node" held; done
stop_traffic
eventually is "" servers terminating

for node in "${nodes[@]}"; do
    new=$(resolver_on "$node")
    [[ $new != "${old_resolver[$node]}" ]] || fail "the resolver on $node did not roll"
    for family in dns4 dns6; do
        # Its own node's resolver, then the other node's while it had none, then its own node's new one.
        has "$(log "$node" "$family" | uniq | xargs)" \
            "^${old_resolver[$node]} (${old_resolver[${other[$node]}]}|$(resolver_on "${other[$node]}")) $new\$"
    done
done
