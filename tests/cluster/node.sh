#!/bin/bash
# One node, in network, mount and UTS namespaces of its own. Its name is also its CNI plugin's.
# shellcheck source=tests/cluster/lib.sh
. /repository/tests/cluster/lib.sh
node=$1 n=${number[$1]}
mkdir -p "/lab/$node/"{cni,cgroup}
cd "/lab/$node"
echo $$ >node.pid
hostname "$node"

# A sysfs shows the network namespace that mounted it. It is read-only, since the rest of it is the machine's.
mount --move /sys/fs/cgroup cgroup
umount --recursive /sys
mount -t sysfs -o ro sysfs /sys
mount --move cgroup /sys/fs/cgroup
mount -t bpf bpf /sys/fs/bpf
for folder in /run /var/lib /var/log; do mount -t tmpfs tmpfs "$folder"; done
mount --make-rshared /

# The pods have the node's full MTU. `ptp` ignores the two settings for a bridge.
cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "$node", "mtu": $(</sys/class/net/eth0/mtu), "isGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.244.$n.0/24"}], [{"subnet": "fd44:$n::/64"}]],
           "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}]}
END
cat >containerd.toml <<END
version = 3
[plugins."io.containerd.cri.v1.images"]
pinned_images.sandbox = "docker.io/library/pause:lab"
[plugins."io.containerd.cri.v1.runtime"]
disable_apparmor = true
restrict_oom_score_adj = true
cni = {bin_dirs = ["/usr/bin"], conf_dir = "$PWD/cni"}
[plugins."io.containerd.nri.v1.nri"]
disable = false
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
clusterDNS: [10.96.0.10]
END

# Like systemd, this starts containerd again when it stops. A proof can hold it back.
while :; do
    while [[ -e containerd.held ]]; do sleep 0.2; done
    daemon containerd --config containerd.toml
    wait $! || sleep 1
done &
eventually ctr version
ctr --namespace k8s.io images import --local /images/images.tar
while read -r built wanted; do ctr --namespace k8s.io images tag "$built" "$wanted"; done </images/tags

# The zeros leave the machine's conntrack settings alone.
daemon kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode nftables --cluster-cidr 10.244.0.0/16,fd44::/16 \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
    --oom-score-adj 0
daemon kubelet --kubeconfig "$KUBECONFIG" --config kubelet.yaml --node-ip "10.0.0.$n,fd00::$n"
wait
