#!/bin/bash
# Each of five faults is diagnosed by the one command that the troubleshooting page gives, run as an operator.
. tests/cluster/proof/lib.sh
. tests/cluster/proof/accounts.sh

# Hides what differs from run to run: times, pods' addresses and ports, generated names, and the columns' widths.
masked() {
    sed -E 's/^[0-9T:.-]+Z/TIME/; s/[0-9]+\.[0-9]+\.[0-9]+ +[0-9ms ]+ ago/VERSION AGE/; s/10\.244\.[0-9.:]+/ADDRESS/g
        s/cache-[a-z0-9-]+/POD/g; s/ +/ /g'
}

# shows NAME TEXT: the text has every line of the output that the page gives after that step.
shows() {
    local wanted missing
    wanted=$(sed -n "/^<!-- step: $1 -->\$/,\$p" docs/troubleshooting.md | awk '
        is_output && /^```/ { is_done = 1 }
        is_output && !is_done && NF && $0 != "..."
        /^```text/ { is_output = 1 }' | masked)
    [[ $wanted ]] || fail "the page gives no output for $1"
    ! missing=$(grep -vxFf <(masked <<<"$2") <<<"$wanted") || fail "$1 did not print:" "$missing" "but:" "$2"
}

# diagnoses NAME STATUS: that step's command exits so, and prints what the page says.
diagnoses() {
    local output status=0
    output=$(as operator bash -c "$(block troubleshooting.md "$1")" 2>&1) || status=$?
    shows "$1" "$output"
    ((status == $2)) || fail "$1 exited with $status" "$output"
}

is_healthy() {
    eventually diagnoses status 0
    eventually as operator serviceroute wait csvcroute/cache --require-routes
}

select_job() {
    kubectl patch csvcroute cache --type merge --patch "spec: {from: {podSelector: {matchLabels: {job: $1}}}}"
}

# move_cache FROM TO: on another port, its pods fail their probes.
move_cache() {
    local pod
    for pod in $(kubectl -n data get pods --output name); do
        kubectl -n data exec "$pod" -- redis-cli -p "$1" config set port "$2"
    done
}

patch_agents() {
    kubectl -n serviceroute-system patch daemonset serviceroute --type merge --patch "$1"
}

is_healthy

shows wrong-port "$(hearing import 6379 as operator step troubleshooting.md wrong-port)"

select_job improt
diagnoses selector-typo 1
select_job import

move_cache 6379 6380
eventually diagnoses no-ready-pod 1
move_cache 6380 6379
is_healthy

on-node ptp nft -f - <<END
table inet blocked {
    chain arriving {
        type filter hook input priority 0
        udp dport $tunnel_port drop
    }
}
END
eventually diagnoses blocked-tunnel 1
is 1 metric bridge serviceroute_tunnel_peers_unreachable
on-node ptp nft delete table inet blocked
is_healthy

# `OnDelete` keeps the changed template from restarting the other agent.
strategy=$(kubectl -n serviceroute-system get daemonset serviceroute --output 'jsonpath={.spec.updateStrategy}')
patch_agents 'spec: {updateStrategy: {type: OnDelete}, template: {spec: {nodeSelector: {kubernetes.io/hostname: bridge}}}}'
eventually diagnoses stopped-agent 1
fails_with 'ptp: its agent has stopped' as operator serviceroute wait csvcroute/cache --timeout 4s
# By now a silent node would count as dead. This one still forwards.
diagnoses stopped-agent 1
is PONG inside import-ptp redis-cli -h "$cache" -p "$cache_port" ping
fails_with 'no agent runs on a node ptp' as operator serviceroute routes --node ptp
patch_agents "spec: {updateStrategy: $strategy, template: {spec: {nodeSelector: {kubernetes.io/hostname: null}}}}"
is_healthy
