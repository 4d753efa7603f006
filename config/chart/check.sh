#!/bin/bash
# Checks the chart, and that it installs what the kustomize folders do. Needs helm and kubectl, but
# no cluster.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

# Where .ci/install and the tests put them.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/serviceroute-lab
for folder in "$cache"/tools/bin "$cache"/kubernetes-*/bin; do
    PATH+=:$folder
done
for program in helm kubectl; do
    command -v "$program" >/dev/null || {
        echo "$program is not installed" >&2
        exit 2
    }
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
failures=0

# What a release ships, which holds the targets of the links in files/.
helm package config/chart --destination "$work" 2>&1 >/dev/null | sed "/found symbolic link/d" >&2
chart=$(echo "$work"/*.tgz)

fail() {
    echo "FAILED: $1" >&2
    failures=$((failures + 1))
}

render() {
    helm template serviceroute "$chart" --namespace serviceroute-system --kube-version 1.31.0 "$@"
}

# refused TEXT SETTING: the error must contain the text.
refused() {
    local output
    if output=$(render --set "$2" 2>&1); then
        fail "the chart accepts $2"
    elif [[ $output != *"$1"* ]]; then
        fail "the error for $2 lacks '$1': $output"
    fi
}

# renders TEXT [HELM_ARGUMENT...]
renders() {
    [[ $(render "${@:2}") == *"$1"* ]] || fail "'${*:2}' does not render: $1"
}

# counts NUMBER PATTERN [HELM_ARGUMENT...]: so many lines match.
counts() {
    local output
    output=$(render "${@:3}")
    [[ $(grep -c -- "$2" <<<"$output") == "$1" ]] || fail "'${*:3}' does not render $1 of: $2"
}

# Patches for `normalise`.
without() {
    echo "{target: {$1}, patch: '{\$patch: delete, kind: Any, metadata: {name: any}}'}"
}
# Removing an annotation that is missing is an error, so this also checks that each is there.
without_annotations() {
    local key operations=
    for key in "${@:2}"; do
        operations+="{\"op\": \"remove\", \"path\": \"/metadata/annotations/helm.sh~1$key\"},"
    done
    echo "{target: {$1}, patch: '[${operations%,}]'}"
}

# Prints standard input's objects in kustomize's order and format, after the given patches.
normalise() {
    local IFS=,
    cat >"$work/objects.yaml"
    echo "{resources: [objects.yaml], patches: [$*]}" >"$work/kustomization.yaml"
    kubectl kustomize "$work"
}

# same FOLDERS OMITTED [HELM_ARGUMENT...]: compares the folders' objects with the chart's, except the
# CRDs whose names match OMITTED, which only the folders have.
same() {
    local folder
    for folder in $1; do
        echo ---
        kubectl kustomize "$folder"
    done >"$work/input.yaml"
    # Helm makes the namespace, and only Helm reads its annotations.
    normalise <"$work/input.yaml" >"$work/folders.yaml" \
        "$(without 'kind: Namespace')" \
        "$(without "kind: CustomResourceDefinition, name: '$2'")"
    render "${@:3}" >"$work/input.yaml"
    normalise <"$work/input.yaml" >"$work/chart.yaml" \
        "$(without_annotations 'kind: CustomResourceDefinition' resource-policy)" \
        "$(without_annotations 'name: serviceroute-cleanup' hook hook-weight hook-delete-policy)"
    diff -u --label "$1" --label "the chart with ${*:3}" "$work/folders.yaml" "$work/chart.yaml" ||
        fail "the chart differs from $1"
}

config/generate.sh "$work/generated"
for file in "$work"/generated/*/*; do
    shipped=config/${file#"$work/generated/"}
    diff -u "$shipped" "$file" || fail "$shipped is stale; run config/generate.sh"
done

monitoring=monitoring.podMonitor.enabled=true,monitoring.prometheusRule.enabled=true
everything="workloads={pods,attachments},lookup.enabled=true,$monitoring,monitoring.dashboard.enabled=true"

helm lint --strict --quiet --kube-version 1.31.0 "$chart" || fail "lint, with the defaults"
helm lint --strict --quiet --kube-version 1.31.0 "$chart" --set "$everything" || fail "lint, with every part"

render --set "$everything" >"$work/first.yaml"
render --set "$everything" >"$work/second.yaml"
diff -u "$work/first.yaml" "$work/second.yaml" || fail "two renders differ"

for setting in workload=pods 'workloads={vms}' 'workloads={pods,pods}' workloads=null \
    image.repository=serviceroute:1 image.digest=abc image.pullPolicy=Sometimes crds.platform=true \
    ports.metrics=65536 ports.admin=80 ports.tunnel=vxlan tunnelEncryption=on transport=geneve checkSources=maybe \
    confinement=none flowLog=stdout \
    'fabricInterfaces={longer-than-fifteen}' nriSocket=nri.sock maxRoutes=524289 maxFlows=0 \
    'extraEnv[0].value=nameless' resources.limit.memory=1Gi 'tolerations[0].operator=Any' \
    monitoring.enabled=true lookup.replicas=-1 podLabels.number=1 podAnnotations.flag=true affinity.node=a \
    priorityClassName=High updateStrategy.type=Recreate updateStrategy.rollingUpdate.max{Surge=1,Unavailable={0,0%}}; do
    refused 'specifications of the schema' "$setting"
done
refused 'selects its pods by' 'podLabels.app\.kubernetes\.io/component=other'
refused 'must differ' ports.admin=9180
refused 'folder of its own' nriSocket=/var/run/nri.sock
refused 'folder of its own' nriSocket=/run/nri.sock
refused 'set the value workloads' 'extraEnv[0].name=SERVICEROUTE_WORKLOADS'
refused 'sets SERVICEROUTE_PIN_DIR itself' 'extraEnv[0].name=SERVICEROUTE_PIN_DIR'

# The generator names its templates, so a folder could lack a new one.
pod_crds='.*\.serviceroute\.dev'
same "crds config config/operator" "$pod_crds" --no-hooks --set 'workloads={attachments}'
same "config/pod-crd config/pods config/operator" none --no-hooks
same "config/pods config/operator config/lookup" none --no-hooks --set crds.pods=false,lookup.enabled=true
same "config/pods config/operator config/monitoring" none --no-hooks --set "crds.pods=false,$monitoring"
same "config/galactic config/operator" none --no-hooks --values config/galactic/values.yaml
same config/uninstall none --show-only=templates/cleanup/{quota,daemonset}.yaml

# What no folder has. Helm reads a file's numbers as floats, and would print this one as 2.097152e+06.
echo 'maxFlows: 2097152' >"$work/values.yaml"
renders 'value: "2097152"' --values "$work/values.yaml"
renders 'value: "attachments,pods"' --set "$everything"
renders 'serviceroute.json: "{' --set "$everything"
renders 'name: serviceroute-tunnel' --set 'workloads={attachments},transport=vxlan'
renders 'resourceNames: [serviceroute-tunnel]' --set 'workloads={attachments},transport=vxlan'
renders 'name: serviceroutenodes.serviceroute.dev' --set 'workloads={attachments},transport=vxlan'
renders 'name: serviceroute-own-node' --set 'workloads={attachments},transport=vxlan'
echo 'tunnelEncryption: off' >"$work/values.yaml"
renders 'value: "off"' --values "$work/values.yaml"
renders 'value: "required"' --set tunnelEncryption=required
renders SERVICEROUTE_FLOW_LOG --set flowLog=true
counts 0 MutatingAdmissionPolicy
counts 2 '^kind: MutatingAdmissionPolicy' --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy
renders 'mountPath: "/run/other"' --set nriSocket=/run/other/nri.sock
[[ $(render --set 'workloads={attachments}') != *'[secrets]'* ]] ||
    fail "an agent without a tunnel may use Secrets"
[[ $(render --namespace other --set "$everything") != *serviceroute-system* ]] ||
    fail "an object ignores the release's namespace"

# The agent, the cleanup and its Job have pods. No selector gets their labels.
counts 3 '"team": "net"' --set podLabels.team=net,lookup.enabled=true
counts 3 'team: net' --set podAnnotations.team=net,lookup.enabled=true
counts 3 'nodeAffinity:' --set-json 'affinity={"nodeAffinity": {}, "podAffinity": {}}'
counts 1 'podAffinity:' --set-json 'affinity={"nodeAffinity": {}, "podAffinity": {}}'
counts 3 'team"\?: ' --set=lookup.enabled=true --set=lookup.{podLabels,podAnnotations,affinity.podAffinity}.team=net
counts 2 'priorityClassName: "high"' --set priorityClassName=high
counts 0 ResourceQuota --set priorityClassName=high
counts 2 'values: .system-cluster-critical' --set priorityClassName=system-cluster-critical
counts 0 'system-node-critical\|priorityClassName' --set priorityClassName=
counts 0 '[rR]ollingUpdate' --set updateStrategy.type=OnDelete
renders 'maxUnavailable: 3' --set updateStrategy.rollingUpdate.maxUnavailable=3

counts 3 'type: "spc_t"'
counts 0 seLinuxOptions --set seLinuxType=
counts 0 openshift --set "$everything"
openshift=(--api-versions security.openshift.io/v1 --set "$everything")
counts 2 'resourceNames: .privileged' "${openshift[@]}"
counts 1 'resourceNames: .nonroot-v2' "${openshift[@]}"
counts 2 'serviceAccountName: serviceroute-cleanup' "${openshift[@]}"
counts 2 'hook: post-delete' "${openshift[@]}" --show-only templates/openshift.yaml

# As `helm upgrade --reuse-values` renders a release from before these values.
diff -u <(render) <(render --set={affinity,confinement,flowLog,podLabels,podAnnotations,priorityClassName,seLinuxType,tunnelEncryption,updateStrategy}=null) ||
    fail "a template's default differs from that in values.yaml"

((failures == 0)) || exit 1
echo "The chart passes, and matches the kustomize folders."
