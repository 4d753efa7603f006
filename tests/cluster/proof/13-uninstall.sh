#!/bin/bash
# Uninstalling with Helm keeps the CRD and the routes' objects, and leaves nothing on a node.
. tests/cluster/proof/lib.sh
. tests/cluster/proof/agents.sh
. tests/cluster/proof/resolvers.sh

for node in "${nodes[@]}"; do has "$(traces "$node")" '^/sys/class/net/serviceroute0$'; done
removing_traces step install.md uninstall

# The programs are gone too.
for node in "${nodes[@]}"; do
    fails_with 'no servers could be reached' inside "import-$node" dig "@$dns4" "${who[@]}" +time=1
done
is "cache dns store" kubectl get csvcroute --output 'jsonpath={.items[*].metadata.name}'
# The operators' binding is the administrator's own.
eventually is rolebinding.rbac.authorization.k8s.io/serviceroute-operators \
    kubectl -n serviceroute-system get daemonsets,jobs,pods,resourcequotas,roles,rolebindings --output name
is "" kubectl get clusterroles,clusterrolebindings --selector app.kubernetes.io/name=serviceroute --output name
