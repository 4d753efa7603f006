#!/bin/bash
# The kustomize overlay for pods serves the routes that Helm left, to pods older than its agents, and uninstalls.
. tests/cluster/proof/lib.sh
. tests/cluster/proof/accounts.sh
. tests/cluster/proof/agents.sh
. tests/cluster/proof/resolvers.sh

step install.md kustomize-pods
kubectl apply -k config/operator
for node in "${nodes[@]}"; do
    eventually is 1 metric "$node" serviceroute_nri_connected
    eventually is "\"$(resolver_on "$node")\"" inside "import-$node" dig "@$dns4" "${who[@]}" +time=1
done
eventually as operator serviceroute status
matches '^dns +sandboxes/import-ptp ' as operator serviceroute routes --node ptp

for node in "${nodes[@]}"; do has "$(traces "$node")" '^/sys/class/net/serviceroute0$'; done
removing_traces step install.md kustomize-uninstall
is "" kubectl get clusterroles,clusterrolebindings --selector app.kubernetes.io/name=serviceroute --output name
