#!/bin/bash
# The kustomize folders install an agent for attachments and the lookup server. It restarts with no loss, and uninstalls.
. tests/cluster/proof/lib.sh
. tests/cluster/proof/accounts.sh
. tests/cluster/proof/agents.sh
. tests/cluster/proof/resolvers.sh

frontend=198.18.0.53
query=(dig "@$frontend" hello.internal +short +tries=1)

# publish NAMESPACE POD VPC LABEL: does a platform's part, for a pod on the node `ptp`.
publish() {
    local address interface
    address=$(kubectl -n "$1" get pod "$2" --output 'jsonpath={.status.podIP}')
    interface=$(on-node ptp ip -oneline route get "$address" | awk '{ print $3 }')
    kubectl -n "$1" create -f - <<END
apiVersion: galactic.datumapis.com/v1alpha1
kind: VPC
metadata: {name: $3}
spec: {}
---
apiVersion: galactic.datumapis.com/v1alpha1
kind: VPCAttachment
metadata: {name: $2, labels: {$4}}
spec: {vpc: {name: $3}, interface: {name: eth0, addresses: [$address/32]}}
END
    kubectl -n "$1" patch vpc "$3" --subresource status --type merge --patch "status: {vpc: $3}"
    kubectl -n "$1" patch vpcattachment "$2" --subresource status --type merge --patch "
status:
  {observedGeneration: 1, node: ptp, vpc: $3, vpcAttachment: a, hostInterface: $interface, conditions: [
    {type: Ready, status: 'True', reason: Published}, {type: Programmed, status: 'True', reason: Published}]}"
}

has_answers() {
    (($(wc -l </lab/results/import-ptp/answers) >= $1))
}

step install.md kustomize-attachments
publish dns "$(resolver_on ptp)" services 'resolver-pool: shared'
publish sandboxes import-ptp tenant 'dns: private'
config/samples/grant-dns.sh sandboxes tenant "$(field dns ptp app=resolver .status.podIP)" "$frontend"
agent ptp wait sandboxes/dns-udp --timeout "${patience}s"
is 192.0.2.1 inside import-ptp "${query[@]}"

# The operator's role covers the platform's kinds too. One of its two bindings went with the namespace.
kubectl apply -k config/operator
kubectl delete clusterrolebinding serviceroute-operators
step troubleshooting.md grant
eventually as operator serviceroute wait sandboxes/dns-udp
matches 'sandboxes/dns-udp' as operator serviceroute plan -n sandboxes
matches 'sandboxes/import-ptp' as operator serviceroute routes --node ptp

inside import-ptp sh -c "until [ -e /results/stop ]; do ${query[*]}; sleep 0.05; done >/results/answers 2>&1" &
asking=$!
eventually has_answers 5
replacing_agents step install.md restart
eventually has_answers $(($(wc -l </lab/results/import-ptp/answers) + 5))
touch /lab/results/import-ptp/stop
wait "$asking"
is 192.0.2.1 sort -u /lab/results/import-ptp/answers

# The lookup server is an ordinary pod, and needs the API server.
firewall open
has "$(step lookup.md deploy)" '"kind":"Service".*"name":"kubernetes"'

removing_traces step install.md kustomize-uninstall
fails_with 'no servers could be reached' inside import-ptp "${query[@]}" +time=1
has "$(kubectl get svcroute --all-namespaces)" dns-udp
