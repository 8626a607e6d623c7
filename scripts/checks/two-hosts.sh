#!/usr/bin/env bash
# Runs an MPI job on weft across two network namespaces, with two ranks in each. The counters must
# show one peer's bytes on shared memory and two peers' on the network.
# usage: two-hosts.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
((EUID == 0)) || exec sudo "$0" "$@"
use_build "${1:-}"

host=weft-$$
trap 'ip netns delete "$host-0"; ip netns delete "$host-1"; rm -rf "$scratch"' EXIT
ip netns add "$host-0"
ip netns add "$host-1"
ip link add wire netns "$host-0" type veth peer name wire netns "$host-1"
for side in 0 1; do
    ip -n "$host-$side" address add "10.77.0.$((side + 1))/24" dev wire
    ip -n "$host-$side" link set wire up
    ip -n "$host-$side" link set lo up
done

for network in tcp efa; do
    # MPICH's ranks reach their launcher by an inherited descriptor, which works from any namespace.
    # shellcheck disable=SC2016
    FI_PROVIDER=weft FI_WEFT_NET=$network FI_WEFT_IFACE=wire FI_WEFT_STATS=1 \
        MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 \
        timeout 120 "$tools/mpich5/bin/mpiexec" -iface lo -hosts 127.0.0.1 -n 4 \
        sh -c 'exec ip netns exec "$0-$((PMI_RANK / 2))" "$@"' "$host" \
        "$tools/mpich5/bin/python" "$root/scripts/checks/two-hosts.py" >"$scratch/log" 2>&1 ||
        fail "$(cat "$scratch/log")"
    # A little over 1 MiB and 2 MiB, with MPI's own messages.
    ranks=$(grep -cE " shm_bytes_sent=10[4-9][0-9]{4} .* ${network}_bytes_sent=2(09|1[0-9])[0-9]{4} " "$scratch/log" || true)
    ((ranks == 4)) || fail "the counters show other routes: $(cat "$scratch/log")"
    echo "ok  shm within each host and $network between them"
done
