#!/bin/bash
# Helm changes values and upgrades the agents and the CRD, under load with no loss.
# Meanwhile the tunnel changes to a key of our own.
. tests/cluster/proof/lib.sh
. tests/cluster/proof/agents.sh
. tests/cluster/proof/traffic.sh

short_names() {
    kubectl get crd clusterserviceroutes.serviceroute.dev --output 'jsonpath={.spec.names.shortNames[*]}'
}

start_traffic upgrade
rotate own-key
replacing_agents step install.md values

# The next release: a copy of this one, with another image tag and a changed CRD.
mkdir -p /lab/next/config
cp -rL config/chart /lab/next/config
ln -s /repository/docs /lab/next
version=$(sed -n 's/^appVersion: //p' config/chart/Chart.yaml)
for node in "${nodes[@]}"; do
    on-node "$node" ctr --namespace k8s.io images tag "docker.io/library/serviceroute:"{"$version",next}
done
(
    cd /lab/next
    sed -i 's/^appVersion: .*/appVersion: next/' config/chart/Chart.yaml
    sed -i 's/^\( *- \)csvcroute$/&\n\1next/' config/chart/files/crds.yaml
    replacing_agents step install.md upgrade
)
is "csvcroute next" short_names
is "serviceroute:next 1Gi" kubectl -n serviceroute-system get daemonset serviceroute \
    --output 'jsonpath={.spec.template.spec.containers[0].image} {.spec.template.spec.containers[0].resources.limits.memory}'
stop_traffic
