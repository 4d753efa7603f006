# shellcheck shell=bash disable=SC2034
# What every script in the cluster's container shares.
[[ -e /etc/serviceroute-lab ]] || { echo "This runs only in the container that tests/cluster/up.sh makes." >&2 && exit 2; }
set -euo pipefail
shopt -s inherit_errexit
export PATH=/repository/tests/cluster:/images/bin:/tools:/kubernetes:/usr/bin HOME=/lab KUBECONFIG=/lab/kubeconfig
cd /repository || exit

# Each node is named after its CNI plugin. Node N is 10.0.0.N and fd00::N, with pods in 10.244.N.0/24 and fd44:N::/64.
nodes=(bridge ptp)
declare -A number=([bridge]=11 [ptp]=12)
tunnel_port=8479
# In seconds. It only bounds a failure, so it allows for a very busy machine. PATIENCE shortens it, for work on a proof.
patience=${PATIENCE:-180}

fail() {
    printf 'FAILED: %s\n' "$1" >&2
    (($# == 1)) || printf '%s\n' "${@:2}" >&2
    exit 1
}

# eventually COMMAND...: repeats it until it succeeds. `set -e` does not apply within it.
eventually() {
    local output deadline=$((SECONDS + patience))
    until output=$("$@" 2>&1); do
        ((SECONDS < deadline)) || fail "still not so after $patience s: $*" "$output"
        sleep 0.3
    done
}

# daemon PROGRAM ARGUMENT...: starts it, with its log and its process ID in the current folder.
daemon() {
    "$@" >>"$1.log" 2>&1 &
    echo $! >"$1.pid"
}
