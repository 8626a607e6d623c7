#!/usr/bin/env bash
# Runs an MPI job on weft across two network namespaces, with two ranks in each. The counters must
# show one peer's bytes on shared memory and two peers' on the network. Another job must get right
# results while all of its connections are reset every second.
# usage: two-hosts.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
has_conda "an MPICH job across two hosts" || exit 0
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

# run_job NETWORK PROGRAM LOG
run_job() {
    # MPICH's ranks reach their launcher by an inherited descriptor, which works from any namespace.
    # shellcheck disable=SC2016
    FI_PROVIDER=weft FI_WEFT_NET=$1 FI_WEFT_IFACE=wire FI_WEFT_STATS=1 \
        MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 \
        timeout 120 "$tools/mpich5/bin/mpiexec" -iface lo -hosts 127.0.0.1 -n 4 \
        sh -c 'exec ip netns exec "$0-$((PMI_RANK / 2))" "$@"' "$host" \
        "$tools/mpich5/bin/python" "$root/scripts/checks/$2" >"$3" 2>&1 ||
        fail "$(cat "$3")"
}

log=$scratch/log
for network in tcp efa; do
    run_job "$network" two-hosts.py "$log"
    # A little over 1 MiB and 2 MiB, with MPI's own messages.
    ranks=$(grep -cE " shm_bytes_sent=10[4-9][0-9]{4} .* ${network}_bytes_sent=2(09|1[0-9])[0-9]{4} " "$log" || true)
    ((ranks == 4)) || fail "the counters show other routes: $(cat "$log")"
    echo "ok  shm within each host and $network between them"

    run_job "$network" two-hosts-resets.py "$log" &
    job=$!
    side=0
    while sleep 1 && kill -0 "$job" 2>/dev/null; do
        side=$((1 - side))
        ip netns exec "$host-$side" ss --kill --tcp state established >/dev/null
    done
    wait "$job"
    ranks=$(grep -cE " reconnections=([2-9]|[1-9][0-9]+)\b" "$log" || true)
    ((ranks == 4)) || fail "the connections were not reset: $(cat "$log")"
    echo "ok  right results on $network while its connections are reset every second"
done
