#!/bin/bash
# The agents and containerd restart under load with no loss, and new pods' first queries are answered afterwards.
# Meanwhile the tunnel changes to a new key.
. tests/cluster/proof/lib.sh
. tests/cluster/proof/agents.sh
. tests/cluster/proof/first-queries.sh
. tests/cluster/proof/resolvers.sh
. tests/cluster/proof/traffic.sh

# nri_connected 0|1
nri_connected() {
    local node
    for node in "${nodes[@]}"; do eventually is "$1" metric "$node" serviceroute_nri_connected; done
}

start_traffic restarts
rotate rotate
replacing_agents step install.md restart
nri_connected 1
more_traffic

before=$(agents)
for node in "${nodes[@]}"; do
    touch "/lab/$node/containerd.held"
    kill "$(<"/lab/$node/containerd.pid")"
done
nri_connected 0
more_traffic
rm /lab/*/containerd.held
nri_connected 1

is "$(for node in "${nodes[@]}"; do echo "$node: 2 \"$(resolver_on "$node")\""; done)" first_queries after-restart 2
# It was the same agents that reconnected.
is "$before" agents
stop_traffic
