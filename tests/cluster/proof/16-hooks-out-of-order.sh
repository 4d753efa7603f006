#!/bin/bash
# The chart's uninstall cleans the nodes even if its hooks start backwards, while the agents still run.
# Argo CD ignores their weights.
. tests/cluster/proof/lib.sh
. tests/cluster/proof/agents.sh

namespace=--namespace=serviceroute-system

hook() {
    helm template serviceroute config/chart "$namespace" --kube-version 1.31.0 --show-only "templates/cleanup/$1.yaml" |
        kubectl apply -f -
}

finish() {
    hook rbac
    helm uninstall serviceroute "$namespace" --no-hooks
    kubectl "$namespace" wait --for condition=Complete --timeout "${patience}s" job/serviceroute-cleanup
}

kubectl wait --for delete --timeout "${patience}s" namespace/serviceroute-system
helm install serviceroute config/chart "$namespace" --create-namespace --set crds.pods=false
kubectl "$namespace" rollout status daemonset/serviceroute --timeout "${patience}s"

# The Job has an account but no Role, and the cleanup finds the agents' locks held. Both fail at first.
hook job
hook daemonset
hook quota
kubectl "$namespace" create serviceaccount serviceroute-cleanup
kubectl "$namespace" wait --for 'jsonpath={.status.failed}' --timeout "${patience}s" job/serviceroute-cleanup
for node in "${nodes[@]}"; do
    eventually is Error field serviceroute-system "$node" app.kubernetes.io/component=cleanup \
        '.status.initContainerStatuses[0].lastState.terminated.reason'
done

removing_traces finish
