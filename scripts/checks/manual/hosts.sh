#!/usr/bin/env bash
# Runs a command on node1, one of two simulated hosts. Each has the interfaces eth0 and eth1, and
# reaches nothing but the other. All their processes end with the command.
# usage: hosts.sh COMMAND...
set -euo pipefail
(($$ == 1)) || exec unshare --map-root-user --net --uts --mount --pid --mount-proc --kill-child "$0" "$@"

mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
printf '%s\n' "127.0.0.1 localhost" "10.1.0.5 node1" "10.1.0.7 node2" >/run/hosts
mount --bind /run/hosts /etc/hosts
hostname node1
ip netns attach node1 $$
ip netns add node2

for card in eth0 eth1; do
    ip link add "$card" type veth peer name "$card" netns node2
done
# connect HOST ADDRESS_OF_ETH0 ADDRESS_OF_ETH1
connect() {
    ip -n "$1" -batch - <<END
address add $2/24 dev eth0
address add $3/24 dev eth1
link set lo up
link set eth0 up
link set eth1 up
route add default dev eth0
END
}
connect node1 10.1.0.5 10.2.0.5
connect node2 10.1.0.7 10.2.0.7
for host in node1 node2; do
    until (($(ip -n "$host" link | grep -c 'state UP') == 2)); do sleep 0.01; done
done
ip netns exec node1 "$@"
