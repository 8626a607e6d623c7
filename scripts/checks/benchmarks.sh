#!/usr/bin/env bash
# Builds the programs in benchmarks/ and runs each for a moment. It checks that they give a figure,
# and never what the figure is. It also checks that the docs match the stored results.
# usage: benchmarks.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"
export FI_PROVIDER=weft PYTHONDONTWRITEBYTECODE=1
cd "$root/benchmarks"

warnings=(-O2 -Wall -Wextra -Werror)
for program in all_to_all_memory instructions ping_pong stream; do
    cc "${warnings[@]}" -o "$scratch/$program" "$program.c" -lfabric
done
mpicc.openmpi "${warnings[@]}" -o "$scratch/mpi" mpi.c

# expect NAME COUNT PATTERN COMMAND...   The command must print COUNT lines that match the pattern.
expect() {
    local name=$1 count=$2 pattern=$3 output
    shift 3
    output=$(timeout --kill-after 5 120 "$@") || fail "$name"
    [[ $(grep -cE "$pattern" <<<"$output") == "$count" ]] || fail "$name printed: $output"
    echo "ok  $name"
}

ratio='[0-9] to [0-9]'
once=(--rounds 1 --time 2)
expect "instructions" 0 . "$scratch/instructions" safe host
expect "stream" 3 '^(rate|longest gap|round trip) [0-9]' "$scratch/stream" 100000 0.2 ping
expect "all-to-all memory" 1 '[1-9][0-9]* MiB after' "$scratch/all_to_all_memory" 4 8192 0.01
expect "Open MPI 4" 5 "$ratio" ./compare_mpi.py "$bin" "${once[@]}" --mpirun mpirun.openmpi --vs ob1 \
    latency:8 rate:100000 barrier allreduce:64 alltoall:1000
if has_conda "the benchmarks of Open MPI 5 and UCX"; then
    expect "Open MPI 5" 2 "$ratio" ./compare_mpi.py "$bin" "${once[@]}" --mpirun "$tools/openmpi5/bin/mpirun" rate:8
    expect "UCX" 1 "$ratio" ./compare_providers.py "$bin" "${once[@]}" --vs ucx:sm \
        --ucx-perftest "$tools/openmpi5/bin/ucx_perftest" rate:8
fi
# An installed Weft has no examples.
if [[ -x $bin/examples/ping_pong ]]; then
    expect "Rust and C" 1 "$ratio" ./compare_rust.py "$bin" --rounds 1 --trips 100
else
    expect "C ping-pong" 1 '^8 B in' "$scratch/ping_pong" 8 100
fi

./measure.py --check || fail "the docs and the stored results"
echo "ok  the docs match the stored results"

# A second run adds its groups to the first one's, and goes on after a contender has failed.
out=$scratch/out
measure=(./measure.py "$bin" --quick --out "$out" --machine Trial)
expect "measure.py" 1 '^  openshmem: .*not given' "${measure[@]}" memory openshmem
mkdir "$scratch/broken"
ln -s /bin/false "$scratch/broken/fi_rdm_tagged_bw"
if PATH=$scratch/broken:$PATH "${measure[@]}" udp idle-peers >"$scratch/log" 2>&1; then
    fail "measure.py hid a failure"
fi
rows='^\| (64 ranks, before|8 B ping-pong|Trial \| .openshmem.|Trial \| .udp. \| rxd: .fi_rdm_tagged_bw. ended)'
expect "its page" 4 "$rows" cat "$out/performance.md"
sed -i 's/^| 64 ranks/| 65 ranks/' "$out/performance.md"
! ./measure.py --check --out "$out" 2>/dev/null || fail "measure.py accepted a changed table"
