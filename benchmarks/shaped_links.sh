#!/usr/bin/env bash
# Streams messages of 1 MiB between two network namespaces, over links whose rates are limited.
# It needs root, ip and tc, and for the case capped, nft.
# usage: shaped_links.sh BIN_DIR one|equal|unequal|capped|ping|cut-first|cut-second [PROVIDER [SECONDS]]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../scripts/common.sh"
((EUID == 0)) || exec sudo -E "$0" "$@"
use_build "${1:-}"
case=${2:?give a case}
provider=${3:-weft_tcp}
seconds=${4:-3}

# shellcheck disable=SC2086
cc -O2 ${CFLAGS:-} -o "$scratch/stream" "$root/benchmarks/stream.c" -lfabric
hosts=("weft-$$-0" "weft-$$-1")
trap 'for host in "${hosts[@]}"; do ip netns delete "$host"; done; rm -rf "$scratch"' EXIT
for host in "${hosts[@]}"; do
    ip netns add "$host"
    ip -n "$host" link set lo up
done
for link in 0 1; do
    ip link add "link$link" netns "${hosts[0]}" type veth peer name "link$link" netns "${hosts[1]}"
    for side in 0 1; do
        ip -n "${hosts[side]}" address add "10.77.$link.$((side + 1))/24" dev "link$link"
        # libfabric's tcp would take a link-local IPv6 address, which cannot be bound at first.
        ip -n "${hosts[side]}" link set "link$link" addrgenmode none
        ip -n "${hosts[side]}" link set "link$link" up
    done
done
# The kernel takes up to a second to call a link running, and until then the providers pass it over.
for host in "${hosts[@]}"; do
    until (($(ip -n "$host" link | grep -c 'state UP') == 2)); do sleep 0.05; done
done

# shape LINK RATE
shape() {
    for host in "${hosts[@]}"; do
        tc -n "$host" qdisc replace dev "link$1" root tbf rate "$2" burst 256k latency 20ms
    done
}

# Gives each connection on the first link a quarter of its 4 Gb/s.
cap_each_flow() {
    local classes=() host=${hosts[0]} bursts=(burst 256k cburst 256k quantum 60000)
    tc -n "$host" qdisc replace dev link0 root handle 1: htb
    tc -n "$host" class add dev link0 parent 1: classid 1:1 htb rate 4gbit "${bursts[@]}"
    for flow in $(seq 10 41); do
        tc -n "$host" class add dev link0 parent 1:1 classid "1:$flow" htb rate 100mbit ceil 1gbit "${bursts[@]}"
        classes+=("$flow : 1:$flow,")
    done
    ip netns exec "$host" nft "add table ip flows
        add chain ip flows out { type filter hook output priority 0; }
        add rule ip flows out ct mark 0 ct mark set numgen inc mod 32 offset 10
        add rule ip flows out meta priority set ct mark map { ${classes[*]} }"
}

# stream INTERFACES [quiet|ping]   libfabric's tcp takes one interface, and gets the first link.
stream() {
    FI_PROVIDER=$provider FI_WEFT_IFACE=$1 FI_TCP_IFACE=link0 \
        "$scratch/stream" 1048576 "$seconds" "${2:-quiet}" "${hosts[@]/#//run/netns/}"
}

# cut_link LINK
cut_link() {
    shape 0 1gbit
    shape 1 1gbit
    (sleep 1.5 && ip -n "${hosts[1]}" link set "link$1" down) &
    # The stream must outlast the cut.
    seconds=3 stream link0,link1
    wait $!
}

case $case in
one) shape 0 2gbit; stream link0 ;;
equal) shape 0 2gbit; shape 1 2gbit; stream link0,link1 ;;
unequal) shape 0 4gbit; shape 1 1gbit; stream link1,link0 ;;
capped) cap_each_flow; stream link0 ;;
ping) shape 0 1gbit; stream link0 ping ;;
cut-first) cut_link 0 ;;
cut-second) cut_link 1 ;;
*) fail "there is no case $case" ;;
esac
