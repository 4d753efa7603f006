#!/bin/bash
# The gateway's recipe carries curl and git for one namespace and not for another, and the chart adds the gate.
. tests/cluster/proof/lib.sh

# Nothing but confinement keeps these pods in.
firewall open
kubectl apply -f tests/cluster/egress.yaml
kubectl -n kube-system wait --for condition=Ready --timeout "${patience}s" pod/kube-dns
step recipes.md gateway

# The control plane plays example.com.
mkdir /lab/web
echo "Example Domain" >/lab/web/index.html
# shellcheck disable=SC2016 # The pod expands them.
kubectl -n untrusted exec job -- sh -ec 'cd /tmp; git init --quiet --bare project.git; cd project.git
    commit=$(git -c user.name=lab -c user.email=lab commit-tree -m "First commit" "$(git mktree </dev/null)")
    git update-ref HEAD "$commit"; git update-server-info; tar -C /tmp -c project.git' | tar -C /lab/web -x
ip address add 203.0.113.10/32 dev lo
httpd -f -p 203.0.113.10:80 -h /lab/web >/dev/null 2>&1 &
web=$!

gateway_has() {
    has "$(kubectl -n egress logs deployment/gateway)" "$@"
}

has "$(step recipes.md gateway-curl)" '^Example Domain$'
eventually gateway_has '^untrusted/job -> 203\.0\.113\.10:80 allowed'
is "First commit" kubectl -n untrusted exec job -c shell -- sh -ec \
    'git clone --quiet http://example.com/project.git /tmp/clone 2>/dev/null; git -C /tmp/clone --no-pager log --format=%s'
fails_with 'curl: \((52|56)\)' kubectl -n untrusted exec job -- curl --silent --show-error http://10.0.0.1:6443

kubectl -n guests wait --for condition=Ready --timeout "${patience}s" pod/guest
is "serviceroute-gate early" kubectl -n guests get pod guest --output 'jsonpath={.spec.initContainers[*].name}'
is "This pod is confined." kubectl -n guests logs guest -c serviceroute-gate
fails_with 'curl: \((52|56)\)' kubectl -n guests exec guest -- curl --silent --show-error http://example.com
eventually gateway_has '^guests/guest -> 203\.0\.113\.10:80 denied' '^untrusted/job -> 10\.0\.0\.1:6443 denied'
kill "$web"

# try_pod SPEC: prints the names of the init containers that it would get.
try_pod() {
    kubectl -n untrusted run try --image tools:lab --dry-run=server --overrides "{\"spec\": $1}" \
        --output 'jsonpath={.spec.initContainers[*].name}'
}
gate='{"name": "serviceroute-gate", "image": "serviceroute:0.3.0", "args": ["gate"]}'
is "serviceroute-gate own" try_pod "{\"initContainers\": [{\"name\": \"own\", \"image\": \"tools:lab\"}, $gate]}"
fails_with 'must start with the gate' try_pod "{\"initContainers\": [${gate/\"gate\"/\"help\"}]}"
fails_with 'remove spec.hostNetwork' try_pod '{"hostNetwork": true}'
has "$(agent ptp explain pod/job -n untrusted --to 192.0.2.1:443)" confined-egress
