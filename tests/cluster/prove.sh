#!/bin/bash
# Runs the proofs in order. Each builds on what the earlier ones left, so the first failure ends the run.
# shellcheck source=tests/cluster/lib.sh
. /repository/tests/cluster/lib.sh

for proof in tests/cluster/proof/[0-9][0-9]-*.sh; do
    began=$SECONDS
    output=$("$proof" 2>&1) || fail "$proof" "$output"
    echo "ok: ${proof##*/}, in $((SECONDS - began)) s"
done
