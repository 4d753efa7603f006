#!/bin/bash
# Runs in the node container: a one-node cluster with a real control plane, kubelet and containerd.
set -eu
address=10.96.0.1

# These mounts show only the container's own cgroups. Join them, and let runc add to them.
awk '$3 ~ /^cgroup/ { print $2 }' /proc/mounts | while read -r hierarchy; do
    mount -o remount,bind,rw "$hierarchy"
    echo $$ >"$hierarchy/cgroup.procs"
done
# The CNI sets sysctls of this container's own network namespace.
umount /proc/sys
# The kubelet rewrites these, and they belong to the whole machine. It gets copies.
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    [ -e "/proc/sys/$name" ] || continue
    cat "/proc/sys/$name" >"/tmp/${name##*/}"
    mount --bind "/tmp/${name##*/}" "/proc/sys/$name"
done
mkdir -p /var/lib /var/log /run /etc/cni/net.d /etc/kubernetes
ln -s null /dev/kmsg
mount -t tmpfs tmpfs /var/lib
mount -t tmpfs tmpfs /run
mount -t bpf bpf /sys/fs/bpf
mount --make-rshared /
# There is no kube-proxy, so the API server listens on its Service's address itself.
ip address add "$address/32" dev lo
cd /etc/kubernetes

cat >/etc/cni/net.d/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "isGateway": true, "ipam":
  {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/pause:lab"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni.bin_dir = "/usr/bin"
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
evictionHard: {memory.available: 0%}
imageGCHighThresholdPercent: 100
resolvConf: ""
END
echo admin,admin,1,system:masters >tokens.csv
kubectl config set-cluster lab --server "https://$address" --insecure-skip-tls-verify
kubectl config set-credentials admin --token admin
kubectl config set-context lab --cluster lab --user admin
kubectl config use-context lab

start() { "$@" >"/var/log/$1.log" 2>&1 & }
start containerd --config containerd.toml
start etcd --data-dir /var/lib/etcd
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir . \
    --advertise-address "$address" --secure-port 443 --endpoint-reconciler-type none \
    --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/16 \
    --service-account-issuer https://lab.invalid --service-account-key-file apiserver.key \
    --service-account-signing-key-file apiserver.key --kubelet-preferred-address-types InternalIP
until kubectl get --raw /readyz 2>/dev/null; do sleep 0.5; done
for archive in /images/*.tar; do ctr --namespace k8s.io images import "$archive"; done
while read -r built wanted; do ctr --namespace k8s.io images tag "$built" "$wanted"; done </images/tags

start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --root-ca-file apiserver.crt --service-account-private-key-file apiserver.key
start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
start kubelet --kubeconfig "$KUBECONFIG" --config kubelet.yaml --hostname-override node --node-ip "$address"
until kubectl wait --for condition=Ready node/node 2>/dev/null; do sleep 0.5; done
echo "the cluster is ready"
wait
