# shellcheck shell=bash disable=SC2154
# What the agents are, and what they keep on the nodes.

# Prints the IDs of their containers.
agents() {
    kubectl -n serviceroute-system get pods --selector app.kubernetes.io/component=agent \
        --output 'jsonpath={range .items[*]}{.status.containerStatuses[0].containerID}{"\n"}{end}'
}

# replacing_agents COMMAND...: it must leave a new agent on each node.
replacing_agents() {
    local before
    before=$(agents)
    "$@"
    is "${#nodes[@]}" grep -cvxF "$before" <(agents)
}

# traces NODE: prints which of the pins' folder, the tunnel's devices and the fence it has.
traces() {
    on-node "$1" find /sys/fs/bpf /sys/class/net -mindepth 1 -maxdepth 1 -name 'serviceroute*'
    on-node "$1" nft list tables | sed -n /serviceroute/p
}

# removing_traces COMMAND...: the nodes must have pins before it, and nothing of ours after it.
removing_traces() {
    local node
    for node in "${nodes[@]}"; do has "$(traces "$node")" '^/sys/fs/bpf/serviceroute$'; done
    "$@"
    for node in "${nodes[@]}"; do is "" traces "$node"; done
}
