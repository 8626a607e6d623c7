#!/usr/bin/env bash
# Runs the GPU cases on the stand-in libraries: every pairing of host and device buffers on every
# transport, every kind of CUDA allocation, and eight processes that open and close their endpoints.
# usage: gpu-stand-ins.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"

locate=("$bin/weft-stand-ins")
[[ -x ${locate[0]} ]] || locate=(cargo run -q --locked --manifest-path "$root/Cargo.toml" -p weft-stand-ins --)

# The cases free their buffers as programs do, without waiting for peers to unmap them.
export WEFT_STAND_IN_TOLERATE=free-while-imported

# run STAND_IN ARGUMENT...
run() {
    local stand_in=$1 log=$scratch/$BASHPID libraries
    shift
    libraries=$("${locate[@]}" "$stand_in")
    WEFT_STAND_IN=$stand_in LD_LIBRARY_PATH=$libraries "$bin/weft" test --builtin "$@" >"$log" 2>&1 || {
        cat "$log"
        fail "$stand_in: weft test $*"
    }
    echo "ok  $stand_in $*: $(tail -n 1 "$log")"
}

pairings() {
    for stand_in in cuda-gdrcopy cuda rocm; do
        run "$stand_in" --memory "${stand_in%-*}" -p weft -p weft_tcp -p weft_efa message/ gpu/gdrcopy
    done
    for kind in cuda cuda-pool cuda-vmm rocm; do
        run "${kind%-*}" --memory "$kind" -p weft --spread batch/as_many rma/many_in_flight
    done
}

paths_and_lifetimes() {
    run cuda-gdrcopy --memory cuda -p weft gpu/ gpu_lifetime/ batch/queued_blocks_share batch/k batch/a_ batch/each completion/delivery_waits host/containers
    run rocm --memory rocm -p weft gpu/ gpu_lifetime/ batch/queued_blocks_share
    run cuda --memory cuda -p weft_tcp -p weft_efa batch/as_many batch/queued_blocks_share gpu/long_transfers_in
    run cuda --memory cuda -p weft_tcp session/resets_lose_nothing lane/threads_move_bulk
    run cuda --memory cuda -p weft -p weft_efa registration/
    for kind in vmm-spanning pool; do
        run cuda --memory "cuda-$kind" -p weft gpu/ gpu_lifetime/ batch/queued_blocks_share batch/known
    done
    for kind in vmm vmm-private vmm-host vmm-host-closed managed pinned; do
        run cuda-gdrcopy --memory "cuda-$kind" -p weft gpu/gdrcopy gpu/long gpu/cuda_calls
    done
    run cuda --memory cuda -p weft --slow together/ gpu_lifetime/eight_ranks
}

"${locate[@]}" cuda >/dev/null
pairings &
beside=$!
(paths_and_lifetimes) &
status=0
wait $! || status=1
wait "$beside" || status=1
exit "$status"
