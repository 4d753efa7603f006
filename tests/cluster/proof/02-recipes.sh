#!/bin/bash
# The recipes work as written, and the commands describe their routes.
. tests/cluster/proof/lib.sh

step recipes.md sandboxes
is PONG step recipes.md sandboxes-ping
has "$(step recipes.md sandboxes-explain)" "cache.*$cache:$cache_port"

step recipes.md tenants
is $'OK\nOK\nblue\ngreen' step recipes.md tenants-write

step recipes.md resolver
has "$(step recipes.md resolver-query)" 'Address: 192\.0\.2\.1$'

routes=$(step recipes.md inspect)
has "$routes" "^cache .*$cache" "^store .*$store" "^dns .*$dns4"

# For the later proofs: sandboxes get DNS too, and each node has one that the cache's route selects.
kubectl label namespace sandboxes dns=node-local
for node in "${nodes[@]}"; do sandbox "import-$node" "$node" import "sleep, infinity"; done | kubectl create -f -
kubectl -n sandboxes wait --for condition=Ready --timeout "${patience}s" pods --all

for node in "${nodes[@]}"; do
    has "$(agent "$node" plan)" '^cache .*Accepted' '^store .*Accepted' '^dns .*Accepted'
    has "$(agent "$node" routes)" "sandboxes/import-$node"
done
kubectl delete namespace blue green apps --wait=false
