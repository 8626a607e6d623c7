#!/usr/bin/env bash
# Runs the suite on weft_efa between two network namespaces, over a link with a 1,500-byte MTU that
# loses 5% of its datagrams. Then the link loses all of them, which must be an error and no hang.
# usage: efa-loss.sh BIN_DIR [FILTER...]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
restart_in_own_network "$@"
use_build "${1:-}"
cases=("${@:2}")
((${#cases[@]})) || cases=(message rma)

unshare --net sleep 600 &
far=$!
trap 'kill $(jobs -p) 2>/dev/null; rm -rf "$scratch"' EXIT
while [[ $(readlink "/proc/$far/ns/net") == "$(readlink /proc/self/ns/net)" ]]; do sleep 0.01; done
there=(nsenter --target "$far" --net)

# set_up ADDRESS [COMMAND PREFIX...]
set_up() {
    "${@:2}" ip link set lo up
    "${@:2}" ip address add "$1/24" dev wire
    # Runs of datagrams are cut up before the link, so that each is lost on its own.
    "${@:2}" ip link set wire mtu 1500 gso_max_segs 1 up
    "${@:2}" nft 'add table inet loss; add chain inet loss in { type filter hook input priority 0; }'
}
ip link add wire type veth peer name wire netns "$far"
set_up 10.0.0.1
set_up 10.0.0.2 "${there[@]}"
export FI_WEFT_IFACE=wire FI_WEFT_EFA_DEVICE=udp

# suite LOSS_IN_PERCENT ARGUMENT...
suite() {
    local rule="add rule inet loss in iifname wire meta l4proto udp numgen random mod 100 <= $(($1 - 1)) counter drop"
    nft "$rule"
    "${there[@]}" nft "$rule"
    "${there[@]}" "$bin/weft" test --listen "10.0.0.2:$((7000 + $1))" >/dev/null &
    until "${there[@]}" ss -Hltn | grep -q ":$((7000 + $1)) "; do sleep 0.01; done
    "$bin/weft" test --builtin --provider weft_efa --connect "10.0.0.2:$((7000 + $1))" "${@:2}"
}

suite 5 "${cases[@]}"
lost=$(nft list chain inet loss in | grep -oP 'packets \K[0-9]+')
((lost > 100)) || fail "only $lost datagrams were lost"
echo "ok  checked traffic completed, though $lost datagrams to one side were lost"

FI_WEFT_TIMEOUT=1s suite 100 --timeout 20 delivery_needs_no_match >"$scratch/log" 2>&1 && fail "traffic passed a cut link"
# Whichever side's time runs out first hangs up on the other.
grep -qE "FI_WEFT_TIMEOUT|closed its endpoint" "$scratch/log" ||
    fail "a link that drops every datagram was not reported: $(<"$scratch/log")"
echo "ok  a link that drops every datagram fails its operations"
