#!/bin/bash
# Makes the cluster's images from this machine's own programs, so that no registry is needed.
# It tags NAME:node, NAME:tools, NAME:prebuilt and NAME:agent, and fills FOLDER for the nodes to import.
# SERVICEROUTE_IMAGE names an image for the agents to run instead of BINARY.
set -euo pipefail
(($# == 3)) || { echo "usage: images.sh NAME FOLDER BINARY" >&2 && exit 2; }
name=$1 folder=$2 binary=$3
repository=$(realpath "$(dirname "$0")/../..")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/serviceroute-lab
PATH=$PATH:/usr/sbin:/sbin:/usr/lib/cni:/opt/cni/bin:/usr/libexec/cni:$(git --exec-path)
work=$folder/contexts
mkdir -p "$work" "$folder/bin"
trap 'rm -rf "$work"' EXIT

# add_libraries TAG FILE...; ldd fails for a static program, and lists nothing.
add_libraries() {
    mkdir -p "$work/$1/root"
    { ldd "${@:2}" 2>/dev/null || true; } | awk '/^\t/ && match($0, /\/[^ ]+/) { print substr($0, RSTART, RLENGTH) }' |
        xargs --no-run-if-empty realpath --no-symlinks | sort --unique |
        xargs --no-run-if-empty cp --dereference --parents --target-directory "$work/$1/root"
}

# add_programs TAG PROGRAM...; BusyBox supplies the rest.
add_programs() {
    local root=$work/$1/root program file
    mkdir -p "$root"/{etc,tmp,usr/bin}
    ln -s usr/bin "$root/bin"
    echo root:x:0:0::/:/bin/sh >"$root/etc/passwd"
    for program in busybox "${@:2}"; do
        file=$(type -P "$program") || { echo "$program is missing: run .ci/install" >&2 && exit 1; }
        cp "$file" "$root/usr/bin/$program"
    done
    add_libraries "$1" "$root"/usr/bin/*
    for program in $(busybox --list); do
        [[ -e $root/usr/bin/$program ]] || ln -s busybox "$root/usr/bin/$program"
    done
}

# build TAG BASE [INSTRUCTION]
build() {
    printf 'FROM %s\nCOPY root /\n%s\n' "$2" "${3-}" >"$work/$1/Dockerfile"
    docker build --quiet --tag "$name:$1" "$work/$1"
}

add_programs tools bash curl dig git git-remote-http redis-cli redis-server unbound
mkdir "$work/tools/root/usr/nginx"
cp "$cache/tools/bin/nginx" "$work/tools/root/usr/bin"
(cd "$cache/tools/nginx" && cp --dereference --parents --target-directory "$work/tools/root/usr/nginx" \
    sbin/nginx lib/nginx/modules/ngx_stream_module.so lib/lib{crypto.so.3,pcre2-8.so.0,ssl.so.3,z.so.1})
add_libraries tools "$cache/tools/nginx/lib/libcrypto.so.3"
build tools scratch 'CMD ["sleep", "infinity"]'

add_programs node bash ip mount nft nsenter runc umount unshare bridge host-local loopback ptp
# Debian has another `bridge`, from iproute2.
cp "$(dirname "$(type -P host-local)")/bridge" "$work/node/root/usr/bin/bridge"
# The operator's own copy, for commands from outside the cluster.
strip "$binary" -o "$folder/bin/serviceroute"
add_libraries node "$binary" "$work/node/root/usr/bin/bridge" "$cache"/tools/bin/* \
    "${KUBEBUILDER_ASSETS:-$cache/kubernetes-1.34.3/bin}"/{etcd,kube*}
touch "$work/node/root/etc/serviceroute-lab"
# As the first process, bash reaps the shims that containerd leaves to it.
build node scratch 'CMD ["bash", "-c", "sleep infinity & wait"]'

if [[ ${SERVICEROUTE_IMAGE-} ]]; then
    docker tag "$SERVICEROUTE_IMAGE" "$name:agent"
else
    mkdir "$work/prebuilt"
    cp "$folder/bin/serviceroute" "$repository/Dockerfile" "$work/prebuilt"
    docker build --quiet --target prebuilt --tag "$name:prebuilt" "$work/prebuilt"
    # The binary under test is not static, as a released one is.
    add_libraries agent "$binary"
    build agent "$name:prebuilt"
fi

docker save "$name:tools" "$name:agent" --output "$folder/images.tar"
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$repository/Cargo.toml" | sed -n 1p)
# Each line is an image that was built, and a name by which manifests ask for it.
printf 'docker.io/library/%s docker.io/library/%s\n' >"$folder/tags" \
    "$name:agent" "serviceroute:$version" \
    "$name:tools" pause:lab "$name:tools" tools:lab \
    "$name:tools" alpine:3.20 "$name:tools" busybox:1.37 "$name:tools" redis:7 \
    "$name:tools" buildpack-deps:bookworm-scm "$name:tools" nginx:1.28
