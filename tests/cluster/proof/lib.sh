# shellcheck shell=bash disable=SC2034
# What the proofs share.
# shellcheck source=tests/cluster/lib.sh
. /repository/tests/cluster/lib.sh
set -E
trap 'echo "FAILED: ${BASH_SOURCE[0]##*/}:$LINENO: $BASH_COMMAND" >&2' ERR
trap '(($? == 0)) || state.sh >&2' EXIT

# The addresses that the routes of config/samples/pods give.
dns4=169.254.53.53 dns6=fd53::53 cache=198.18.0.10 cache_port=7000 store=198.18.0.20
declare -A other=([bridge]=ptp [ptp]=bridge)

# block PAGE NAME: prints the code block that follows `<!-- step: NAME -->` in a page of the docs.
block() {
    sed -n "/^<!-- step: $2 -->\$/,/^\`\`\`\$/p" "docs/$1" | sed '1,2d;$d'
}

# step PAGE NAME: runs that block.
step() {
    local block
    block=$(block "$1" "$2")
    [[ $block ]] || fail "docs/$1 has no step $2"
    bash -e -o pipefail -c "$block" </dev/null || fail "step $2 of docs/$1" "$block"
}

# is WANTED COMMAND...: it succeeds, and prints exactly this.
is() {
    local output
    output=$("${@:2}") || fail "${*:2}" "$output"
    [[ $output == "$1" ]] || fail "${*:2}" "wanted: $1" "got: $output"
}

# has TEXT PATTERN...: each pattern matches a line.
has() {
    local pattern
    for pattern in "${@:2}"; do
        grep -Eq -- "$pattern" <<<"$1" || fail "no line matches $pattern in:" "$1"
    done
}

# fails_with PATTERN COMMAND...: the pattern tells a refusal from a command that could not run at all.
fails_with() {
    local output
    ! output=$("${@:2}" 2>&1) || fail "this should have failed: ${*:2}" "$output"
    has "$output" "$1"
}

# together FUNCTION: calls it for both nodes at once.
together() {
    local node job jobs=()
    for node in "${nodes[@]}"; do
        "$1" "$node" &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job"; done
}

# field NAMESPACE NODE SELECTOR PATH: of the pods on that node.
field() {
    kubectl -n "$1" get pods --field-selector "spec.nodeName=$2" --selector "$3" --output "jsonpath={.items[*]$4}"
}

# agent NODE ARGUMENT...: runs `serviceroute` in that node's agent.
agent() {
    kubectl -n serviceroute-system exec \
        "$(field serviceroute-system "$1" app.kubernetes.io/component=agent .metadata.name)" -- serviceroute "${@:2}"
}

# metric NODE SERIES
metric() {
    wget -qO- "http://10.0.0.${number[$1]}:9180/metrics" |
        awk -v series="$2" '$1 == series { print $2; found = 1 } END { exit !found }'
}

# inside POD COMMAND...: runs it in a sandbox.
inside() {
    kubectl -n sandboxes exec "$1" -- "${@:2}"
}

# sandbox NAME NODE JOB COMMAND: prints a pod's manifest. COMMAND is a YAML list's items.
# It finds tests/cluster/pod at /scripts, and /lab/results/NAME at /results.
sandbox() {
    cat <<END
---
apiVersion: v1
kind: Pod
metadata: {name: $1, namespace: sandboxes, labels: {job: $3}}
spec:
  nodeName: $2
  serviceAccountName: sandbox
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: shell
      image: tools:lab
      command: [$4]
      securityContext: {capabilities: {add: [NET_ADMIN]}}
      volumeMounts: [{name: scripts, mountPath: /scripts}, {name: results, mountPath: /results}]
  volumes:
    - {name: scripts, hostPath: {path: /repository/tests/cluster/pod}}
    - {name: results, hostPath: {path: /lab/results/$1, type: DirectoryOrCreate}}
END
}
