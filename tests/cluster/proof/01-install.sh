#!/bin/bash
# Helm installs an agent that serves pods, with none of the platform's CRDs.
. tests/cluster/proof/lib.sh

# Every install and uninstall here is under GKE's rule for the agent's priority class.
fails_with 'insufficient quota' kubectl run critical --image tools:lab --dry-run=server \
    --overrides '{"spec": {"priorityClassName": "system-node-critical"}}'

step install.md install
is "ClusterServiceRoute ServiceRouteNode" kubectl get crd --output 'jsonpath={.items[*].spec.names.kind}'
is "${nodes[*]}" kubectl get serviceroutenodes --output 'jsonpath={.items[*].metadata.name}'
kubectl -n serviceroute-system get secret serviceroute-tunnel
for node in "${nodes[@]}"; do
    eventually is 1 metric "$node" serviceroute_nri_connected
done
