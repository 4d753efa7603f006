#!/usr/bin/env bash
# Applies private-dns/ for one VPC, with the VPC's live UID filled in.
set -euo pipefail

usage='usage: grant-dns.sh NAMESPACE VPC ADDRESS [FRONTEND [POOL]]

  ADDRESS   what the resolvers accept for this VPC
  FRONTEND  what workloads dial, in the same IP family (default fd53::53)
  POOL      the resolver-pool label on the attachments that serve it (default shared)'

fail() {
    printf '%s\n' "$1" >&2
    exit 2
}

(($# >= 3 && $# <= 5)) || fail "$usage"
namespace=$1 vpc=$2 address=$3 frontend=${4:-fd53::53} pool=${5:-shared}

# These go into YAML, so nothing that could end a string is let through.
for name in "$namespace" "$vpc" "$pool"; do
    [[ $name =~ ^[a-z0-9][a-z0-9.-]*$ ]] ||
        fail "'$name': expected a name in lower-case letters, digits, '-' and '.'"
done
for ip in "$address" "$frontend"; do
    [[ $ip =~ ^[0-9a-fA-F:.]+$ ]] || fail "'$ip': expected an IP address"
done
[[ $address == *:* && $frontend == *:* || $address != *:* && $frontend != *:* ]] ||
    fail "$address and the frontend $frontend differ in IP family; pass a FRONTEND that matches"

uid=$(kubectl -n "$namespace" get vpcs.galactic.datumapis.com "$vpc" -o 'jsonpath={.metadata.uid}')
granted=$(kubectl -n "$namespace" get svcroute dns-udp --ignore-not-found -o 'jsonpath={.spec.consumerVPCRef.name}')
[[ ${granted:-$vpc} == "$vpc" ]] ||
    fail "$namespace/dns-udp serves VPC $granted, which would lose its DNS; copy private-dns/ under other names"

here=.
[[ $0 != */* ]] || here=${0%/*}
endpoints=$(<"$here/private-dns/endpoints.yaml")
endpoints=${endpoints//\"fd70:100::10\"/\"$address\"}
endpoints=${endpoints//\"shared\"/\"$pool\"}
policies=$(<"$here/private-dns/policies.yaml")
policies=${policies//\"fd53::53\"/\"$frontend\"}
policies=${policies//\"the-uid-of-the-vpc\"/\"$uid\"}
policies=${policies//\"main\"/\"$vpc\"}

printf '%s\n---\n%s\n' "$endpoints" "$policies" | kubectl -n "$namespace" apply -f -
