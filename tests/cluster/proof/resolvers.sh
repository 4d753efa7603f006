# shellcheck shell=bash disable=SC2034,SC2154
# What the resolvers of config/samples/pods are called, and what reaches them.

# A resolver answers this with its pod's name.
who=(+short +tries=1 +time=5 -c CH -t TXT -q id.server)

resolver_on() {
    field dns "$1" app=resolver .metadata.name
}

# resolver_nft NODE ARGUMENT...: runs nft in the network namespace of that node's resolver.
resolver_nft() {
    local id pid ctr=(on-node "$1" ctr --namespace k8s.io)
    id=$(field dns "$1" app=resolver '.status.containerStatuses[0].containerID')
    pid=$("${ctr[@]}" tasks list | awk -v id="${id##*/}" '$1 == id { print $2 }')
    nsenter --target "$pid" --net nft "${@:2}"
}

# Counts from zero the datagrams that arrive at a node's resolver, valid or not.
count_arrivals() {
    resolver_nft "$1" -f - <<END
add table inet arrivals
delete table inet arrivals
table inet arrivals {
    counter queries {}
    chain arriving {
        type filter hook prerouting priority 0
        udp dport 53 counter name queries
    }
}
END
}

arrivals() {
    resolver_nft "$1" list counter inet arrivals queries | awk '$1 == "packets" { print $2 }'
}
