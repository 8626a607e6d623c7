#!/usr/bin/env bash
# Streams messages of 1 MiB between two network namespaces, over links whose rates are limited.
# It needs root, ip, tc and nft. The pattern picks among the cases: equal, unequal, cut, ping, capped.
# usage: shaped_links.sh BIN_DIR [PATTERN [SECONDS]]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../scripts/common.sh"
((EUID == 0)) || exec sudo -E "$0" "$@"
use_build "${1:-}"
pattern=${2:-}
seconds=${3:-3}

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
        ip -n "${hosts[side]}" link set "link$link" up
    done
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

# measure NAME PROVIDER INTERFACES [quiet|ping [SECONDS]]
measure() {
    local figures
    figures=$(FI_PROVIDER=$2 FI_WEFT_IFACE=$3 FI_TCP_IFACE=$3 "$scratch/stream" 1048576 "${5:-$seconds}" \
        "${4:-quiet}" "${hosts[@]/#//run/netns/}" | sort | paste -s -d ,)
    printf '%-24s%-10s%s\n' "$1" "$2" "${figures//,/, }"
}

if [[ equal =~ $pattern ]]; then
    shape 0 2gbit && shape 1 2gbit
    measure "one link of 2 Gb/s" weft_tcp link0
    measure "two equal links" weft_tcp link0,link1
fi
if [[ unequal =~ $pattern ]]; then
    shape 0 1gbit && shape 1 4gbit
    measure "links of 1 and 4 Gb/s" weft_tcp link0,link1
fi
if [[ cut =~ $pattern ]]; then
    shape 0 1gbit && shape 1 1gbit
    for link in 0 1; do
        (sleep 1.5 && ip -n "${hosts[1]}" link set "link$link" down) &
        measure "link $link of two cut" weft_tcp link0,link1 quiet 3
        wait
        ip -n "${hosts[1]}" link set "link$link" up
    done
fi
if [[ ping =~ $pattern ]]; then
    shape 0 1gbit
    for provider in weft_tcp tcp; do measure "8 B beside 1 Gb/s" $provider link0 ping; done
fi
if [[ capped =~ $pattern ]]; then
    cap_each_flow
    for provider in weft_tcp tcp; do measure "each flow capped" $provider link0; done
fi
