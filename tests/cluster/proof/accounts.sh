# shellcheck shell=bash disable=SC2154
# Commands from outside the cluster, and commands that listen.

# as operator|tenant COMMAND...: runs it with only that user's credentials.
as() {
    local file=/lab/$1.kubeconfig
    [[ -e $file ]] || cat >"$file" <<END
clusters: [{name: lab, cluster: {server: "https://10.0.0.1:6443", certificate-authority: /lab/apiserver.crt}}]
users: [{name: $1, user: {token: $1}}]
contexts: [{name: lab, context: {cluster: lab, user: $1}}]
current-context: lab
END
    KUBECONFIG=$file "${@:2}"
}

# hearing POD PORT COMMAND...: once COMMAND listens, the sandbox dials the cache's address. It must then end.
hearing() {
    local heard job
    heard=$(mktemp)
    { "${@:3}" && echo ended; } >"$heard" 2>&1 &
    job=$!
    eventually grep '^Listening' "$heard"
    inside "$1" redis-cli -h "$cache" -p "$2" ping >/dev/null 2>&1 || true
    eventually matches '^ended$' cat "$heard"
    wait "$job"
    cat "$heard"
}

# matches PATTERN COMMAND...: it succeeds, and a line of its output matches.
matches() {
    local output
    output=$("${@:2}") || fail "${*:2}" "$output"
    has "$output" "$1"
}
