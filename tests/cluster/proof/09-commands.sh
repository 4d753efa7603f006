#!/bin/bash
# Each command works in an agent's pod, and from outside under the operator's role. A tenant's account is refused.
. tests/cluster/proof/lib.sh
. tests/cluster/proof/accounts.sh

# trial NAME: prints a second route to the cache.
trial() {
    cat <<END
apiVersion: serviceroute.dev/v1alpha1
kind: ClusterServiceRoute
metadata: {name: $1}
spec:
  from: {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: sandboxes}}}
  addresses: [198.18.0.30]
  to: {service: {namespace: data, name: cache}}
END
}

# every_command NODE SERVICEROUTE...: asks about that node's sandbox.
every_command() {
    local node=$1 pod=import-$1 run=("${@:2}")
    has "$("${run[@]}" status)" '^bridge +running .* connected +ok ' '^ptp +running .* connected +ok ' '^Nothing is wrong'
    matches "^cache +$node +sandboxes/$pod " "${run[@]}" plan --strict
    matches "^cache +$cache:$cache_port/tcp +data/cache" "${run[@]}" explain "pod/$pod" -n sandboxes
    matches "^cache +sandboxes/$pod .* yes$" "${run[@]}" routes --pod "sandboxes/$pod"
    matches "^cache +sandboxes/$pod .* yes$" "${run[@]}" routes --node "$node"
    matches "opened +sandboxes/$pod .* -> $cache:$cache_port/tcp data/cache-.* route cache$" \
        hearing "$pod" "$cache_port" "${run[@]}" observe --pod "sandboxes/$pod" --count 1
    matches "\"reason\":\"not_allowed\".*\"consumer\":\"sandboxes/$pod\"" \
        hearing "$pod" 22 "${run[@]}" observe --node "$node" --drops --count 1 -o json

    trial trial | fails_with "^\+ +trial +$node +sandboxes/$pod " "${run[@]}" diff -f -
    # Each wait's answer is true at once, with no second try.
    trial trial | kubectl create -f -
    matches '^trial is installed on every node' "${run[@]}" wait csvcroute/trial --require-routes
    "${run[@]}" wait "pod/$pod" -n sandboxes --require-routes
    is PONG inside "$pod" redis-cli -h 198.18.0.30 ping
    kubectl delete csvcroute trial
    matches '^trial is withdrawn on every node' "${run[@]}" wait csvcroute/trial --for delete
    is "" inside "$pod" bash /scripts/reachable.sh 198.18.0.30/6379
}

fails_with 'ClusterServiceRoute: forbidden' as operator serviceroute status
step troubleshooting.md grant
eventually as operator serviceroute status
every_command ptp as operator serviceroute

on_bridge=$(field serviceroute-system bridge app.kubernetes.io/component=agent .metadata.name)
in_image() {
    local input=()
    [[ $1 != diff ]] || input=(--stdin)
    kubectl -n serviceroute-system exec "${input[@]}" "$on_bridge" -- serviceroute "$@"
}
every_command bridge in_image
fails_with 'pods/portforward' in_image routes --node ptp
matches '^Nothing is wrong' step troubleshooting.md in-the-image

# The operator reads and listens, and nothing more.
for request in 'get secrets' 'create pods --subresource exec' 'patch leases' 'create clusterserviceroutes'; do
    # shellcheck disable=SC2086
    fails_with '^no' as operator kubectl -n serviceroute-system auth can-i $request
done

# The tenant may do anything with the pods of its own namespace, and still sees no flow, not even theirs.
kubectl -n sandboxes create role tenant --verb '*' --resource pods,pods/exec,pods/portforward,services
kubectl -n sandboxes create rolebinding tenant --role tenant --user tenant
eventually as tenant kubectl -n sandboxes get pod import-ptp
for command in {observe,routes}\ {--pod\ sandboxes/import-ptp,--node\ ptp} status plan 'explain pod/import-ptp -n sandboxes' \
    'diff -f config/samples/pods/store-route.yaml'; do
    # shellcheck disable=SC2086
    fails_with '^error: cannot (list|read)' as tenant timeout 30 serviceroute $command
done
# Nor can its pod reach an agent's admin address.
firewall open
is "10.0.0.12/9180" inside import-ptp bash /scripts/reachable.sh 10.0.0.12/{9180,9181} 10.244.12.1/9181
fails_with 404 inside import-ptp wget -qO- http://10.0.0.12:9180/events
firewall deny
