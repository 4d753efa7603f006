#!/bin/bash
# Joins the control plane and the nodes with one bridge. The nodes' default routes end at the control plane.
# shellcheck source=tests/cluster/lib.sh
. /repository/tests/cluster/lib.sh

# routes_to NODE
routes_to() {
    local n=${number[$1]}
    echo "route add 10.244.$n.0/24 via 10.0.0.$n"
    echo "route add fd44:$n::/64 via fd00::$n"
}

sysctl -qw net.ipv4.ip_forward=0 net.ipv6.conf.all.disable_ipv6=0 net.ipv6.conf.default.accept_dad=0
# The bridge stands for a switch: its address stays put, and the container's netfilter does not see its frames.
ip link add fabric address 02:00:00:00:00:01 up type bridge mcast_snooping 0
sysctl -eqw net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0
ip address add 10.0.0.1/24 dev fabric
ip address add fd00::1/64 dev fabric nodad

for node in "${nodes[@]}"; do
    n=${number[$node]}
    ip netns add "$node"
    nsenter --net="/run/netns/$node" sysctl -qw net.ipv6.conf.default.accept_dad=0 \
        net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
    ip link add "to-$node" up master fabric type veth peer eth0 netns "$node"
    ip -netns "$node" -batch - <<END
link set lo up
link set eth0 up
address add 10.0.0.$n/24 dev eth0
address add fd00::$n/64 dev eth0
route add default via 10.0.0.1
route add default via fd00::1
END
    routes_to "$node" | ip -batch -
    for other in "${nodes[@]}"; do
        [[ $other == "$node" ]] || routes_to "$other" | ip -netns "$node" -batch -
    done
    # As most clusters do, so that a pod's packet to another node comes from its own node's address.
    nsenter --net="/run/netns/$node" nft -f - <<END
table inet pods {
    chain leaving {
        type nat hook postrouting priority srcnat
        ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade
        ip6 saddr fd44::/16 ip6 daddr != fd44::/16 ip6 daddr != ff00::/8 masquerade
    }
}
END
done
