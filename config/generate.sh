#!/bin/bash
# Renders the kustomize folders' manifests from the chart, so that they need only kubectl. Needs helm.
# With a FOLDER, it writes there instead of into config.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
into=${1:-$here}
# Where .ci/install puts it.
PATH+=:${XDG_CACHE_HOME:-$HOME/.cache}/serviceroute-lab/tools/bin

# generate FILE VALUES TEMPLATE...
generate() {
    local templates=("${@:3}")
    templates=("${templates[@]/%/.yaml}")
    mkdir -p "$into/${1%/*}"
    # Only Helm reads its hooks' annotations. It also remarks on each of the chart's links.
    helm template serviceroute "$here/chart" --namespace serviceroute-system --kube-version 1.31.0 \
        "$2" "${templates[@]/#/--show-only=templates/}" 2> >(grep -v 'found symbolic link' >&2) |
        sed -e '1c# Generated from the chart by config/generate.sh. Do not edit.' \
            -e '/^  annotations:$/d; /helm\.sh\/hook/d; /^$/d' >"$into/$1"
}

attachments='--set=workloads={attachments}'
pods='--set=workloads={pods}'

# The tests take roles from rbac.yaml and lease.yaml one by one.
generate agent/rbac.yaml "$attachments" agent/{account,attachments}
generate agent/lease.yaml "$attachments" agent/lease
generate agent/daemonset.yaml "$attachments" agent/{quota,daemonset}
generate pods/rbac.yaml "$pods" agent/{pods,tunnel}
generate pods/admission.yaml "$pods" agent/{admission,confinement}
generate pods/agent.yaml "$pods" agent/{account,lease,quota,daemonset}
generate galactic/agent.yaml "--values=$here/galactic/values.yaml" agent/{account,attachments,lease,quota,daemonset}
generate lookup/rbac.yaml --set=lookup.enabled=true lookup/rbac
generate lookup/server.yaml --set=lookup.enabled=true lookup/{deployment,service,networkpolicy}
generate monitoring/podmonitor.yaml --set=monitoring.podMonitor.enabled=true monitoring
generate operator/rbac.yaml "$pods" operator
generate uninstall/daemonset.yaml "$pods" cleanup/{quota,daemonset}
