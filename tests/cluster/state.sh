#!/bin/bash
# Prints what helps to understand a failed proof.
# shellcheck source=tests/cluster/lib.sh
. /repository/tests/cluster/lib.sh
set +e

kubectl get pods --all-namespaces --output wide --field-selector status.phase!=Succeeded
kubectl get csvcroute
kubectl get events --all-namespaces --field-selector type=Warning | tail -n 15
kubectl -n serviceroute-system logs --selector app.kubernetes.io/name=serviceroute --prefix --tail 25
for node in "${nodes[@]}"; do
    echo "On $node:"
    wget -qO- "http://10.0.0.${number[$node]}:9180/metrics" | grep '^serviceroute_packets_total.* [1-9]'
    { grep -E '^E' "/lab/$node/kubelet.log" | tail -n 3; grep -i nri "/lab/$node/containerd.log" | tail -n 3; } | cut -c -300
done
