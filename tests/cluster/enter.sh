#!/bin/bash
# Runs a command in the cluster's container, from the root of the repository.
# Docker 20.10 cannot give a container CAP_BPF, so the command enters with the caller's capabilities.
set -euo pipefail
(($# >= 2)) || { echo "usage: enter.sh CONTAINER COMMAND..." >&2 && exit 2; }
pid=$(docker inspect --format '{{.State.Pid}}' "$1")
exec env --ignore-environment "$(type -P nsenter)" --all --root --wd --target "$pid" \
    /bin/bash -c 'cd /repository && . tests/cluster/lib.sh && "$@"' enter "${@:2}"
