# shellcheck shell=bash disable=SC2154
# New pods that each send one query as soon as they start.

# first_queries BATCH COUNT: starts that many on each node, half of them asking over IPv6.
# It prints how many pods of each node got each answer, or each error.
first_queries() {
    local node i addresses=("$dns4" "$dns6")
    for ((i = 0; i < $2; i++)); do
        for node in "${nodes[@]}"; do
            sandbox "$1-$node-$i" "$node" "$1" \
                "sh, -c, 'exec dig @${addresses[i % 2]} ${who[*]} >/results/answer 2>&1'"
        done
    done | kubectl create -f - >/dev/null
    eventually is "" kubectl -n sandboxes get pods --selector "job=$1" --output name \
        --field-selector status.phase!=Succeeded,status.phase!=Failed
    for node in "${nodes[@]}"; do
        cat "/lab/results/$1-$node-"*/answer | sort | uniq -c | sed "s/^ */$node: /"
    done
    kubectl -n sandboxes delete pods --selector "job=$1" --wait=false >/dev/null
}
