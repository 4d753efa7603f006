#!/bin/bash
# Keeps using the routes until /results/stop exists. Each attempt logs who answered, or else its error.
# usage: traffic.sh DNS4 DNS6 CACHE PORT
set -u
cache=$3 port=$4
cd /results || exit

repeat() {
    until [[ -e stop ]]; do
        "$@" || echo "failed: $*"
        sleep 0.1
    done
}

# Each query has a new port and one try.
query() {
    dig "@$1" +short +tries=1 +time=5 id.server CH TXT id.server CH TXT id.server CH TXT
}

# server_of DESCRIPTOR: prints the address at which the Redis server has that connection.
server_of() {
    local info
    printf 'CLIENT INFO\r\n' >&"$1" &&
        read -rt 30 -u "$1" && read -rt 30 -u "$1" info && read -rt 30 -u "$1" &&
        [[ $info =~ laddr=([0-9.]+) ]] && echo "${BASH_REMATCH[1]}"
}

connect() {
    { server_of 3; } 3<>"/dev/tcp/$cache/$port"
}

# One connection to each of the two servers, never opened again.
hold() {
    local connection server
    local -A connections=()
    # A write to a broken connection must be logged, and not end this shell.
    trap '' PIPE
    until ((${#connections[@]} == 2)) || [[ -e stop ]]; do
        if exec {connection}<>"/dev/tcp/$cache/$port" && server=$(server_of "$connection"); then
            [[ -v connections[$server] ]] || { connections[$server]=$connection && continue; }
            exec {connection}>&-
        else
            echo "failed: hold"
        fi
        sleep 0.1
    done
    for connection in "${connections[@]}"; do repeat server_of "$connection" & done
    wait
}

repeat query "$1" >>dns4 2>&1 &
repeat query "$2" >>dns6 2>&1 &
repeat connect >>connects 2>&1 &
hold >>held 2>&1 &
wait
awk '$1 == "TcpExt:" { for (i = 2; i <= NF; i++) if (name[i] == "TCPSynRetrans") print $i; split($0, name) }' \
    /proc/net/netstat >resent-syns
