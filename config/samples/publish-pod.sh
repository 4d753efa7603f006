#!/usr/bin/env bash
# Stands in for a platform's CNI: publishes an ordinary pod as a ready VPCAttachment of the same name.
#
# The pod's image must have sh and cat. It also runs for a moment on the node's network, without
# privileges, to name the host side of the pod's veth, so publish only pods whose image you trust.
set -euo pipefail

usage='usage: publish-pod.sh NAMESPACE POD VPC [LABEL=VALUE]...

The VPC is created if it does not exist. The labels go on the attachment.'

fail() {
    printf '%s\n' "$1" >&2
    exit 2
}

(($# >= 3)) || fail "$usage"
namespace=$1 pod=$2 vpc=$3
shift 3

# These go into YAML, so nothing that could end a string is let through.
for name in "$namespace" "$pod" "$vpc"; do
    [[ $name =~ ^[a-z0-9][a-z0-9.-]*$ ]] ||
        fail "'$name': expected a name in lower-case letters, digits, '-' and '.'"
done
labels=
for label in "$@"; do
    [[ $label =~ ^([A-Za-z0-9./_-]+)=([A-Za-z0-9._-]*)$ ]] || fail "'$label': expected LABEL=VALUE"
    labels+="${labels:+, }\"${BASH_REMATCH[1]}\": \"${BASH_REMATCH[2]}\""
done

vpcs=vpcs.galactic.datumapis.com
attachments=vpcattachments.galactic.datumapis.com

k() { kubectl -n "$namespace" "$@"; }

# Runs on the node. Prints the veth with index $1 whose peer has index $2. The other checks keep a
# macvlan or ipvlan pod from passing off the node's uplink as its own interface.
# shellcheck disable=SC2016
find_veth='for link in /sys/class/net/*/; do
  [ "$(cat "$link/ifindex" 2>/dev/null)" = "$1" ] || continue
  [ "$(cat "$link/iflink")" = "$2" ] && [ ! -e "$link/device" ] || continue
  case $(cat "$link/uevent") in *DEVTYPE=*) continue ;; esac
  link=${link%/}
  echo "${link##*/}"
done'

k wait --for=condition=Ready --timeout=120s "pod/$pod" >/dev/null
facts=$(k get pod "$pod" -o 'jsonpath={.metadata.uid}|{.spec.nodeName}|{.spec.hostNetwork}|{.status.podIPs[*].ip}|{.spec.containers[0].image}')
IFS='|' read -r pod_uid node host_network ips image <<<"$facts"
[[ $host_network != true ]] || fail "$namespace/$pod uses the node's network, so it has no veth"
[[ $image =~ ^[A-Za-z0-9./:@_-]+$ ]] || fail "'$image': expected an image name"

addresses=
for ip in $ips; do
    [[ $ip == *:* ]] && bits=128 || bits=32
    addresses+="${addresses:+, }\"$ip/$bits\""
done

indexes=$(k exec "$pod" -- cat /sys/class/net/eth0/iflink /sys/class/net/eth0/ifindex)
[[ $indexes =~ ^([0-9]+)[[:space:]]+([0-9]+)$ ]] || fail "cannot read eth0's index in $namespace/$pod"
host_index=${BASH_REMATCH[1]} pod_index=${BASH_REMATCH[2]}

# The agent's namespace is the one that is known to admit a hostNetwork pod.
finder=$(
    kubectl -n serviceroute-system create -o name -f - <<EOF
apiVersion: v1
kind: Pod
metadata:
  generateName: find-veth-
spec:
  nodeName: "$node"
  hostNetwork: true
  restartPolicy: Never
  automountServiceAccountToken: false
  tolerations: [{operator: Exists}]
  containers:
    - name: find
      image: "$image"
      imagePullPolicy: IfNotPresent
      command:
        - sh
        - -c
        - |
          ${find_veth//$'\n'/$'\n'          }
        - sh
        - "$host_index"
        - "$pod_index"
      securityContext:
        runAsUser: 65534
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
EOF
)
trap 'kubectl -n serviceroute-system delete "$finder" --wait=false >/dev/null' EXIT
kubectl -n serviceroute-system wait --for='jsonpath={.status.phase}=Succeeded' --timeout=120s "$finder" >/dev/null
interface=$(kubectl -n serviceroute-system logs "$finder")
[[ $interface =~ ^[A-Za-z0-9._-]+$ ]] || fail "eth0 in $namespace/$pod is not a veth with its peer on $node"

existing=$(k get "$vpcs" "$vpc" --ignore-not-found -o name)
[[ -n $existing ]] || k create -f - <<EOF
apiVersion: galactic.datumapis.com/v1alpha1
kind: VPC
metadata:
  name: "$vpc"
spec: {}
EOF
facts=$(k get "$vpcs" "$vpc" -o 'jsonpath={.metadata.uid}|{.status.vpc}')
IFS='|' read -r vpc_uid identity <<<"$facts"
if [[ -z $identity ]]; then
    # An identity is a base 62 number, which the start of a UID is too.
    identity=${vpc_uid:0:8}
    k patch "$vpcs" "$vpc" --subresource=status --type=merge -p "{\"status\": {\"vpc\": \"$identity\"}}" >/dev/null
fi
[[ $identity =~ ^[0-9A-Za-z]+$ ]] || fail "VPC $namespace/$vpc has the identity '$identity', which is not base 62"

# The pod owns the attachment, so the two are deleted together.
generation=$(
    k apply -o 'jsonpath={.metadata.generation}' -f - <<EOF
apiVersion: galactic.datumapis.com/v1alpha1
kind: VPCAttachment
metadata:
  name: "$pod"
  labels: {$labels}
  ownerReferences: [{apiVersion: v1, kind: Pod, name: "$pod", uid: "$pod_uid"}]
spec:
  vpc: {name: "$vpc"}
  interface: {name: eth0, addresses: [$addresses]}
EOF
)
k patch "$attachments" "$pod" --subresource=status --type=merge -p "
status:
  observedGeneration: $generation
  node: \"$node\"
  vpc: \"$identity\"
  vpcAttachment: \"${pod_uid:0:8}\"
  hostInterface: \"$interface\"
  podName: \"$pod\"
  conditions:
    - {type: Ready, status: \"True\", reason: Published}
    - {type: Programmed, status: \"True\", reason: Published}
" >/dev/null

echo "$namespace/$pod is ready in VPC $vpc, on $node behind $interface"
