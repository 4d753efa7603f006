#!/bin/bash
# Brings the two-node cluster up around BINARY, runs COMMAND in it (a shell by default), and removes it.
# Run it as root, once .ci/install has run and the tests have fetched Kubernetes.
#
#   tests/cluster/up.sh target/debug/serviceroute tests/cluster/prove.sh
#
# The Rust test takes the same steps:
#
# 1. Run `images.sh NAME FOLDER BINARY`.
# 2. Start the image NAME:node with its own command, no network, a private cgroup namespace, and the four read-only
#    mounts below. It is not `--privileged`: enter.sh brings the capabilities.
# 3. Start `enter.sh CONTAINER tests/cluster/boot.sh`, which keeps running, and wait for "the cluster is ready" in its
#    output. If it exits, its output says why.
# 4. Run `enter.sh CONTAINER tests/cluster/proof/NN-NAME.sh` for each proof in order, and stop at the first that fails.
# 5. Remove the container, the images NAME:* and FOLDER.
set -euo pipefail
(($# >= 1)) || { echo "usage: up.sh BINARY [COMMAND...]" >&2 && exit 2; }
(($# >= 2)) || set -- "$1" bash
here=$(realpath "$(dirname "$0")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/serviceroute-lab
name=serviceroute-lab-$$
folder=$(mktemp --directory)

remove() {
    docker rm --force --volumes "$name" || true
    docker images --format '{{.Repository}}:{{.Tag}}' "$name" | xargs --no-run-if-empty docker rmi || true
    rm -rf "$folder"
}
trap 'remove >/dev/null' EXIT

"$here/images.sh" "$name" "$folder" "$1" >/dev/null
docker run --detach --name "$name" --network none --cgroupns private \
    --mount "type=bind,readonly,target=/kubernetes,source=${KUBEBUILDER_ASSETS:-$cache/kubernetes-1.34.3/bin}" \
    --mount "type=bind,readonly,target=/tools,source=$cache/tools/bin" \
    --mount "type=bind,readonly,target=/images,source=$folder" \
    --mount "type=bind,readonly,target=/repository,source=${here%/tests/cluster}" \
    "$name:node" >/dev/null

touch "$folder/boot.log"
"$here/enter.sh" "$name" tests/cluster/boot.sh >"$folder/boot.log" 2>&1 &
until grep --quiet "the cluster is ready" "$folder/boot.log"; do
    kill -0 $! 2>/dev/null || { cat "$folder/boot.log" >&2 && exit 1; }
    sleep 0.5
done
echo "The cluster is ready after $SECONDS s. To join it from elsewhere: $here/enter.sh $name bash" >&2
"$here/enter.sh" "$name" "${@:2}"
