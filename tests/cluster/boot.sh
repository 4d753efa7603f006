#!/bin/bash
# Runs in the cluster's container: a control plane, and two nodes with a real kubelet, containerd and kube-proxy.
# The logs are in /lab, and each node's in /lab/NODE.
# shellcheck source=tests/cluster/lib.sh
. /repository/tests/cluster/lib.sh
trap 'tail -n 15 /lab/*.log /lab/*/*.log' EXIT

# These mounts show only the container's own cgroups. Join them, and let runc add to them.
awk '$3 ~ /^cgroup/ { print $2 }' /proc/mounts | while read -r hierarchy; do
    mount -o remount,bind,rw "$hierarchy"
    # In version 2, a cgroup that hands controllers to its children may hold no process itself. And as on a real
    # node, the daemons together get one share of the CPU and the pods another: if each of runc's processes had a
    # share, a burst of new pods would starve the running ones.
    if [[ -e $hierarchy/cgroup.subtree_control || -e $hierarchy/cpu.shares ]]; then
        hierarchy+=/lab
        mkdir "$hierarchy"
        echo 1 >"$hierarchy/cgroup.procs"
        for child in $(pidof sleep); do echo "$child" >"$hierarchy/cgroup.procs"; done
    fi
    echo $$ >"$hierarchy/cgroup.procs"
done
# The nodes and the CNI set sysctls of their own network namespaces.
umount /proc/sys
# The kubelet rewrites these, and they belong to the whole machine. It gets copies.
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    [[ -e /proc/sys/$name ]] || continue
    cat "/proc/sys/$name" >"/tmp/${name##*/}"
    mount --bind "/tmp/${name##*/}" "/proc/sys/$name"
done
mkdir -p /lab /run /var/lib /var/log
ln -s ../run /var/run
ln -s null /dev/kmsg
mount -t tmpfs tmpfs /lab
mount -t tmpfs tmpfs /run
network.sh
cd /lab

printf '%s\n' admin,admin,1,system:masters operator,operator,2,operators tenant,tenant,3,tenants >tokens.csv
kubectl config set-cluster lab --server https://10.0.0.1:6443 --insecure-skip-tls-verify
kubectl config set-credentials admin --token admin
kubectl config set-context lab --cluster lab --user admin
kubectl config use-context lab

daemon etcd --data-dir etcd
daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir . --advertise-address 10.0.0.1 \
    --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/16,fd96::/112 \
    --service-account-issuer https://lab.invalid --service-account-key-file apiserver.key \
    --service-account-signing-key-file apiserver.key --kubelet-preferred-address-types InternalIP \
    --feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true \
    --admission-control-config-file /repository/tests/cluster/admission.yaml
eventually kubectl get --raw /readyz
# A busy machine must not look like a dead node.
daemon kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --root-ca-file apiserver.crt --service-account-private-key-file apiserver.key --node-monitor-grace-period 10m
daemon kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0

for node in "${nodes[@]}"; do
    nsenter --net="/run/netns/$node" unshare --mount --uts node.sh "$node" >"$node.log" 2>&1 &
done
for node in "${nodes[@]}"; do
    eventually kubectl wait --for condition=Ready --timeout 0 "node/$node"
    eventually wget -qO- "http://10.0.0.${number[$node]}:10256/healthz"
done
eventually kubectl get serviceaccount default
firewall deny
echo "the cluster is ready"
wait
