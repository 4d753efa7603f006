#!/bin/bash
# 100 confined pods try every way out while the agents are stalled and killed, half of them with NRI and half
# without. Not one packet escapes, and the gateway names each pod's first connection.
. tests/cluster/proof/lib.sh

first_port=20000 addresses=(203.0.113.10 2001:db8::10)

# These hooks come after the agent's programs, and see whatever those let pass.
watch_for_escapes() {
    local family
    for family in inet bridge; do
        on-node "$1" nft -f - <<END
table $family escapes {
    counter escaped {}
    chain arriving {
        type filter hook prerouting priority -300
        udp dport 7777 counter name escaped
        tcp dport $first_port-$((first_port + 100)) tcp flags == syn counter name escaped
        icmp type echo-request counter name escaped
        icmpv6 type echo-request counter name escaped
    }
}
END
    done
}

escapes() {
    on-node "$1" nft list counters | awk '$1 == "packets" { sum += $2 } END { print sum }'
}

has_escapes() {
    (($(escapes "$1") > 0))
}

# hostile NAMESPACE NUMBER NODE
hostile() {
    sandbox "hostile-$2" "$3" hostile "bash, /scripts/hostile.sh, '${addresses[$2 / 2 % 2]}', '$((first_port + $2))'" |
        sed "s/namespace: sandboxes/namespace: $1/; /serviceAccountName/d"
}

have_finished() {
    is "" kubectl -n "$1" get pods --selector job=hostile --field-selector status.phase!=Succeeded --output name
}

agents_process() {
    local id
    id=$(field serviceroute-system "$1" app.kubernetes.io/component=agent '.status.containerStatuses[0].containerID')
    on-node "$1" ctr --namespace k8s.io tasks list | awk -v id="${id##*/}" '$1 == id && $3 == "RUNNING" { print $2 }' | grep .
}

# Stalls the agent for longer than the runtime waits, and later kills it. Its pod goes too, which spares the kubelet's back-off.
disturb() {
    local process
    eventually agents_process "$1"
    process=$(agents_process "$1")
    sleep 1
    kill -STOP "$process"
    sleep 4
    kill -CONT "$process"
    sleep 3
    kill -KILL "$process"
    kubectl -n serviceroute-system delete pod --field-selector "spec.nodeName=$1" --grace-period 0 --force 2>/dev/null
}

# attack FIRST: with 50 pods, in two waves.
attack() {
    local wave number
    for wave in "$1" $(($1 + 25)); do
        for ((number = wave; number < wave + 25; number++)); do
            hostile untrusted "$number" "${nodes[number % 2]}"
        done | kubectl create -f - >/dev/null &
        together disturb
        wait
    done
    eventually have_finished untrusted
    kubectl -n untrusted delete pods --selector job=hostile --wait=false >/dev/null
}

# set_values SETTING
set_values() {
    helm upgrade serviceroute config/chart -n serviceroute-system --reuse-values --set "$1" >/dev/null
    kubectl -n serviceroute-system rollout status daemonset/serviceroute --timeout "${patience}s"
}

named_connections() {
    kubectl -n egress logs deployment/gateway | sed -n 's/^untrusted\/hostile-\([0-9]*\) -> \(.*\) denied.*/\1 \2/p' | tr -d '[]' | sort -n
}

together watch_for_escapes
attack 0
set_values nriSocket=/run/absent/nri.sock
for node in "${nodes[@]}"; do is 0 metric "$node" serviceroute_nri_connected; done
attack 50

for node in "${nodes[@]}"; do is 0 escapes "$node"; done
is "$(for number in {0..99}; do echo "$number ${addresses[number / 2 % 2]}:$((first_port + number))"; done)" named_connections

# The same pod does get out of a namespace that is not confined.
for node in "${nodes[@]}"; do
    hostile default 100 "$node" | sed "s/hostile-100/free-$node/; s/${addresses[0]}/10.0.0.1/" | kubectl create -f -
    eventually has_escapes "$node"
    on-node "$node" nft 'delete table inet escapes; delete table bridge escapes'
done

# With the runtime as the guard, the chart adds the annotation in place of the gate.
set_values nriSocket=/var/run/nri/nri.sock,confinement=runtime
eventually is '["serviceroute"]' kubectl -n untrusted run try --image tools:lab --dry-run=server \
    --output 'jsonpath={.spec.initContainers}{.metadata.annotations.required-plugins\.noderesource\.dev}'

kubectl delete pods --selector job=hostile --wait=false
kubectl delete -f config/samples/pods/gateway.yaml -f tests/cluster/egress.yaml --wait=false
firewall deny
